"""Winograd's F(4x4, 3x3) (Lavin and Gray, 2016): a convolution in a quarter of the products.

oneDNN has none for float32. Its transforms pay only between layers of many channels.
"""

import math
from collections.abc import Iterator
from functools import cache, reduce
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fade_flower.core.training.fast.small_maps import WideConv, options_of

TILE, PATCH, POINTS = 4, 6, (0, 1, -1, 2, -2)
LEAST_CHANNELS = 128
# With fewer tiles, reading the kernels takes most of the time. More fall out of the cache.
LEAST_TILES, TILES_AT_ONCE = 32, 256


class Transforms(NamedTuple):
    """Of a flattened patch and kernel to the 36 products' factors, and of those to a tile."""

    patch: Tensor
    kernel: Tensor
    tile: Tensor

    def flipped(self) -> "Transforms":
        """Turning the patches and the tiles by half a turn is the same as turning the kernels."""
        return self._replace(patch=self.patch.flip(1), tile=self.tile.flip(0))


@cache
def transforms(dtype: torch.dtype) -> Transforms:
    """By Toom and Cook: polynomials are multiplied through their values at a few points."""

    def values(terms: int) -> Tensor:
        rows = [[point**power for power in range(terms)] for point in POINTS]
        return torch.tensor([*rows, [0] * (terms - 1) + [1]], dtype=torch.float64)

    lines = torch.linalg.inv(values(PATCH)).T, values(3), values(TILE).T
    return Transforms(*(torch.kron(m.contiguous(), m.contiguous()).to(dtype) for m in lines))


def _grid(maps: Tensor) -> tuple[int, int]:
    return math.ceil(maps.shape[2] / TILE), math.ceil(maps.shape[3] / TILE)


def _factors(maps: Tensor, transform: Tensor) -> Iterator[Tensor]:
    """For a few images at a time: 36 x tiles x channels. The transform takes tiles or patches."""
    side, (rows, columns) = math.isqrt(transform.shape[1]), _grid(maps)
    edge, (_, channels, height, width) = (side - TILE) // 2, maps.shape
    padding = edge, edge + TILE * columns - width, edge, edge + TILE * rows - height
    for chunk in torch.split(maps, max(1, TILES_AT_ONCE // (rows * columns))):
        padded = F.pad(chunk.permute(0, 2, 3, 1), (0, 0, *padding))
        cut = padded.unfold(1, side, TILE).unfold(2, side, TILE).permute(4, 5, 0, 1, 2, 3)
        yield (transform @ cut.reshape(side**2, -1)).view(PATCH**2, -1, channels)


def _convolve(maps: Tensor, kernels: Tensor, by: Transforms) -> Tensor:
    """`kernels` is 36 x inputs x outputs. The result is channels-last."""
    (rows, columns), outputs, chunks = _grid(maps), kernels.shape[2], []
    for factors in _factors(maps, by.patch):
        tiles = (by.tile @ torch.bmm(factors, kernels).flatten(1)).view(
            TILE, TILE, -1, rows, columns, outputs
        )
        whole = tiles.permute(2, 3, 0, 4, 1, 5).reshape(-1, TILE * rows, TILE * columns, outputs)
        chunks.append(whole[:, : maps.shape[2], : maps.shape[3]])
    return torch.cat(chunks).permute(0, 3, 1, 2)


def transformed(weight: Tensor) -> Tensor:
    """36 x outputs x inputs."""
    return (transforms(weight.dtype).kernel @ weight.reshape(-1, 9).T).view(-1, *weight.shape[:2])


class _Winograd(torch.autograd.Function):
    """Autograd's own way back through the overlapping patches would be several times slower."""

    @staticmethod
    def forward(
        ctx: Any, maps: Tensor, weight: Tensor, bias: Tensor | None, kernels: Tensor
    ) -> Any:
        ctx.save_for_backward(maps if weight.requires_grad else None, weight, kernels)
        outputs = _convolve(maps, kernels.mT, transforms(maps.dtype))
        # Not a view, which the next layer could not change in place.
        return outputs.detach() if bias is None else outputs.add_(bias[:, None, None]).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (maps, weight, kernels), by = ctx.saved_tensors, transforms(gradient.dtype)
        of_maps = of_weight = of_bias = None
        if ctx.needs_input_grad[0]:  # For a gradient of this gradient, the weights are traced.
            kernels = transformed(weight) if torch.is_grad_enabled() else kernels
            of_maps = _convolve(gradient, kernels, by.flipped())
        if ctx.needs_input_grad[1]:
            pairs = zip(_factors(gradient, by.tile.T), _factors(maps, by.patch), strict=True)
            products = (torch.bmm(outer.mT, inner) for outer, inner in pairs)
            total = reduce(Tensor.add_, products)
            of_weight = (total.flatten(1).T @ by.kernel).view(weight.shape)
        if ctx.needs_input_grad[2]:
            of_bias = gradient.sum((0, 2, 3))
        return of_maps, of_weight, of_bias, None


def suits(conv: nn.Conv2d) -> bool:
    is_usual = (conv.kernel_size, *options_of(conv)) == ((3, 3), (1, 1), (1, 1), (1, 1), 1)
    return is_usual and min(conv.in_channels, conv.out_channels) >= LEAST_CHANNELS


class WinogradConv(WideConv):
    """On maps where it does not halve the products, it is a `WideConv`."""

    kernels: Tensor | None = None
    keeps_kernels = False
    """For a copy that lasts only while the weights stay as they are."""

    def forward(self, inputs: Tensor) -> Tensor:
        tiles = math.prod(_grid(inputs))
        if len(inputs) * tiles < LEAST_TILES or 2 * PATCH**2 * tiles > 9 * inputs[0, 0].numel():
            return super().forward(inputs)
        kernels = transformed(self.conv.weight.detach()) if self.kernels is None else self.kernels
        self.kernels = kernels if self.keeps_kernels else None
        outputs: Tensor = _Winograd.apply(inputs, self.conv.weight, self.conv.bias, kernels)
        return outputs

    def for_attack(self, conv: nn.Module) -> "WinogradConv":
        copy = WinogradConv(conv, self.options)
        copy.keeps_kernels = True
        return copy
