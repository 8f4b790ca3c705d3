"""Saving rounds while the next ones train. Rounds that are over in a moment are saved together."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Generic, TypeVar

L = TypeVar("L")
C = TypeVar("C")

# The first rounds are saved one by one, so that a fault shows at once. After them, a kill loses
# only the rounds that ended within so many seconds of the last save.
FIRST_ROUNDS, SECONDS_BETWEEN_SAVES = 20, 1


class Saver(Generic[L, C]):
    def __init__(self, save: Callable[[list[L], C], None], thread: ThreadPoolExecutor) -> None:
        """Make a saver that calls `save` in `thread`.

        `save` takes the lines of the rounds since it was last called, and their last state.

        `save` takes the lines of the rounds since it was last called, and their last state.
        """
        self._save, self._thread = save, thread
        self._pending: Future[None] | None = None
        self._unsaved: tuple[list[L], C] | None = None
        self._rounds, self._saved = 0, time.monotonic()

    def add(self, line: L, checkpoint: C) -> None:
        self._unsaved = [*(self._unsaved[0] if self._unsaved else ()), line], checkpoint
        self._rounds += 1
        if self._rounds <= FIRST_ROUNDS or time.monotonic() - self._saved >= SECONDS_BETWEEN_SAVES:
            self.start()

    def start(self) -> None:
        """Save after the save before it, so a slow disk holds the run back and nothing piles up."""
        if self._pending:
            self._pending.result()
        if unsaved := self._unsaved:
            self._unsaved, self._saved = None, time.monotonic()
            self._pending = self._thread.submit(self._save, *unsaved)

    def wait(self) -> None:
        """Return once every round is saved. Raises what a save raised."""
        self.start()
        if self._pending:
            self._pending.result()


@contextmanager
def saving_aside(save: Callable[[list[L], C], None]) -> Iterator[Saver[L, C]]:
    """Yield a saver with a thread of its own.

    However the block ends, its finished rounds are saved, unless a save has failed.
    """
    with ThreadPoolExecutor(max_workers=1) as thread:
        saver = Saver(save, thread)
        try:
            yield saver
        finally:
            saver.wait()
