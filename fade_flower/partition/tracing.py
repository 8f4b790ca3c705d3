"""Running code on meta tensors, which have shapes but no data, and noting what it would cost."""

import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from fade_flower.training.pgd import UNBOUNDED

aten = torch.ops.aten
Bounds = tuple[float, float]

BOUNDED_BY: dict[str, Callable[..., Bounds]] = {
    "relu": lambda: (0.0, math.inf),
    "sigmoid": lambda: (0.0, 1.0),
    "tanh": lambda: (-1.0, 1.0),
    "hardtanh": lambda low=-1.0, high=1.0: (low, high),
}
KEEPS_BOUNDS = {
    *("max_pool2d_with_indices", "adaptive_max_pool2d", "avg_pool2d", "_adaptive_avg_pool2d"),
    *("mean", "amax", "clone", "_unsafe_view"),
}


def workspace(name: str, args: tuple[Any, ...]) -> int:
    """Bytes that an operator takes for itself, beside its inputs and outputs."""
    if name == "convolution":
        return int(args[1].nbytes)
    if name == "convolution_backward":
        return int(args[2].nbytes)
    return 0


class Trace(TorchDispatchMode):
    """Follows the bytes held by tensors made inside it, the FLOPs, and the range of values."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.live = self.peak = self.flops = 0
        self.bounds = weakref.WeakKeyDictionary[torch.UntypedStorage, Bounds]()

    def bounds_of(self, tensor: Tensor) -> Bounds:
        return self.bounds.get(tensor.untyped_storage(), UNBOUNDED)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        operator = func.overloadpacket
        given = [t.untyped_storage() for t in tree_leaves((args, kwargs)) if isinstance(t, Tensor)]
        outputs = [t.untyped_storage() for t in tree_leaves(result) if isinstance(t, Tensor)]
        made = [storage for storage in outputs if not any(storage is old for old in given)]
        for storage in made:
            self.live += storage.nbytes()
            weakref.finalize(storage, self._free, storage.nbytes())
        self.peak = max(self.peak, self.live + workspace(operator.__name__, args))
        if operator in flop_registry:
            self.flops += flop_registry[operator](*args, **kwargs, out_val=result)
        if outputs and not func.is_view:
            self.bounds[outputs[0]] = self._bounds_after(operator.__name__.rstrip("_"), args)
        return result

    def _bounds_after(self, name: str, args: tuple[Any, ...]) -> Bounds:
        if name in BOUNDED_BY:
            return BOUNDED_BY[name](*args[1:])
        return self.bounds_of(args[0]) if name in KEEPS_BOUNDS else UNBOUNDED

    def _free(self, size: int) -> None:
        self.live -= size


@dataclass(frozen=True)
class Pass:
    """A forward and backward pass through some layers, without their input and weights."""

    peak: int = 0
    """Bytes at the worst moment."""
    backward_peak: int = 0
    kept: int = 0
    """Bytes held from the forward pass until the backward one, the output among them."""
    gradients: int = 0
    flops: int = 0

    def then(self, later: "Pass") -> "Pass":
        """Later layers run on top of what we keep; we run backward on top of their gradients."""
        backward_peak = max(self.backward_peak + later.gradients, self.kept + later.backward_peak)
        return Pass(
            peak=max(self.peak, self.kept + later.peak, backward_peak),
            backward_peak=backward_peak,
            kept=self.kept + later.kept,
            gradients=self.gradients + later.gradients,
            flops=self.flops + later.flops,
        )


class _RestOfModel(torch.autograd.Function):
    """Stands for the later layers: it lets go of the output, and sends back a fresh gradient."""

    @staticmethod
    def forward(ctx: Any, output: Tensor) -> Tensor:
        ctx.layout = output.shape, output.stride()
        return output.new_empty(())

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        return gradients[0].new_empty_strided(*ctx.layout)


def trace_pass(layer: nn.Module, inputs: Tensor) -> Pass:
    """Gradients are traced for whichever of the inputs and weights ask for them."""
    with Trace() as trace:
        output = layer(inputs)
        kept, forward_peak = trace.live, trace.peak
        trace.peak = 0
        if output.requires_grad:
            loss = _RestOfModel.apply(output)  # type: ignore[no-untyped-call]
            del output
            loss.backward()
    gradients = sum(p.grad.nbytes for p in layer.parameters() if p.grad is not None)
    return Pass(max(forward_peak, trace.peak), trace.peak, kept, gradients, trace.flops)
