"""A file of decoded images of one size, in which each image can be added or taken out alone."""

import fcntl
import math
import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, count
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from fade_flower.app.data.source import Shape
from fade_flower.core.data.samples import Rows
from fade_flower.core.disks import SPARE_BYTES


class Slots:
    """Manages a file of decoded images.

    Whoever has the file mapped shares a lock on it. Until they let go, it only grows.
    """

    def __init__(self, file: BinaryIO, shape: Shape) -> None:
        channels, *sides = shape
        self._file, self._shape, self._bytes = file, (*sides, channels), math.prod(shape)
        self._is_alone = False
        with suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._is_alone = True

    def __len__(self) -> int:
        return os.fstat(self._file.fileno()).st_size // self._bytes

    def free(self, used: Rows) -> Iterator[int]:
        """Yield the slots that may be written, lowest first."""
        holes = np.setdiff1d(np.arange(len(self) * self._is_alone), used)
        return chain(holes.tolist(), count(len(self)))

    def has_room(self, slot: int) -> bool:
        return (
            slot < len(self) or shutil.disk_usage(self._file.name).free > SPARE_BYTES + self._bytes
        )

    def write(self, slot: int, pixels: bytes) -> None:
        self._file.seek(slot * self._bytes)
        self._file.write(pixels)
        self._file.flush()

    def sync(self) -> None:
        os.fsync(self._file.fileno())

    def fill_holes(self, used: Rows) -> dict[int, int]:
        """Copy the last images into the free slots before them, and return where each went."""
        last = used[used >= len(used)].tolist() if self._is_alone else []
        moves = dict(zip(last, self.free(used), strict=False))
        for old, new in moves.items():
            self.write(new, os.pread(self._file.fileno(), self._bytes, old * self._bytes))
        return moves

    def cut(self, slots: int) -> None:
        if self._is_alone and slots < len(self):
            self._file.truncate(slots * self._bytes)

    def mapped(self) -> NDArray[np.uint8]:
        """Return all slots. The lock lasts for as long as the array does."""
        fcntl.flock(self._file, fcntl.LOCK_SH)
        if not len(self):
            return np.empty((0, *self._shape), np.uint8)
        return np.memmap(self._file, np.uint8, "r", shape=(len(self), *self._shape))
