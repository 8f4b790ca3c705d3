"""A model in training mode that takes a whole batch through one layer at a time.

The forward pass keeps only each layer's inputs, on disk. The backward pass runs a layer again, adds
up its gradient over the pieces of the batch, and puts that on disk too. The order is that of L2L
(Pudipeddi et al., 2020, arXiv:2002.05645).
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from fade_flower.core.models.norms import is_batch_norm
from fade_flower.core.training.norms import norms_in_pieces, piece_count
from fade_flower.core.training.recomputing import FirstRun, way_back
from fade_flower.core.training.streaming.paged import Paged, Pager
from fade_flower.core.training.streaming.scratch import Load


def read_ahead(layers: Iterable[nn.Module]) -> None:
    """Have the system fetch these layers' weights, while another computes."""
    for weights in (each for layer in layers for each in layer.parameters()):
        if isinstance(weights, Paged):
            weights.read_ahead()


class StreamedLayers(nn.Module):
    def __init__(self, layers: Sequence[nn.Module], pager: Pager, piece: int) -> None:
        super().__init__()
        self.layers, self.pager, self.piece = nn.ModuleList(layers), pager, piece
        self.has_batch_norm = any(map(is_batch_norm, self.modules()))

    def forward(self, inputs: Tensor) -> Tensor:
        weights = [each for each in self.parameters() if each.requires_grad]
        self.pager.settle(weights)
        # Gradients go back no further than this layer, so those before it keep nothing.
        trained = (at for at, layer in enumerate(self.layers) if _trainable(layer))
        first = 0 if inputs.requires_grad else next(trained)
        first = first if torch.is_grad_enabled() else len(self.layers)
        return cast(Tensor, _LayerByLayer.apply(self, first, inputs, *weights))

    def pieces(self, batch: Tensor) -> list[Load]:
        rows = len(batch)
        count = piece_count(rows, self.piece) if self.has_batch_norm else -(-rows // self.piece)
        return [each.detach for each in batch.detach().tensor_split(count)]


def _trainable(layer: nn.Module) -> list[nn.Parameter]:
    return [each for each in layer.parameters() if each.requires_grad]


class _Kept(NamedTuple):
    """Holds what a layer's backward pass needs of its forward pass."""

    layer: nn.Module
    first_run: FirstRun
    inputs: list[Load]


class _LayerByLayer(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, model: StreamedLayers, first: int, inputs: Tensor, *weights: Tensor
    ) -> Tensor:
        ctx.model, ctx.weights, ctx.kept, device = model, weights, [], inputs.device
        pieces, layers = model.pieces(inputs), list(model.layers)
        for at, layer in enumerate(layers):
            read_ahead(layers[at + 1 : at + 2])
            if at >= first:
                ctx.kept.append(_Kept(layer, FirstRun(layer, device), list(pieces)))
            with norms_in_pieces(layer, 1 / len(pieces), 0):
                for place in range(len(pieces)):
                    # A copy, since a layer may overwrite its input.
                    outputs = layer(pieces[place]().to(device, copy=True))
                    if at + 1 == len(layers):
                        pieces[place] = outputs.detach
                    else:
                        pieces[place] = model.pager.scratch.put(outputs, is_passing=at + 1 < first)
                    del outputs
        return torch.cat([load() for load in pieces])

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        model, device, to_inputs = ctx.model, gradients[0].device, ctx.needs_input_grad[2]
        pieces, found = model.pieces(gradients[0]), dict[Tensor, Tensor]()
        for at, kept in reversed(list(enumerate(ctx.kept))):
            read_ahead(each.layer for each in ctx.kept[max(0, at - 1) : at])
            earlier = {weights: weights.grad for weights in _trainable(kept.layer)}
            kept.layer.zero_grad()
            pieces = _back_through(kept, pieces, model.pager, device, to_inputs=to_inputs or at > 0)
            for weights in earlier:
                if weights.grad is not None:
                    is_paged = isinstance(weights, Paged)
                    found[weights] = model.pager.paged(weights.grad) if is_paged else weights.grad
                weights.grad = earlier[weights]
        of_inputs = torch.cat([load().to(device) for load in pieces]) if pieces else None
        return None, None, of_inputs, *map(found.get, ctx.weights)


def _back_through(
    kept: _Kept, after: list[Load], pager: Pager, device: torch.device, *, to_inputs: bool
) -> list[Load]:
    """Add to the layer's gradients. Empty `after`, and return the same for the layer's inputs."""
    before, anchor = list[Load](), torch.empty(0, requires_grad=to_inputs)

    def take(gradient: Tensor) -> None:
        before.append(pager.scratch.put(gradient, is_passing=True))

    with kept.first_run.again(), torch.enable_grad():
        for load in kept.inputs[: len(after)]:
            outputs = kept.layer(_Loaded.apply(anchor, load, device, take))
            if outputs.requires_grad:
                edge = way_back(outputs)
                del outputs
                torch.autograd.backward([edge], [after.pop(0)().to(device)])
                del edge
    return before


class _Loaded(torch.autograd.Function):
    """Loads a piece of inputs that its layer may overwrite.

    A leaf would need a second copy for that.
    """

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, load: Load, device: torch.device, take: Any) -> Tensor:
        ctx.take = take
        return load().to(device, copy=True)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, ...]:
        ctx.take(gradients[0])
        return None, None, None, None
