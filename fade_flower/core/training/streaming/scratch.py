"""The place for tensors that do not fit in memory: one file without a name.

So only its owner can read it, and it is gone when its process ends, however that comes about.
"""

import mmap
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import IO

import torch
from torch import Tensor

from fade_flower.core.files import private_folder, writing
from fade_flower.core.training.memory_plan import Streaming

Load = Callable[[], Tensor]
"""Returns a tensor that must not be written to. Its memory is free again once it is dropped."""


class Scratch:
    def __init__(self, folder: Path, streaming: Streaming) -> None:
        self.folder, self.written = folder, 0
        self._room = {True: streaming.passing, False: streaming.resident}
        self._free, self._end = defaultdict[int, list[int]](list), 0

    @cached_property
    def file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile(buffering=0, dir=private_folder(self.folder))  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    def put(self, tensor: Tensor, *, is_passing: bool = False) -> Load:
        """Take over a tensor. It stays in memory if the plan has room left for its kind."""
        size = tensor.untyped_storage().nbytes()
        if size > self._room[is_passing] and tensor.numel():
            with writing(self.folder):
                return self._written(tensor.detach())

        def load() -> Tensor:
            return tensor.detach()

        self._room[is_passing] -= size
        weakref.finalize(load, _give_back, self._room, is_passing, size)
        return load

    def _written(self, tensor: Tensor) -> Load:
        """Write the tensor to the file, and return what loads it.

        It is written and not mapped, since a full disk would kill a process that maps.
        """
        size = -(-tensor.nbytes // mmap.ALLOCATIONGRANULARITY) * mmap.ALLOCATIONGRANULARITY
        if not self._free[size]:
            self._free[size].append(self._end)
            self._end += size
        order = sorted(range(tensor.ndim), key=lambda axis: -tensor.stride()[axis])
        slot = _Slot(self, self._free[size].pop(), dense := tensor.permute(order), order)
        weakref.finalize(slot, self._free[size].append, slot.start)
        left = dense.cpu().contiguous().view(-1).view(torch.uint8).numpy().data
        self.file.seek(slot.start)
        while left:
            left = left[self.file.write(left) :]
        self.written += size
        return slot


def _give_back(room: dict[bool, int], is_passing: bool, size: int) -> None:
    room[is_passing] += size


class _Pages(mmap.mmap):
    slot: "_Slot"
    """Nothing else is written there while this is mapped."""


class _Slot:
    """Loads a tensor in the file, with its axes in the order that they had in memory."""

    def __init__(self, scratch: Scratch, start: int, dense: Tensor, order: list[int]) -> None:
        self.scratch, self.start, self.size = scratch, start, dense.nbytes
        self.shape, self.dtype = dense.shape, dense.dtype
        self.axes = [order.index(axis) for axis in range(len(order))]

    def __call__(self) -> Tensor:
        file = self.scratch.file.fileno()
        pages = _Pages(file, self.size, access=mmap.ACCESS_COPY, offset=self.start)
        pages.slot = self
        return torch.frombuffer(pages, dtype=self.dtype).view(self.shape).permute(self.axes)
