"""Training a convolution a few output channels at a time.

The training step cannot take a few *samples* at a time, because BatchNorm couples them. But a
convolution, its norm, a ReLU and pooling all treat *channels* apart. So we keep only the input,
and the backward pass computes each slice again: the same gradients, for an eighth of the
activations and of the convolution's workspace.
"""

import math
from itertools import takewhile
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fade_flower.core.training.fast.rewrites import is_plain_batch_norm, is_plain_conv, rewritten
from fade_flower.core.training.recomputing import current_autocast

SLICES = 8
CHANNEL_WISE = (nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.GELU, nn.SiLU, nn.MaxPool2d, nn.AvgPool2d)

Norm = nn.BatchNorm2d | nn.GroupNorm


class SlicedConv(nn.Module):
    def __init__(self, conv: nn.Conv2d, norm: Norm | None, after: list[nn.Module]) -> None:
        super().__init__()
        self.conv, self.norm, self.after = conv, norm, nn.Sequential(*after)
        units = norm.num_groups if isinstance(norm, nn.GroupNorm) else conv.out_channels
        width = conv.out_channels // math.gcd(SLICES, units)
        self.slices = [slice(start, start + width) for start in range(0, conv.out_channels, width)]

    def forward(self, inputs: Tensor) -> Tensor:
        norm = self.norm
        if isinstance(norm, nn.BatchNorm2d) and norm.training:
            assert norm.num_batches_tracked is not None
            norm.num_batches_tracked.add_(1)
        affine = (None, None) if norm is None else (norm.weight, norm.bias)
        outputs: Tensor = _InSlices.apply(self, inputs, self.conv.weight, self.conv.bias, *affine)
        return outputs

    def compute(
        self, inputs: Tensor, channels: slice, weights: list[Any], *, again: bool
    ) -> Tensor:
        """Compute one slice from its weights.

        When computed `again`, running statistics are left alone.
        """
        conv, norm = self.conv, self.norm
        kernel, bias, scale, shift = weights
        outputs = F.conv2d(inputs, kernel, bias, conv.stride, conv.padding, conv.dilation)
        if isinstance(norm, nn.GroupNorm):
            groups = norm.num_groups // len(self.slices)
            outputs = F.group_norm(outputs, groups, scale, shift, norm.eps)
        elif norm is not None:
            running: list[Any] = [norm.running_mean, norm.running_var]
            mean, variance = (None if again and norm.training else r[channels] for r in running)
            options = norm.training, norm.momentum or 0.0, norm.eps
            outputs = F.batch_norm(outputs, mean, variance, scale, shift, *options)
        result: Tensor = self.after(outputs)
        return result


class _InSlices(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layer: SlicedConv, inputs: Tensor, *weights: Tensor | None) -> Tensor:
        ctx.layer, ctx.autocast = layer, current_autocast(inputs.device)
        ctx.save_for_backward(inputs, *weights)
        outputs = None
        for channels in layer.slices:
            own = [None if whole is None else whole[channels] for whole in weights]
            chunk = layer.compute(inputs, channels, own, again=False)
            if outputs is None:
                outputs = _widened(chunk, layer.conv.out_channels, like=inputs)
            outputs[:, channels] = chunk
            del chunk
        assert outputs is not None
        return outputs

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor) -> tuple[Tensor | None, ...]:
        tensors, needed = ctx.saved_tensors, ctx.needs_input_grad[1:]
        totals = {at: torch.zeros_like(tensors[at]) for at, need in enumerate(needed) if need}
        for channels in ctx.layer.slices:
            # All of the input feeds each slice; of the weights, only that slice's rows do.
            rows = [slice(None)] + [channels] * (len(tensors) - 1)
            leaves = [
                None if tensor is None else tensor[row].detach().requires_grad_(need)
                for tensor, row, need in zip(tensors, rows, needed, strict=True)
            ]
            with ctx.autocast, torch.enable_grad():
                chunk = ctx.layer.compute(leaves[0], channels, leaves[1:], again=True)
            wanted: list[Any] = [leaves[at] for at in totals]
            gradients = torch.autograd.grad(chunk, wanted, output_gradients[0][:, channels])
            for place, at in enumerate(totals):
                totals[at][rows[at]].add_(gradients[place])
            del chunk, gradients
        return None, *(totals.get(at) for at in range(len(tensors)))


def _widened(chunk: Tensor, channels: int, *, like: Tensor) -> Tensor:
    """Return an empty feature map with more channels than the piece, laid out `like` another."""
    count, _, height, width = chunk.shape
    if like.stride(1) == 1:  # Not a view, which a later step could not overwrite.
        strides = height * width * channels, 1, width * channels, channels
        return chunk.new_empty_strided((count, channels, height, width), strides)
    return chunk.new_empty(count, channels, height, width)


def _slice(steps: list[nn.Module]) -> tuple[nn.Module, int] | None:
    conv, *rest = steps
    if not is_plain_conv(conv) or conv.groups > 1:
        return None
    norm: Norm | None = None
    if (rest and type(first := rest[0]) is nn.GroupNorm) or (
        rest and is_plain_batch_norm(first := rest[0]) and first.momentum is not None
    ):
        norm = first
    rest = rest[norm is not None :]
    after = list(takewhile(lambda step: type(step) in CHANNEL_WISE, rest))
    return SlicedConv(conv, norm, after), len(steps) - len(rest) + len(after)


def in_slices(model: nn.Module) -> nn.Module:
    return rewritten(model, _slice)
