"""What an encoder costs to train with BYOL, as `mkd/byol.py` does it."""

from fade_flower.core.models.architecture import Span
from fade_flower.core.options.choices import Choice
from fade_flower.core.partition.costs import Costs
from fade_flower.core.partition.passes import FLOAT
from fade_flower.core.training.memory_plan import PLAIN, MemoryPlan
from fade_flower.core.training.recipe import RoundRecipe
from fade_flower.methods.mkd.encoders import PROJECTION, PROJECTOR_HIDDEN, projector_part

# The message; the stored state; the online and target networks; and the first view's gradients,
# while the second's are made. The optimiser's state comes on top.
COPIES_OF_WEIGHTS = 5
# The batch, its two views, and the grid and the intermediates of the second.
COPIES_OF_IMAGES, COPIES_OF_HIDDEN = 9, 8


class ByolCosts(Costs):
    def _heads(self, span: Span) -> int:
        """Return how many weights the projector and the predictor have."""
        projector = projector_part(self.features[span.stop].shape)
        return projector.parameters + projector_part((PROJECTION,)).parameters

    def module_memory(self, span: Span, memory_plan: MemoryPlan, objective: Choice | None) -> int:
        batch, layers = self.options.batch_size, self.architecture.layers[: span.stop]
        weights = sum(layer.bytes for layer in layers) + FLOAT * self._heads(span)
        update = self.passes.training(span, batch, PLAIN)
        heads = FLOAT * (COPIES_OF_HIDDEN * batch * PROJECTOR_HIDDEN + self._heads(span))
        held = (
            COPIES_OF_WEIGHTS + self.optimiser_copies
        ) * weights + COPIES_OF_IMAGES * self.passes.bytes(0, batch)
        peak = held + heads + update.peak + update.buffers
        return self.with_margin(self.with_gpu(peak, weights), span.stop + 4)

    def flops(self, span: Span, memory_plan: MemoryPlan, recipe: RoundRecipe | None = None) -> int:
        """Return a step's arithmetic: for each view, the target's pass and the online network's
        update.
        """
        batch = self.options.batch_size
        target = self.passes.forward(range(*span), batch, PLAIN).flops
        heads = 8 * batch * self._heads(span)
        return 2 * (target + self.passes.training(span, batch, PLAIN).flops + heads)
