"""Running a node's clients side by side, one to a core, each with a deadline of its own."""

import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Sequence
from typing import Generic, TypeVar

T = TypeVar("T")
Task = Callable[[threading.Event], T]
"""Should end soon after its event is set."""

SECONDS_TO_STOP = 30


class _Lane(threading.Thread, Generic[T]):
    def __init__(self, task: Task[T], timeout: float, wake: threading.Event) -> None:
        # A daemon, so that a client that hangs cannot keep the process alive.
        super().__init__(daemon=True)
        self.task, self.wake, self.timeout = task, wake, timeout
        self.stop, self.deadline = threading.Event(), time.monotonic() + timeout
        self.results: list[T | Exception] = []

    def run(self) -> None:
        try:
            self._settle(self.task(self.stop))
        except Exception as error:
            self._settle(error)

    def _settle(self, result: T | Exception) -> None:
        self.results.append(result)
        self.wake.set()

    def is_busy(self) -> bool:
        if not self.results and time.monotonic() >= self.deadline:
            self._settle(TimeoutError(f"no update within client-timeout ({self.timeout:g} s)"))
            self.stop.set()
        return not self.results


def side_by_side(
    tasks: Sequence[Task[T]], *, lanes: int, timeout: float
) -> Generator[T | Exception]:
    """Each task's result or error, in order. `lanes` of them run at once."""
    waiting, started = deque(tasks), deque[_Lane[T]]()
    wake = threading.Event()
    try:
        while waiting or started:
            wake.clear()
            busy = [lane for lane in started if lane.is_busy()]
            if waiting and len(busy) < lanes:
                started.append(_Lane(waiting.popleft(), timeout, wake))
                started[-1].start()
            elif started[0].results:
                yield started.popleft().results[0]
            else:
                wake.wait(started[0].deadline - time.monotonic())
    finally:
        for lane in started:
            lane.stop.set()
        # Python aborts if it exits while a thread is inside torch.
        for lane in filter(_Lane.is_busy, started):
            lane.join(SECONDS_TO_STOP)
