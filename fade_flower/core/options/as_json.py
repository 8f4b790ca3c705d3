"""Options travel to a client as JSON, in a form from which each comes back as what it was."""

import datetime
import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from fade_flower.errors import FadeError

# Every job of a round carries its own copy.
MOST_VALUES = 100_000
KIND = "@"
REBUILD: dict[str, Callable[..., object]] = {
    "dict": dict,
    "tuple": tuple,
    "date": datetime.date.fromisoformat,
    "datetime": datetime.datetime.fromisoformat,
    "time": datetime.time.fromisoformat,
    "number": lambda value, dtype: np.dtype(dtype).type(value),
    "array": lambda values, dtype, shape: np.array(values, dtype).reshape(shape),
    "tensor": lambda values, dtype, shape: torch.tensor(
        values, dtype=getattr(torch, dtype), device="cpu"
    ).reshape(shape),
}


def written(options: Mapping[str, object]) -> str:
    """Return the options as JSON. Raises FadeError for one that would not come back the same."""
    return json.dumps({name: _plain(name, options[name]) for name in sorted(options)})


def read(text: str) -> dict[str, Any]:
    return dict(json.loads(text, object_hook=_rebuilt))


def _rebuilt(table: dict[str, Any]) -> object:
    return REBUILD[table[KIND][0]](*table[KIND][1:]) if KIND in table else table


def _plain(name: str, value: object) -> object:
    match value:
        case np.integer() | np.floating() | np.bool_() if _is_real(value):
            return {KIND: ["number", value.item(), value.dtype.name]}
        case None | int() | float() | str():
            return value
        case list():
            return [_plain(name, each) for each in value]
        case tuple() if type(value) in (tuple, torch.Size):
            return {KIND: ["tuple", _plain(name, list(value))]}
        case Mapping():
            return {KIND: ["dict", _plain(name, [list(pair) for pair in value.items()])]}
        case datetime.date() | datetime.time() if type(value).__name__ in REBUILD:
            return {KIND: [type(value).__name__, value.isoformat()]}
        case np.ndarray() if type(value) is np.ndarray and _is_real(value):
            return _flattened(name, "array", value, value.dtype.name)
        case torch.Tensor() if value.layout == torch.strided and not value.is_complex():
            return _flattened(name, "tensor", value, str(value.dtype).removeprefix("torch."))
    raise FadeError(
        f"The option {name} holds a {type(value).__name__} that cannot be sent to a client. Give "
        "text, or real numbers, arrays or tensors, alone or in a list, tuple or dict."
    )


def _is_real(value: np.ndarray | np.generic) -> bool:
    return value.dtype.kind in "biuf" and value.dtype.itemsize <= 8


def _flattened(name: str, kind: str, value: np.ndarray | torch.Tensor, dtype: str) -> object:
    if len(flat := value.reshape(-1)) > MOST_VALUES:
        raise FadeError(
            f"The option {name} has {len(flat):,} values, over the limit of {MOST_VALUES:,}."
        )
    return {KIND: [kind, flat.tolist(), dtype, list(value.shape)]}
