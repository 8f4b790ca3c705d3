"""What a device has written for its jobs in the last 24 hours, since flash memory wears."""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
from filelock import FileLock
from pydantic import TypeAdapter, ValidationError

from fade_flower.core.files import private_folder, write_whole
from fade_flower.core.options.budgets import size_text
from fade_flower.errors import FadeError
from fade_flower.federation.wire.held_back import DAY

# Writes are added up over so many seconds, which keeps the file small.
SLOT = 600
_SLOTS = TypeAdapter(dict[int, int])


@dataclass(frozen=True)
class Ledger:
    path: Path
    limit: int | None

    def seconds_until(self, size: int) -> float:
        """Return how long it takes until so many more bytes are within the limit."""
        if self.limit is None or not size:
            return 0
        if size > self.limit:
            raise FadeError(
                f"daily-writes: this work would write {size_text(size)}, and the device allows "
                f"{size_text(self.limit)} a day. Raise that setting on the device."
            )
        slots, until = self._read(), 0
        while slots.total() + size > self.limit:
            del slots[oldest := min(slots)]
            until = oldest + DAY
        return max(0, until - time.time())

    @contextmanager
    def counting(self) -> Iterator[Callable[[int], None]]:
        """Yield a function that books bytes before they are written, so that a kill loses none.

        In the end the system's own count takes their place, if it keeps one.
        """
        before, booked = bytes_written(), Counter[int]()

        def book(size: int) -> None:
            if size:
                booked.update(entry := {_slot(): size})
                self._change(Counter(entry), Counter())

        try:
            yield book
        finally:
            if booked and (measured := bytes_written() - before):
                self._change(Counter({_slot(): measured}), booked)

    def _read(self) -> Counter[int]:
        """Return the bytes by the end of their slot. A clock that is set back holds none longer."""
        slots = Counter[int]()
        with suppress(OSError, ValidationError):
            for end, size in _SLOTS.validate_json(self.path.read_bytes()).items():
                if end + DAY > time.time():
                    slots[min(end, _slot())] += size
        return slots

    def _change(self, more: Counter[int], less: Counter[int]) -> None:
        """Add to the ledger and take from it, if the disk allows.

        A disk that cannot take this takes no job either, and that has its own message.
        """
        with suppress(OSError), FileLock(private_folder(self.path.parent) / "lock", mode=0o600):
            write_whole(self.path, _SLOTS.dump_json(self._read() - less + more), private=True)


def _slot() -> int:
    return math.ceil(time.time() / SLOT) * SLOT


def bytes_written() -> int:
    """Return what this process has written to disks, or 0 if the system does not say."""
    with suppress(AttributeError, psutil.Error, OSError, ValueError, RuntimeError):
        return int(psutil.Process().io_counters().write_bytes)
    return 0
