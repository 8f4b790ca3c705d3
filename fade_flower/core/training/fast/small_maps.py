"""A wide convolution on a map of a few cells, as one matrix product.

oneDNN would spend most of its time laying out the kernel, much of which meets only padding.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

MOST_CELLS = 4


def convolve(inputs: Tensor, kernel: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    """As `F.conv2d`, given its stride, padding, dilation and groups."""
    stride, padding, dilation, groups = options
    if isinstance(padding, str) or (dilation, groups) != ((1, 1), 1):
        return F.conv2d(inputs, kernel, bias, *options)
    sides = list(zip(inputs.shape[2:], kernel.shape[2:], stride, padding, strict=True))
    height, width = ((size + 2 * pad - taps) // step + 1 for size, taps, step, pad in sides)
    if height * width > MOST_CELLS:
        return F.conv2d(inputs, kernel, bias, *options)
    if height == width == 1:
        rows, columns = (slice(pad, min(taps, pad + size)) for size, taps, _, pad in sides)
        kernel = kernel[:, :, rows, columns]
        patches = inputs[:, :, : kernel.shape[2], : kernel.shape[3]].flatten(1)[:, None]
    else:
        # Which cell each tap meets at each place. Unfolding the inputs themselves is far slower.
        cells = torch.eye(math.prod(inputs.shape[2:]), dtype=inputs.dtype, device=inputs.device)
        meets = F.unfold(cells.view(-1, 1, *inputs.shape[2:]), kernel.shape[2:], 1, padding, stride)
        patches = torch.unflatten(inputs.flatten(2) @ meets.mT.flatten(1), 2, (height * width, -1))
        patches = patches.transpose(1, 2).flatten(2)
    outputs = F.linear(patches.contiguous(), kernel.flatten(1).contiguous(), bias)
    return torch.unflatten(outputs.mT, 2, (height, width)).contiguous()


def options_of(conv: nn.Conv2d) -> tuple[Any, ...]:
    return conv.stride, conv.padding, conv.dilation, conv.groups


class WideConv(nn.Module):
    """It runs in the default layout, with the `weight` and `bias` of a plain or folded `conv`."""

    def __init__(self, conv: Any, options: tuple[Any, ...]) -> None:
        super().__init__()
        self.conv, self.options = conv, options

    def forward(self, inputs: Tensor) -> Tensor:
        return convolve(inputs.contiguous(), self.conv.weight, self.conv.bias, *self.options)

    def for_attack(self, conv: nn.Module) -> "WideConv":
        """The same way to run another `conv`, whose weights will not change."""
        return WideConv(conv, self.options)
