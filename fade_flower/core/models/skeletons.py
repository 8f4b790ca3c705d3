"""Making a model without memory for its weights.

The meta device would do, but many constructors compute a mask or a list of rates, and need values.
"""

import gc
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fade_flower.core.models.norms import is_batch_norm
from fade_flower.core.models.program import tensors_in
from fade_flower.core.seeds import seeded_torch

M = TypeVar("M", bound=nn.Module)


class _Uninitialised(TorchFunctionMode):
    """Shrinks a parameter that is about to be filled to one zero, which is seen in its shape."""

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, func.__name__
        target = args[0] if args else kwargs.get("tensor")
        fills = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        if fills and name != "requires_grad_" and isinstance(target, Tensor):
            if isinstance(target, nn.Parameter):
                target.data = target.new_zeros(()).expand_as(target)
            if target.untyped_storage().nbytes() < target.nbytes:
                return target
        return func(*args, **kwargs)


def constants_of(model: nn.Module) -> dict[str, Tensor]:
    """Return the buffers that are not saved, such as a mask.

    They never travel: each node makes them.
    """
    saved = model.state_dict().keys()
    return {name: buffer for name, buffer in model.named_buffers() if name not in saved}


def skeleton_of(create: Callable[[], nn.Module]) -> nn.Module:
    """Create a model whose saved tensors are all on the meta device.

    Constants keep their values. A `forward` may cache tensors, but a cache that all copies of the
    model share must have the device in its key.
    """
    with seeded_torch(0), _Uninitialised():
        model = create()
    blanks: dict[Tensor, Any] = {}  # So that a tensor with two names stays one.
    for module in model.modules():
        for tensors in (module._parameters, module._buffers):
            for name, tensor in tensors.items():
                if tensor is not None and name not in module._non_persistent_buffers_set:
                    tensors[name] = blanks.setdefault(tensor, _blank(tensor))
    return model


def make_traceable(skeleton: M) -> M:
    """Change the skeleton in place so that it runs without values, also in training mode."""
    for norm in filter(is_batch_norm, skeleton.modules()):
        norm.momentum = 0.1  # With None, it would read its count of batches.
    return skeleton.to("meta")


def clear_meta_caches() -> None:
    """Empty each `functools` cache in which a constructor on the meta device left a tensor."""
    kind = type(cache(id))
    for each in (each for each in gc.get_objects() if type(each) is kind):
        if any(tensor.is_meta for tensor in tensors_in(gc.get_referents(each))):
            each.cache_clear()


def _blank(tensor: Tensor) -> Tensor:
    blank = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    return nn.Parameter(blank, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else blank
