"""Operators on meta tensors, remembered.

Torch works out many results' shapes in Python, at up to 10 ms a call, and a plan asks for the
same ones again and again: each slice of a lean layer is like the last.
"""

from collections.abc import Callable, Hashable
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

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


_results: dict[Hashable, Callable[[tuple[Any, ...]], Any]] = {}


def tensors_of(nested: object) -> list[Tensor]:
    """Return the tensors in an operator's arguments or results.

    This is far quicker than torch's pytrees.
    """
    if isinstance(nested, list | tuple):
        return [tensor for each in nested for tensor in tensors_of(each)]
    return [nested] if isinstance(nested, Tensor) else []


def described(argument: object) -> Hashable:
    if isinstance(argument, list | tuple):
        return tuple(map(described, argument))
    return _Form.of(argument) if isinstance(argument, Tensor) else repr(argument)


def call(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Return `operator(*args, **kwargs)`, or blank tensors like those that it gave before."""
    if operator.is_view:
        return operator(*args, **kwargs)
    key = operator, described((args, *kwargs.items()))
    if known := _results.get(key):
        return known(args)

    result = operator(*args, **kwargs)
    tensors = tensors_of((args, *kwargs.values()))
    if not tensors or len(_results) >= MOST_REMEMBERED:
        return result
    if operator._schema.is_mutable:
        if torch.Tag.pointwise in operator.tags and result is args[0] and result.is_meta:
            _results[key] = itemgetter(0)
    elif isinstance(result, Tensor) and _is_plain(result, tensors):
        form = _Form.of(result)
        _results[key] = lambda _: form.blank()
    elif isinstance(result, tuple) and all(_is_plain(each, tensors) for each in result):
        forms = [None if each is None else _Form.of(each) for each in result]
        _results[key] = lambda _: tuple(each and each.blank() for each in forms)
    return result


def _is_plain(output: object, inputs: list[Tensor]) -> bool:
    """Return whether a blank can stand for this output.

    That is so if it owns its memory, and no more than its shape needs.
    """
    if not isinstance(output, Tensor):
        return output is None
    storage = output.untyped_storage()
    is_shared = any(storage is each.untyped_storage() for each in inputs)
    return output.is_meta and not is_shared and storage.nbytes() == output.nbytes
