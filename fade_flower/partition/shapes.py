"""Operators on meta tensors, remembered.

Torch works out many results' shapes in Python, at up to 10 ms a call, and a plan asks for the
same ones again and again: each slice of a lean layer is like the last.
"""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import TreeSpec, tree_flatten

MOST_REMEMBERED = 50_000


class _Form(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: Tensor) -> "_Form":
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device)

    def blank(self) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)


_results: dict[Hashable, tuple[list[_Form | None], TreeSpec]] = {}


def call(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`operator(*args, **kwargs)`, or blank tensors like those that it gave before."""
    given, layout = tree_flatten((args, kwargs))
    tensors = [each for each in given if isinstance(each, Tensor)]
    if not tensors or operator.is_view or operator._schema.is_mutable:
        return operator(*args, **kwargs)
    described = [_Form.of(each) if isinstance(each, Tensor) else repr(each) for each in given]
    key = operator, layout, *described
    if known := _results.get(key):
        return known[1].unflatten([form and form.blank() for form in known[0]])

    result = operator(*args, **kwargs)
    outputs, nesting = tree_flatten(result)
    if len(_results) < MOST_REMEMBERED and all(_is_plain(each, tensors) for each in outputs):
        _results[key] = [None if each is None else _Form.of(each) for each in outputs], nesting
    return result


def _is_plain(output: object, inputs: list[Tensor]) -> bool:
    """Whether a blank can stand for it: it owns its memory, and no more than its shape needs."""
    if not isinstance(output, Tensor):
        return output is None
    storage = output.untyped_storage()
    is_shared = any(storage is each.untyped_storage() for each in inputs)
    return output.is_meta and not is_shared and storage.nbytes() == output.nbytes
