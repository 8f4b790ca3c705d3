"""Devices' replies on the server's disk, so that its memory does not grow with the cohort."""

import mmap
import tempfile
from collections.abc import Mapping
from pathlib import Path

from flwr.app import Array, RecordDict

from fade_flower.core.disks import scratch_folder
from fade_flower.core.files import WriteFailed, private_folder, writing
from fade_flower.federation.wire.arrays import record_of
from fade_flower.federation.wire.messages import ARRAYS
from fade_flower.federation.wire.outbox import padding

LEAST_SPOOLED = 4 * 2**20


class Spool:
    """Keeps tensors in a file without a name.

    It is gone with the last of its tensors, or with its process.
    """

    def __init__(self) -> None:
        try:
            self._folder = private_folder(scratch_folder())
        except WriteFailed:  # A container's user may have no home.
            self._folder = Path(tempfile.gettempdir())
        with writing(self._folder):
            self._file = tempfile.TemporaryFile(buffering=0, dir=self._folder)  # noqa: SIM115

    def write(self, data: bytes) -> None:
        left = memoryview(data)
        with writing(self._folder):
            while left:
                left = left[self._file.write(left) :]

    def close(self) -> None:
        self._file.close()

    def hand_to(self, content: RecordDict, sizes: Mapping[str, int]) -> None:
        """Make what was written the arrays of this reply."""
        with self._file:
            pages = memoryview(mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_COPY))
        arrays, start = {key: Array("", (), "", b"") for key in sizes}, 0
        for key, size in sizes.items():
            arrays[key].data = pages[start : start + size]  # type: ignore[assignment]
            start += size + len(padding(size))
        content[ARRAYS] = record_of(arrays)


def spool(content: RecordDict) -> None:
    """Move the arrays of a large reply that has come whole to the disk."""
    arrays = content.array_records.get(ARRAYS) or dict[str, Array]()
    sizes = {key: len(array.data) for key, array in arrays.items()}
    if sum(sizes.values()) >= LEAST_SPOOLED:
        file = Spool()
        for array in arrays.values():
            file.write(array.data)
            file.write(padding(len(array.data)))
        file.hand_to(content, sizes)
