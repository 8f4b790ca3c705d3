"""A client's own time, without what it spends waiting for its turn on a GPU."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import ClassVar


class Stopwatch:
    """Times one thread, and lets any thread read the time."""

    last_turn: ClassVar[float] = 0
    """When a wait last ended, in any thread."""

    def __init__(self) -> None:
        # Seconds worked, up to when, and whether it runs. One value, so no reader sees half of it.
        self._state = 0.0, time.monotonic(), True

    def read(self) -> tuple[float, float]:
        """Return the seconds worked, and those of the present wait since anybody got a turn."""
        (worked, since, is_running), now = self._state, time.monotonic()
        if is_running:
            return worked + now - since, 0
        return worked, now - max(since, Stopwatch.last_turn)

    def switch(self, *, on: bool) -> None:
        self._state = self.read()[0], time.monotonic(), on

    @contextmanager
    def timing_this_thread(self) -> Iterator[None]:
        token = _timing.set(self)
        try:
            yield
        finally:
            _timing.reset(token)


_timing = ContextVar[Stopwatch | None]("timing", default=None)


@contextmanager
def waiting() -> Iterator[None]:
    """Stop this thread's stopwatch for the while, if it has one."""
    stopwatch = _timing.get() or Stopwatch()
    stopwatch.switch(on=False)
    try:
        yield
    finally:
        Stopwatch.last_turn = time.monotonic()
        stopwatch.switch(on=True)
