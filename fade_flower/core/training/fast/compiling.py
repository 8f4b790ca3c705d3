"""`torch.compile` for the model under attack, without the faults that we know of in inductor."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache, partial
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

Call = Callable[[nn.Module, Tensor], Tensor]
AVERAGE_POOLS = {F.avg_pool1d: 1, F.avg_pool2d: 2, F.avg_pool3d: 3}


def _average_pool(
    pool: Callable[..., Tensor],
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """Compute the same function as `pool`, in a form whose gradient inductor gets right.

    Under `count_include_pad`, its backward pass divides a window that overhangs the edge by the
    whole kernel's size (pytorch/pytorch#198119). So the padding is made part of the input.
    """
    divisor = () if divisor_override is None else (divisor_override,)
    usual = pool(input, kernel_size, stride or (), padding, ceil_mode, count_include_pad, *divisor)
    if divisor or not (ceil_mode and count_include_pad):
        return usual
    axes = AVERAGE_POOLS[pool]
    margins = torch.Size([padding] if isinstance(padding, int) else padding)
    both_ends = [margin for margin in reversed((margins * axes)[:axes]) for _ in range(2)]
    pooled = pool(F.pad(input, both_ends), kernel_size, stride or (), 0, True, False)
    # No window may start in the padding. Only the shape of `usual` is used, so it is not computed.
    return pooled[tuple(slice(size) for size in usual.shape)]


def _stand_in_for(pool: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def average_pool(*args: Any, **kwargs: Any) -> Tensor:  # A graph's node needs a named function.
        return _average_pool(pool, *args, **kwargs)

    return average_pool


def _compile_graph(compiler: Any, graph: fx.GraphModule, inputs: list[Tensor]) -> Any:
    """Compile a traced graph, with our stand-ins for its average pools.

    In the traced graph, a user's own call of a pool is found as well as a layer.
    """
    from torch._dynamo import lookup_backend  # Slow to import.

    for node in graph.graph.nodes:
        if node.op == "call_function" and node.target in AVERAGE_POOLS:
            node.target = _stand_in_for(node.target)
    graph.recompile()
    return lookup_backend(compiler)(graph, inputs)


def _call(model: nn.Module, inputs: Tensor) -> Tensor:
    logits: Tensor = model(inputs)
    return logits


@cache
def compiled_call(compiler: str) -> Call:
    """Compile a function of the model, so that each step's fresh copy finds the same code."""
    return torch.compile(_call, backend=partial(_compile_graph, compiler), dynamic=False)


def _many_variants() -> AbstractContextManager[None]:
    """Raise torch's limit on recompiling.

    All kinds of module go through one function, which torch would compile only 8 times.
    """
    from torch._dynamo import config

    return cast(AbstractContextManager[None], config.patch(recompile_limit=256))


class Compiled(nn.Module):
    def __init__(self, model: nn.Module, compiler: str) -> None:
        """Wrap the model for `compiler`, which is a backend of `torch.compile`."""
        super().__init__()
        self.model, self.call = model, compiled_call(compiler)

    def forward(self, inputs: Tensor) -> Tensor:
        with _many_variants():
            return self.call(self.model, inputs)
