"""The local update on a module whose matrices are paged. It gives the same, up to rounding."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fade_flower.core.data.batches import Batch
from fade_flower.core.training.fast import rewrites
from fade_flower.core.training.memory_plan import MemoryPlan
from fade_flower.core.training.recipe import RoundRecipe
from fade_flower.core.training.recomputing import Recomputed
from fade_flower.core.training.streaming.layers import StreamedLayers, read_ahead
from fade_flower.core.training.streaming.paged import Pager
from fade_flower.core.training.update import Update


class StreamedUpdate(Update):
    """Trains a module whose matrices are paged.

    The attack takes a few samples through all the layers, so that it writes nothing.
    """

    def __init__(
        self, module: nn.Sequential, recipe: RoundRecipe, memory_plan: MemoryPlan, pager: Pager
    ) -> None:
        self.layers, self.pager = list(module), pager
        self.relayout = rewrites.takes_channels_last(module)
        super().__init__(module, recipe, memory_plan)

    def for_training(self, model: nn.Module) -> nn.Module:
        assert self.memory_plan.streaming
        layers = [each.layer if isinstance(each, Recomputed) else each for each in self.layers]
        return StreamedLayers(layers, self.pager, self.memory_plan.streaming.piece)

    def for_attack(self) -> nn.Module:
        self.pager.settle(self.module.parameters())
        layers, steps = self.layers, list[nn.Module]()
        for at, layer in enumerate(layers):
            steps += [_ReadAhead(layers[at + 1 : at + 2], layers[max(0, at - 2) : at][:1]), layer]
        return rewrites.folded_within(nn.Sequential(*steps), self.memory_plan)

    def laid_out(self, inputs: Tensor) -> Tensor:
        """Lay the inputs out anew in the batch's own memory, which its loop holds on to."""
        laid = rewrites.channels_last(inputs) if self.relayout else inputs.contiguous()
        if laid is inputs or not inputs.is_contiguous():
            return laid
        return inputs.as_strided(laid.shape, laid.stride()).copy_(laid)

    def take_step(self, batch: Batch) -> Tensor:
        self.pager.settle()  # The last step is never written: it is computed as it is read.
        # A GPU's own thread would wait for ever for the generator, if an objective holds that.
        with torch.autograd.set_multithreading_enabled(False):
            return super().take_step(batch)


class _ReadAhead(nn.Module):
    """Stands before a layer, and asks for the next but one in each direction."""

    def __init__(self, later: Sequence[nn.Module], earlier: Sequence[nn.Module]) -> None:
        super().__init__()
        self.later, self.earlier = later, earlier

    def forward(self, inputs: Tensor) -> Tensor:
        read_ahead(self.later)
        if inputs.requires_grad:
            inputs.register_hook(lambda _: read_ahead(self.earlier))  # type: ignore[no-untyped-call]
        return inputs
