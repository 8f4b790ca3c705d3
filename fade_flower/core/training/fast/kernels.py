"""Other kernels for the three operators that torch runs slowly on a CPU."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

LARGE_WEIGHTS = 2**15
# With fewer large layers, looking at each of torch's calls costs more than it saves.
LEAST_LAYERS = 4
# Up to here, the scores of all pairs of tokens take less memory than the rest of a block.
MOST_TOKENS = 1024


@cache
def onednn_is_quicker() -> bool:
    """Return whether oneDNN multiplies matrices quicker than torch does here.

    Torch gives products to MKL, which is half as quick on AMD's cores.
    """
    has_kernels = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return has_kernels and "AuthenticAMD" in Path("/proc/cpuinfo").read_text()


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        for_inputs, for_weight, _ = ctx.needs_input_grad
        ctx.save_for_backward(inputs if for_weight else None, weight if for_inputs else None)
        outputs: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weight), [gradient] = ctx.saved_tensors, gradients
        rows = gradient.flatten(end_dim=-2)
        return (
            None if weight is None else _linear(gradient, weight.T),
            None if inputs is None else _linear(rows.T, inputs.flatten(end_dim=-2).contiguous().T),
            rows.sum(dim=0) if ctx.needs_input_grad[2] else None,
        )


def _linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return _Linear.apply(inputs, weight, bias)  # type: ignore[no-any-return]


def _large_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    is_large = input.ndim > 1 and weight.numel() >= LARGE_WEIGHTS and weight.is_contiguous()
    is_float32 = input.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return _linear(input, weight, bias) if is_large and is_float32 and onednn_is_quicker() else None


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    """Compute attention by two plain products, or return None to leave it to torch.

    In bfloat16, the fused kernel takes three to eight times as long.
    """
    is_plain = not (dropout_p or is_causal or enable_gqa) and key.shape[-2] <= MOST_TOKENS
    if not (is_plain and torch.is_autocast_enabled("cpu")):
        return None
    scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.mT
    if attn_mask is not None:
        least = torch.finfo(scores.dtype).min  # Not -inf, since a whole row of that gives NaN.
        is_choice = attn_mask.dtype == torch.bool
        scores = (scores.where(attn_mask, least) if is_choice else scores + attn_mask).clamp(least)
    return scores.softmax(dim=-1) @ value


def _grouped_conv(*given: Any, **named: Any) -> Tensor | None:
    """Compute a grouped convolution with a stride in float32, or return None for any other.

    In bfloat16, oneDNN has only its reference code for that gradient.
    """
    if named or len(given) < 7 or not torch.is_autocast_enabled("cpu"):
        return None
    maps, kernel, bias, *options = given
    if not _is_strided_in_groups(options[0], options[-1]):
        return None
    with torch.autocast("cpu", enabled=False):
        bias = None if bias is None else bias.float()
        return F.conv2d(maps.float(), kernel.float(), bias, *options).bfloat16()


def _is_strided_in_groups(stride: object, groups: int) -> bool:
    return groups > 1 and stride not in (1, (1, 1), [1, 1])


QUICKER: dict[object, Callable[..., Tensor | None]] = {
    F.linear: _large_linear,
    F.scaled_dot_product_attention: _attention,
    F.conv2d: _grouped_conv,
}
"""Each returns None where torch's own is as good."""


def _is_in_checkpoint() -> bool:
    """Return whether this runs inside a checkpoint.

    The backward pass would run that again on torch's kernels, which save other tensors.
    """
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return False
    except RuntimeError:
        return True


class _Substituting(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        quicker, kwargs = QUICKER.get(func), kwargs or {}
        outputs = quicker(*args, **kwargs) if quicker and not _is_in_checkpoint() else None
        return func(*args, **kwargs) if outputs is None else outputs


class QuickKernels(nn.Module):
    """Runs a model on the quicker kernels.

    Its copies of a matrix, and its scores of attention, are in no budget.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self.training = model, model.training

    def forward(self, inputs: Tensor) -> Tensor:
        with _Substituting():
            outputs: Tensor = self.model(inputs)
        return outputs


def gains(model: nn.Module, *, bfloat16: bool = False) -> bool:
    large = sum(p.ndim == 2 and p.is_cpu and p.numel() >= LARGE_WEIGHTS for p in model.parameters())
    if not bfloat16:
        return large >= LEAST_LAYERS and onednn_is_quicker()
    convs = (each for each in model.modules() if isinstance(each, nn.Conv2d))
    return large >= LEAST_LAYERS or any(_is_strided_in_groups(c.stride, c.groups) for c in convs)


def with_quick_kernels(model: nn.Module) -> nn.Module:
    """Return a model that runs in float32 in its quickest form, which may be the model itself."""
    return QuickKernels(model) if gains(model) else model
