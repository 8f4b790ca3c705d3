"""Running a node's clients side by side, one to a core, each with a deadline of its own."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Sequence
from queue import SimpleQueue
from typing import Generic, TypeVar

import torch

from fade_flower.core.training.fast.stopwatch import Stopwatch

T = TypeVar("T")
Task = Callable[[threading.Event], T]
"""Should end soon after its event is set."""

SECONDS_TO_STOP, SECONDS_BETWEEN_LOOKS = 30, 0.01


_resting: list[SimpleQueue[Callable[[], None]]] = []


def _in_new_thread(work: Callable[[], None]) -> None:
    # A daemon, so that a client that hangs cannot keep the process alive.
    threading.Thread(target=work, daemon=True).start()


def _in_kept_thread(work: Callable[[], None]) -> None:
    """Run the work in a thread that is kept for later work.

    Each thread has its own heap and plans of convolutions, and cuDNN never frees the plans.
    """

    def serve() -> None:
        while True:
            inbox.get()()
            _resting.append(inbox)

    if _resting:
        inbox = _resting.pop()
    else:
        inbox = SimpleQueue()
        _in_new_thread(serve)
    inbox.put(work)


class _Worker(Generic[T]):
    def __init__(self, task: Task[T], timeout: float, wake: threading.Event) -> None:
        self.task, self.wake, self.timeout = task, wake, timeout
        self.stop, self.stopwatch = threading.Event(), Stopwatch()
        self.results: list[T | Exception] = []
        self.ended, self.threads = threading.Event(), torch.get_num_threads()

    def run(self) -> None:
        try:
            if torch.get_num_threads() != self.threads:  # A kept thread has those of its last task.
                torch.set_num_threads(self.threads)
            with self.stopwatch.timing_this_thread():
                self._settle(self.task(self.stop))
        except Exception as error:
            self._settle(error)
        self.ended.set()

    def _settle(self, result: T | Exception) -> None:
        self.results.append(result)
        self.wake.set()

    def seconds_left(self) -> float:
        """Return the time until this worker's deadline.

        Waiting for a turn is free, unless a client hangs in its own and none comes again.
        """
        worked, stalled = self.stopwatch.read()
        return min(self.timeout - worked, 2 * self.timeout - stalled)

    def is_busy(self) -> bool:
        if not self.results and self.seconds_left() <= 0:
            self._settle(TimeoutError(f"no update within client-timeout ({self.timeout:g} s)"))
            self.stop.set()
        return not self.results


def run_parallel(
    tasks: Sequence[Task[T]], *, workers: int, timeout: float, keep_threads: bool
) -> Generator[T | Exception]:
    """Yield each task's result or error, in order.

    `workers` run at once, with the caller's threads.
    """
    waiting, started = deque(tasks), deque[_Worker[T]]()
    wake = threading.Event()
    try:
        while waiting or started:
            wake.clear()
            busy = [worker for worker in started if worker.is_busy()]
            if waiting and len(busy) < workers:
                started.append(_Worker(waiting.popleft(), timeout, wake))
                (_in_kept_thread if keep_threads else _in_new_thread)(started[-1].run)
            elif started[0].results:
                yield started.popleft().results[0]
            else:
                wake.wait(max(SECONDS_BETWEEN_LOOKS, min(map(_Worker.seconds_left, busy))))
    finally:
        for worker in started:
            worker.stop.set()
        # Python aborts if it exits while a thread is inside torch.
        for worker in filter(_Worker.is_busy, started):
            worker.ended.wait(SECONDS_TO_STOP)
