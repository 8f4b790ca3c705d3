"""Saving a round while the next one trains."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager


class Saver:
    def __init__(self, thread: ThreadPoolExecutor) -> None:
        self._thread = thread
        self._pending: Future[None] | None = None

    def start(self, save: Callable[[], None]) -> None:
        """After the save before it, so a slow disk holds the run back and nothing piles up."""
        self.wait()
        self._pending = self._thread.submit(save)

    def wait(self) -> None:
        """Raises what the save raised."""
        if self._pending:
            self._pending.result()


@contextmanager
def saving_aside() -> Iterator[Saver]:
    """However the block ends, a save that has begun is finished."""
    with ThreadPoolExecutor(max_workers=1) as thread:
        saver = Saver(thread)
        yield saver
        saver.wait()
