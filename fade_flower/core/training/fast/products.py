"""Large linear layers by oneDNN. Torch gives them to MKL, which is half as quick on AMD's cores."""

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


@cache
def onednn_is_quicker() -> bool:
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


def _suits(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    is_large = inputs.ndim > 1 and weight.numel() >= LARGE_WEIGHTS and weight.is_contiguous()
    is_float32 = inputs.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return is_large and is_float32 and inputs.is_cpu


class _LinearByOneDnn(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is F.linear and not kwargs and _suits(*args):
            return _linear(*args)
        return func(*args, **kwargs or {})


class QuickProducts(nn.Module):
    """It copies a matrix at a time, which is in no budget."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self.training = model, model.training

    def forward(self, inputs: Tensor) -> Tensor:
        with _LinearByOneDnn():
            outputs: Tensor = self.model(inputs)
        return outputs


def with_quick_products(model: nn.Module) -> nn.Module:
    """The model itself, where that would gain nothing."""
    large = sum(p.ndim == 2 and p.is_cpu and p.numel() >= LARGE_WEIGHTS for p in model.parameters())
    return QuickProducts(model) if large >= LEAST_LAYERS and onednn_is_quicker() else model
