"""Other forms of a model that compute the same function. They share its weights."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fade_flower.core.models.blocks import Residual
from fade_flower.core.models.graph import Graph
from fade_flower.core.models.lora import AdaptedConv
from fade_flower.core.models.norms import FrozenBatchNorm
from fade_flower.core.models.own import is_plain_sequential
from fade_flower.core.training.additions import Frozen
from fade_flower.core.training.memory_plan import MemoryPlan
from fade_flower.core.training.recomputing import Recomputed

Rule = Callable[[list[nn.Module]], tuple[nn.Module, int] | None]
"""A rule takes the steps still to come, and gives what replaces the first few, and how many those
are."""

Fold = Callable[[nn.Conv2d, nn.BatchNorm2d], nn.Module]


def rewritten(model: nn.Module, rule: Rule) -> nn.Module:
    """Apply a rule along the model's steps. Classes that we do not know are left whole."""
    steps, result = list(_steps(model)), []
    while steps:
        step, used = rule(steps) or (steps[0], 1)
        if isinstance(step, Residual):
            step = Residual(rewritten(step.body, rule), rewritten(step.shortcut, rule))
        if isinstance(step, Graph):
            step = step.rewritten(partial(rewritten, rule=rule))
        if isinstance(step, Frozen):
            step = Frozen(rewritten(step.body, rule), step.chunks)
        if isinstance(step, Recomputed):
            step = Recomputed(rewritten(step.layer, rule), in_eval=step.in_eval)
        result.append(step)
        del steps[:used]
    return nn.Sequential(*result)


def _steps(module: nn.Module) -> Iterator[nn.Module]:
    if is_plain_sequential(module):
        for child in module:
            yield from _steps(child)
    else:
        yield module


def is_plain_conv(step: nn.Module, *also: type[nn.Conv2d]) -> TypeGuard[nn.Conv2d]:
    if not isinstance(step, nn.Conv2d) or type(step) not in (nn.Conv2d, *also):
        return False
    return step.padding_mode == "zeros" and not (step._forward_pre_hooks or step._forward_hooks)


def is_plain_batch_norm(step: nn.Module) -> TypeGuard[nn.BatchNorm2d]:
    is_plain = type(step) in (nn.BatchNorm2d, FrozenBatchNorm)
    return is_plain and bool(step.affine and step.track_running_stats)


def _scale_of(norm: nn.BatchNorm2d) -> Tensor:
    assert norm.running_var is not None
    return norm.weight * (norm.running_var + norm.eps).rsqrt()


def _shift_of(norm: nn.BatchNorm2d, scale: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return what is added after the scale, if the norm's input lacks this `bias`."""
    assert norm.running_mean is not None
    return norm.bias + (-norm.running_mean if bias is None else bias - norm.running_mean) * scale


class FoldedConv(nn.Module):
    """Runs a convolution and the BatchNorm after it, in eval mode, as one convolution."""

    @torch.no_grad()
    def __init__(self, conv: nn.Conv2d, norm: nn.BatchNorm2d, dtype: torch.dtype | None) -> None:
        super().__init__()
        scale, kernel = _scale_of(norm), conv.weight
        self.weight = (kernel * scale.view(-1, 1, 1, 1)).to(dtype or kernel.dtype)
        self.bias = _shift_of(norm, scale, conv.bias).to(self.weight.dtype)
        self.options: tuple[Any, ...] = conv.stride, conv.padding, conv.dilation, conv.groups

    def forward(self, inputs: Tensor) -> Tensor:
        return F.conv2d(inputs, self.weight, self.bias, *self.options)


class ScaledConv(nn.Module):
    """Does what `FoldedConv` does, without a copy of the weights.

    Unlike BatchNorm, it saves no map for autograd.
    """

    @torch.no_grad()
    def __init__(self, conv: nn.Module, norm: nn.BatchNorm2d) -> None:
        super().__init__()
        self.conv, scale = conv, _scale_of(norm)
        self.scale, self.shift = scale[:, None, None], _shift_of(norm, scale)[:, None, None]

    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = self.conv(inputs)
        return outputs.mul_(self.scale).add_(self.shift)


def _fold(steps: list[nn.Module], fold: Fold) -> tuple[nn.Module, int] | None:
    match steps[:2]:
        case [conv, norm] if is_plain_conv(conv, AdaptedConv) and is_plain_batch_norm(norm):
            return fold(conv, norm), 2
        case [relu, pool] if type(relu) is nn.ReLU and type(pool) is nn.MaxPool2d:
            return nn.Sequential(pool, relu), 2
    return None


def folded(model: nn.Module, dtype: torch.dtype | None = None) -> nn.Module:
    """Return the model as it is now, in eval mode, made quick to attack."""
    return rewritten(model, partial(_fold, fold=partial(FoldedConv, dtype=dtype)))


def folded_within(
    model: nn.Module, memory_plan: MemoryPlan, dtype: torch.dtype | None = None
) -> nn.Module:
    """Return the model with its BatchNorm folded, as far as the plan has room for that."""
    if memory_plan.folds:
        return folded(model, dtype)
    return model if memory_plan.sliced else rewritten(model, partial(_fold, fold=ScaledConv))


class Lowered(nn.Module):
    """Runs convolutions and products in bfloat16, whose range lets no gradient underflow."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: Tensor) -> Tensor:
        # A CUDA graph cannot hold autocast's cache.
        with torch.autocast(inputs.device.type, torch.bfloat16, cache_enabled=False):
            logits: Tensor = self.model(inputs)
        return logits.to(inputs.dtype)


def takes_channels_last(model: nn.Module) -> bool:
    """Return whether the model is known to take channels-last tensors.

    A user's own class may call `view`, which fails on channels-last tensors.
    """
    homes = ("torch.nn.", "torchvision.", "timm.", "fade_flower.")
    return all(type(module).__module__.startswith(homes) for module in model.modules())


def channels_last(tensor: Tensor) -> Tensor:
    return tensor.to(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor


def to_channels_last(model: nn.Module, *, frozen_too: bool = True) -> bool:
    if possible := takes_channels_last(model):
        # A prefix is read in place, from its message.
        for child in (child for child in model.children() if not isinstance(child, Frozen)):
            for weights in child.parameters():
                if frozen_too or weights.requires_grad:
                    weights.data = channels_last(weights.data)
    return possible


def ready_to_attack(model: nn.Module) -> nn.Module:
    """Return the quickest form of a model whose weights no longer change."""
    to_channels_last(model)
    return folded(model)
