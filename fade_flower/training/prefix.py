"""The frozen layers before a module, which turn a client's images into its features."""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor, nn

from fade_flower.data.batches import Batch
from fade_flower.models.architecture import Part, Tensors, assemble
from fade_flower.training.pgd import in_pieces
from fade_flower.training.rewrites import channels_last, takes_channels_last
from fade_flower.training.slices import sliced
from fade_flower.training.tactics import Tactics


def frozen(part: Part, tensors: Tensors, device: torch.device, *, lean: bool) -> nn.Module:
    """On a CPU this copies nothing: the layer reads the message's own bytes."""
    layer = assemble([part], tensors).to(device).eval().requires_grad_(False)
    return sliced(layer) if lean else layer


def frozen_model(
    parts: Sequence[Part], tensors: Tensors, device: torch.device, *, lean: bool
) -> nn.Sequential:
    return nn.Sequential(*(frozen(part, tensors, device, lean=lean) for part in parts))


def through_prefix(
    parts: Sequence[Part],
    tensors: Tensors,
    batches: Iterable[Batch],
    tactics: Tactics,
    device: torch.device,
) -> Iterator[Batch]:
    """Runs once for each batch. When the batches end, so does its hold on the tensors."""
    if not parts:
        yield from batches
        return

    def layers() -> Iterator[nn.Module]:
        return (frozen(part, tensors, device, lean=tactics.lean) for part in parts)

    held = [] if tactics.lean else list(layers())
    relayout = all(takes_channels_last(part.skeleton) for part in parts)

    def forward(features: Tensor) -> Tensor:
        features = channels_last(features) if relayout else features
        for layer in held or layers():
            features = layer(features)
        return features

    for batch in batches:
        pieces = in_pieces(batch.inputs, tactics.pieces)
        yield batch._replace(inputs=torch.cat([forward(piece) for piece in pieces]))
