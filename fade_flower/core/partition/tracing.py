"""Running code on meta tensors, which have shapes but no data, and noting what it would cost."""

import math
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from fade_flower.core.partition import shapes
from fade_flower.core.training.attacks import UNBOUNDED, Bounds
from fade_flower.core.training.slices import SlicedConv

MAX_MATMUL_BUFFERS = 3 * 2**20
# Up to so many values, torch convolves a single sample itself, and unfolds its patches.
MOST_UNFOLDED = 20_480
BOUNDED_BY = {"relu": (0.0, math.inf), "sigmoid": (0.0, 1.0), "tanh": (-1.0, 1.0)}
KEEPS_BOUNDS = {
    *("max_pool2d_with_indices", "adaptive_max_pool2d", "avg_pool2d", "_adaptive_avg_pool2d"),
    *("mean", "amax", "clone", "_unsafe_view"),
}


@dataclass(frozen=True)
class Layout:
    """Says how the real tensors would lie in memory, which meta tensors do not tell reliably."""

    channels_last: bool = False
    weights_in_message: bool = False
    """They are then laid out anew at each use."""
    flattened_next: bool = False
    """The gradient then comes back in the default layout, and is copied, unless max-pooled."""


def conv_workspace(name: str, args: tuple[Any, ...], result: Any, layout: Layout) -> int:
    """Return the bytes that oneDNN takes to put a convolution's tensors in its own layouts."""
    if name == "convolution":
        inputs, weights, outputs = args[0], args[1], result
        weight_copies, map_copies, gradient = 1, 1, 0
    elif name == "convolution_backward":
        outputs, inputs, weights = args[:3]
        wants_weights = args[-1][1]
        weight_copies, map_copies, gradient = 1 + wants_weights, 2, outputs.nbytes
    else:
        return 0
    size: int = weights.nbytes * (weight_copies + layout.weights_in_message)
    if len(inputs) == 1 and inputs.numel() <= MOST_UNFOLDED:
        size += weights[0].nbytes * outputs[0, 0].numel()
    if not layout.channels_last:
        return size + map_copies * int(max(inputs.nbytes, outputs.nbytes))
    return size + gradient * layout.flattened_next


def matmul_buffers(name: str, tensors: list[torch.UntypedStorage]) -> int:
    """Return the bytes that BLAS packs a product's operands into.

    It keeps them for the next product.
    """
    is_product = name in ("mm", "addmm", "bmm")
    return min(MAX_MATMUL_BUFFERS, 2 * sum(t.nbytes() for t in tensors)) if is_product else 0


class Trace(TorchDispatchMode):
    """Follows the bytes held by tensors made inside it, the FLOPs, and the range of values."""

    def __init__(self, layout: Layout | None = None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.layout = layout or Layout()
        self.live = self.peak = self.flops = self.buffers = 0
        self.joined = 0
        """Bytes of the largest result of `cat`."""
        self.repeats = 1
        """How many times each operator counts towards the FLOPs."""
        self.bounds = weakref.WeakKeyDictionary[torch.UntypedStorage, Bounds]()

    def bounds_of(self, tensor: Tensor) -> Bounds:
        return self.bounds.get(tensor.untyped_storage(), UNBOUNDED)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = shapes.call(func, args, kwargs)
        operator = func.overloadpacket
        given = [t.untyped_storage() for t in shapes.tensors_of((args, *kwargs.values()))]
        outputs = [t.untyped_storage() for t in shapes.tensors_of(result)]
        made = [storage for storage in outputs if not any(storage is old for old in given)]
        for storage in made:
            self.live += storage.nbytes()
            weakref.finalize(storage, self._free, storage.nbytes())
        if operator.__name__.startswith("max_pool"):
            self.layout = replace(self.layout, flattened_next=False)
        workspace = conv_workspace(operator.__name__, args, result, self.layout)
        self.peak = max(self.peak, self.live + workspace)
        self.buffers = max(self.buffers, matmul_buffers(operator.__name__, given + made))
        if operator.__name__ == "cat":
            self.joined = max(self.joined, result.nbytes)
        if operator in flop_registry:
            self.flops += self.repeats * flop_registry[operator](*args, **kwargs, out_val=result)
        if outputs and not func.is_view:
            self.bounds[outputs[0]] = self._bounds_after(operator.__name__.rstrip("_"), args)
        return result

    def _bounds_after(self, name: str, args: tuple[Any, ...]) -> Bounds:
        if name == "hardtanh":  # ReLU6 among others.
            ends = [*args[1:], *(-1.0, 1.0)[len(args) - 1 :]]
            return ends[0], ends[1]
        return self.bounds_of(args[0]) if name in KEEPS_BOUNDS else BOUNDED_BY.get(name, UNBOUNDED)

    def _free(self, size: int) -> None:
        self.live -= size


@dataclass(frozen=True)
class Pass:
    """Holds the cost of a forward and backward pass, without the layers' input and weights."""

    peak: int = 0
    """Bytes at the worst moment."""
    backward_peak: int = 0
    kept: int = 0
    """Bytes held from the forward pass until the backward one, the output among them."""
    gradients: int = 0
    flops: int = 0
    buffers: int = 0
    """Bytes that BLAS keeps once it has run these layers. They are not in the peak."""
    copies: int = 0
    """Bytes of weights that were copied beforehand. They are not in the peak."""
    forward_flops: int = 0
    """These are the FLOPs of one layer alone."""

    def beside(self, size: int) -> "Pass":
        """Return this pass with so many more bytes held while it runs."""
        return replace(self, peak=self.peak + size, backward_peak=self.backward_peak + size)

    def recomputed(self, inputs: int, outputs: int) -> "Pass":
        """Return this pass if it runs again on a copy of its input, while the outputs' gradient
        waits.
        """
        peak = self.peak + inputs + outputs
        flops = self.flops + self.forward_flops
        return replace(self, peak=peak, backward_peak=peak, kept=outputs, flops=flops)

    def then(self, later: "Pass") -> "Pass":
        """Return this pass followed by one through later layers.

        Later layers run on top of what we keep; we run backward on top of their gradients.
        """
        backward_peak = max(self.backward_peak + later.gradients, self.kept + later.backward_peak)
        return Pass(
            peak=max(self.peak, self.kept + later.peak, backward_peak),
            backward_peak=backward_peak,
            kept=self.kept + later.kept,
            gradients=self.gradients + later.gradients,
            flops=self.flops + later.flops,
            buffers=max(self.buffers, later.buffers),
            copies=self.copies + later.copies,
        )


class FusedAttention(TorchFunctionMode):
    """Traces attention as it runs on real tensors.

    On meta tensors torch spells attention out. On real ones it keeps no scores, where it can.
    """

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention and _can_fuse(*args, **kwargs):
            return _fused(*args, **kwargs)
        return func(*args, **kwargs)


def _can_fuse(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0,
    *_: Any,
    **__: Any,
) -> bool:
    """Return whether torch's kernel for the CPU takes these. Its rules are in `sdp_utils_cpp`."""
    is_alike = all(
        each.shape == query.shape and each.stride(-1) == 1 for each in (query, key, value)
    )
    takes_mask = attn_mask is None or (attn_mask.ndim in (2, 4) and not attn_mask.requires_grad)
    return query.ndim == 4 and is_alike and takes_mask and not dropout_p


def _fused(query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> Any:
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(query, key, value)[0]


class _RestOfModel(torch.autograd.Function):
    """Stands for the later layers: it lets go of the output, and sends back a fresh gradient."""

    @staticmethod
    def forward(ctx: Any, output: Tensor) -> Tensor:
        ctx.layout = output.shape, output.stride()
        return output.new_empty(())

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        return gradients[0].new_empty_strided(*ctx.layout)


class _TwoSlices(list[slice]):
    """Yields only two slices to trace, since each after the second costs what the second does."""

    def __init__(self, slices: list[slice], trace: Trace) -> None:
        super().__init__(slices)
        self.trace = trace

    def __iter__(self) -> Iterator[slice]:
        yield self[0]
        self.trace.repeats = len(self) - 1
        yield from self[1:2]
        self.trace.repeats = 1


def trace_pass(
    layer: nn.Module, inputs: Tensor, layout: Layout, *, accumulates: bool = False
) -> Pass:
    """Trace one forward and backward pass of a layer.

    Gradients are traced for whichever of the inputs and weights ask for them.

    If it `accumulates`, each of the weights' is added to one that is there, and freed.
    """
    weights = [p for p in layer.parameters() if p.requires_grad]
    for each in weights if accumulates else ():
        each.grad = torch.empty_like(each)
    with Trace(layout) as trace:
        for conv in (each for each in layer.modules() if isinstance(each, SlicedConv)):
            conv.slices = _TwoSlices(conv.slices, trace)
        output = layer(inputs)
        kept, forward_peak, forward_flops = trace.live, trace.peak, trace.flops
        trace.peak = 0
        if output.requires_grad:
            loss, leaves = _RestOfModel.apply(output), weights + [inputs] * inputs.requires_grad
            del output
            if accumulates:
                torch.autograd.backward(loss)
            else:
                torch.autograd.grad(loss, leaves, allow_unused=True)
            # Measured, a DenseNet's block takes up to this much more than its tensors show.
            trace.peak += trace.joined
    gradients, peak = (
        sum(p.nbytes for p in weights if not accumulates),
        max(forward_peak, trace.peak),
    )
    return Pass(peak, trace.peak, kept, gradients, trace.flops, trace.buffers, 0, forward_flops)
