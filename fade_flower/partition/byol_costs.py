"""What an encoder costs to train with BYOL, as `mkd/byol.py` does it."""

from fade_flower.models.architecture import Span, projector_part
from fade_flower.models.heads import PROJECTION, PROJECTOR_HIDDEN
from fade_flower.partition.costs import FLOAT, Costs, with_margin
from fade_flower.training.recipe import Recipe
from fade_flower.training.tactics import Tactics

# The message; the stored state; the online and target networks; momentum; and the first view's
# gradients, while the second's are made.
COPIES_OF_WEIGHTS = 6
# The batch, its two views, and the grid and the intermediates of the second.
COPIES_OF_IMAGES, COPIES_OF_HIDDEN = 9, 8


class ByolCosts(Costs):
    def _heads(self, span: Span) -> int:
        """The weights of the projector and the predictor."""
        projector = projector_part(self.features[span.stop].shape)
        return projector.parameters + projector_part((PROJECTION,)).parameters

    def memory(self, span: Span, tactics: Tactics) -> int:
        batch, layers = self.settings.batch_size, self.architecture.layers[: span.stop]
        weights = sum(layer.bytes for layer in layers) + FLOAT * self._heads(span)
        update = self._module_pass(span, "train", batch, lean=False)
        heads = FLOAT * (COPIES_OF_HIDDEN * batch * PROJECTOR_HIDDEN + self._heads(span))
        held = COPIES_OF_WEIGHTS * weights + COPIES_OF_IMAGES * self._bytes(0, batch)
        peak = held + heads + update.peak + update.buffers
        return with_margin(self._with_gpu(peak, weights), span.stop + 4)

    def flops(self, span: Span, tactics: Tactics, recipe: Recipe | None = None) -> int:
        """For each view: the target's forward pass, and the online network's update."""
        batch = self.settings.batch_size
        target = sum(self._trace(at, False, "frozen", batch, False).flops for at in range(*span))
        heads = 8 * batch * self._heads(span)
        return 2 * (target + self._module_pass(span, "train", batch, lean=False).flops + heads)
