"""Tensors as Flower's arrays: one for each name, or laid end to end in a few.

Flower's transport pays for each array, so messages carry the flat form.
"""

import io
import math
import threading
import warnings
from collections import Counter, defaultdict
from collections.abc import Mapping
from mmap import mmap
from typing import Annotated, NamedTuple

import numpy as np
import torch
from flwr.app import Array
from pydantic import Field, TypeAdapter

from fade_flower.models.architecture import Tensors
from fade_flower.updates.sums import BadUpdate
from fade_flower.updates.transforms import ARRAY_BYTES

WIRE_TYPES = {np.dtype(name) for name in ("f2", "f4", "f8", "i4", "i8", "u1", "?")}
Shape = Annotated[tuple[Annotated[int, Field(ge=0, lt=2**40)], ...], Field(max_length=16)]
LAYOUT = TypeAdapter(dict[str, dict[str, Shape]])
# numpy parses a header with `ast`, which is not thread-safe in some releases of Python.
_ONE_HEADER_AT_A_TIME = threading.Lock()

# Tensors are views of a message's immutable bytes, and are copied before anything writes to them.
warnings.filterwarnings("ignore", "The given NumPy array is not writable", module=__name__)


class Flat(NamedTuple):
    arrays: Mapping[str, Array]
    layout: str
    """As JSON: for each array, the names and shapes of its tensors, in order."""


def encode(tensors: Mapping[str, torch.Tensor]) -> dict[str, Array]:
    return {name: _joined([t.detach()], tuple(t.shape)) for name, t in tensors.items()}


def decode(arrays: Mapping[str, Array]) -> Tensors:
    """Read-only views of the arrays' bytes. `Array.numpy` would copy, and trust a claimed size."""
    return {name: _view(name, array.data) for name, array in arrays.items()}


def flatten(tensors: Mapping[str, torch.Tensor]) -> Flat:
    groups, filled = defaultdict[str, Tensors](dict), Counter[str]()
    for name, tensor in tensors.items():
        kind = _kind(tensor)
        groups[f"{kind}-{filled[kind] // ARRAY_BYTES}"][name] = tensor.detach()
        filled[kind] += tensor.nbytes
    layout = {key: {n: tuple(t.shape) for n, t in own.items()} for key, own in groups.items()}
    arrays = {key: _joined(list(own.values())) for key, own in groups.items()}
    return Flat(arrays, LAYOUT.dump_json(layout).decode())


def unflatten(flat: Flat) -> Tensors:
    """Read-only views. An array's bytes live as long as any of its tensors."""
    tensors: Tensors = {}
    try:
        for key, shapes in LAYOUT.validate_json(flat.layout).items():
            tensors |= tensors_in(flat.arrays[key].data, shapes, key)
    except (ValueError, KeyError, RuntimeError, TypeError, IndexError):
        raise BadUpdate("its arrays do not match their layout") from None
    return tensors


def tensors_in(data: bytes | mmap, shapes: Mapping[str, tuple[int, ...]], key: str) -> Tensors:
    """Views of one flat array."""
    chunks = torch.split(_view(key, data), [math.prod(shape) for shape in shapes.values()])
    return {name: chunk.view(shapes[name]) for name, chunk in zip(shapes, chunks, strict=True)}


def _kind(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _joined(tensors: list[torch.Tensor], shape: tuple[int, ...] | None = None) -> Array:
    """Each tensor is copied once, from any device and layout, into the bytes that are sent."""
    dtype, sizes = np.dtype(_kind(tensors[0])), [tensor.numel() for tensor in tensors]
    file, count = io.BytesIO(), sum(sizes)
    shape = (count,) if shape is None else shape
    header = {"descr": dtype.str, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, header)
    start = file.tell()
    if count:
        file.seek(start + count * dtype.itemsize - 1)
        file.write(b"\0")
        _fill(torch.from_numpy(np.frombuffer(file.getbuffer(), dtype, count, start)), tensors)
    # With no view of it left, BytesIO hands over its buffer without a copy.
    return Array(dtype.name, shape, "numpy.ndarray", file.getvalue())


def _fill(flat: torch.Tensor, tensors: list[torch.Tensor]) -> None:
    for chunk, tensor in zip(torch.split(flat, [t.numel() for t in tensors]), tensors, strict=True):
        chunk.view(tensor.shape).copy_(tensor)


def _view(name: str, data: bytes | mmap) -> torch.Tensor:
    file = data if isinstance(data, mmap) else io.BytesIO(data)
    try:
        np.lib.format.read_magic(file)
        with _ONE_HEADER_AT_A_TIME:
            shape, column_major, dtype = np.lib.format.read_array_header_1_0(file)
        if dtype not in WIRE_TYPES:
            raise ValueError(f"type {dtype}")
        flat = np.frombuffer(data, dtype, math.prod(shape), file.tell())
        return torch.from_numpy(flat.reshape(shape, order="F" if column_major else "C"))
    except Exception as error:  # numpy's parser of headers raises many kinds.
        raise BadUpdate(f"{name} is not a plain array: {error}") from None
