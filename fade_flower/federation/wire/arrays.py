"""Tensors as Flower's arrays: one for each name, or laid end to end in a few.

Flower's transport pays for each array, so messages carry the flat form.
"""

import io
import math
import threading
import warnings
from collections import Counter, defaultdict
from collections.abc import Mapping
from functools import lru_cache, partial
from mmap import MADV_DONTNEED, mmap
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
from flwr.app import Array, ArrayRecord
from pydantic import Field, TypeAdapter

from fade_flower.core.models.architecture import Tensors
from fade_flower.core.training.stored import Stored
from fade_flower.core.updates.sums import BadUpdate
from fade_flower.core.updates.transforms import ARRAY_BYTES

WIRE_TYPES = {np.dtype(name) for name in ("f2", "f4", "f8", "i4", "i8", "u1", "?")}
Shape = Annotated[tuple[Annotated[int, Field(ge=0, lt=2**40)], ...], Field(max_length=16)]
LAYOUT = TypeAdapter(dict[str, dict[str, Shape]])
# Every round has the same few headers. Each follows its magic word, version and length.
MOST_HEADERS, HEADER_START = 512, 10
# numpy parses a header with `ast`, which is not thread-safe in some releases of Python.
_ONE_HEADER_AT_A_TIME = threading.Lock()

# Tensors are views of a message's immutable bytes, and are copied before anything writes to them.
warnings.filterwarnings("ignore", "The given NumPy array is not writable", module=__name__)


class Flat(NamedTuple):
    arrays: Mapping[str, Array]
    layout: str
    """This JSON gives the names and shapes of each array's tensors, in order."""


def encode(tensors: Mapping[str, torch.Tensor]) -> dict[str, Array]:
    return {name: _joined([t.detach()], tuple(t.shape)) for name, t in tensors.items()}


def decode(arrays: Mapping[str, Array]) -> Tensors:
    """Return read-only views of the arrays' bytes.

    `Array.numpy` would copy, and trust a claimed size.
    """
    return {name: _view(name, array.data) for name, array in arrays.items()}


def record_of(arrays: Mapping[str, Array]) -> ArrayRecord:
    """Return a record of these very arrays. Its constructor would make each one anew."""
    record = ArrayRecord()
    record.update(arrays)
    return record


def flatten(tensors: Mapping[str, torch.Tensor]) -> Flat:
    groups, filled = defaultdict[str, Tensors](dict), Counter[str]()
    for name, tensor in tensors.items():
        kind = _kind(tensor.dtype)
        groups[f"{kind}-{filled[kind] // ARRAY_BYTES}"][name] = tensor.detach()
        filled[kind] += tensor.nbytes
    layout = {key: {n: tuple(t.shape) for n, t in own.items()} for key, own in groups.items()}
    arrays = {key: _joined(list(own.values())) for key, own in groups.items()}
    return Flat(arrays, LAYOUT.dump_json(layout).decode())


def unflatten(flat: Flat) -> Tensors:
    """Return the tensors as read-only views.

    An array's bytes live as long as any of its tensors.
    """
    tensors: Tensors = {}
    try:
        for key, shapes in LAYOUT.validate_json(flat.layout).items():
            tensors |= tensors_in(flat.arrays[key].data, shapes, key)
    except (ValueError, KeyError, RuntimeError, TypeError, IndexError):
        raise BadUpdate("its arrays do not match their layout") from None
    return tensors


def tensors_in(
    data: bytes | memoryview, shapes: Mapping[str, tuple[int, ...]], key: str
) -> Tensors:
    """Return views of one flat array. If that lies in a mapped file, they stay on the disk."""
    chunks = torch.split(_view(key, data), [math.prod(shape) for shape in shapes.values()])
    views = {name: chunk.view(shapes[name]) for name, chunk in zip(shapes, chunks, strict=True)}
    return left_on_disk(views, data.obj) if isinstance(data, memoryview) else views


def left_on_disk(views: Tensors, pages: object) -> Tensors:
    """Return views of a private mapping as tensors that give its pages back after each use."""
    assert isinstance(pages, mmap)
    release = partial(pages.madvise, MADV_DONTNEED)
    release()  # Reading a header may have mapped megabytes.
    return {name: Stored(view, view.dtype, view.device, release) for name, view in views.items()}


def vectors_loaded(stored: Tensors) -> Tensors:
    """Return the tensors with only the matrices left on the disk, as a job needs them."""
    return {name: each if each.ndim > 1 else each.clone() for name, each in stored.items()}


def _kind(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _joined(tensors: list[torch.Tensor], shape: tuple[int, ...] | None = None) -> Array:
    """Join the tensors into one array.

    Each tensor is copied once, from any device and layout, into the bytes that are sent.
    """
    count = sum(tensor.numel() for tensor in tensors)
    shape = (count,) if shape is None else shape
    kind, header = _header_for(tensors[0].dtype, shape)
    file = io.BytesIO(header)
    if count:
        file.seek(len(header) + count * tensors[0].element_size() - 1)
        file.write(b"\0")
        _fill(torch.from_numpy(np.frombuffer(file.getbuffer(), kind, count, len(header))), tensors)
    # With no view of it left, BytesIO hands over its buffer without a copy.
    return Array(kind, shape, "numpy.ndarray", file.getvalue())


@lru_cache(MOST_HEADERS)
def _header_for(dtype: torch.dtype, shape: tuple[int, ...]) -> tuple[str, bytes]:
    kind, file = np.dtype(_kind(dtype)), io.BytesIO()
    header = {"descr": kind.str, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, header)
    return kind.name, file.getvalue()


def _fill(flat: torch.Tensor, tensors: list[torch.Tensor]) -> None:
    chunks = flat.split_with_sizes([t.numel() for t in tensors]) if len(tensors) > 1 else [flat]
    for chunk, tensor in zip(chunks, tensors, strict=True):
        chunk.view(tensor.shape).copy_(tensor)


def _view(name: str, data: bytes | memoryview) -> torch.Tensor:
    try:
        start = HEADER_START + int.from_bytes(data[HEADER_START - 2 : HEADER_START], "little")
        shape, column_major, dtype = _parsed(bytes(data[:start]))
        flat = np.frombuffer(data, dtype, math.prod(shape), start)
        return torch.from_numpy(flat.reshape(shape, order="F" if column_major else "C"))
    except Exception as error:  # numpy's parser of headers raises many kinds.
        raise BadUpdate(f"{name} is not a plain array: {error}") from None


@lru_cache(MOST_HEADERS)
def _parsed(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    np.lib.format.read_magic(file := io.BytesIO(header))
    with _ONE_HEADER_AT_A_TIME:
        shape, column_major, dtype = np.lib.format.read_array_header_1_0(file)
    if dtype not in WIRE_TYPES:
        raise ValueError(f"type {dtype}")
    return shape, column_major, dtype
