"""Keeping freed memory for the next tensor, within a budget.

Memory that goes back to the system has to be faulted in again, which can take a third of a step.
So a device keeps all that it frees, and a thread gives the idle part back whenever the whole has
passed the budget. A step's tensors are of few sizes, so that is seldom.
"""

import mmap
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fade_flower.core import memory

STATM = Path("/proc/self/statm")
# Each look takes a core from the job, so the next comes when the room could be full.
BYTES_FILLED_A_SECOND, LEAST_PAUSE, LONGEST_PAUSE = 8e9, 0.002, 0.25


def own_bytes() -> int:
    """Return this process's resident memory, without its code and mapped files."""
    _, resident, of_files, *_ = STATM.read_bytes().split()
    return (int(resident) - int(of_files)) * mmap.PAGESIZE


@contextmanager
def reusing_memory(room: int) -> Iterator[None]:
    """Keep freed memory, while the process holds at most `room` bytes more than it does now.

    This is for a process with one heap, as `ALLOCATOR` gives a device's.
    """
    if not memory.keeps_to_a_budget():  # Without glibc, there is nothing to set.
        yield
        return
    memory.trim_heap()
    is_over = threading.Event()

    def watch(most: int) -> None:
        trimmed, pause = 0, LEAST_PAUSE
        while not is_over.wait(pause):
            if (now := own_bytes()) > most and now != trimmed:
                memory.trim_heap()
                trimmed = own_bytes()
            pause = min(max((most - now) / BYTES_FILLED_A_SECOND, LEAST_PAUSE), LONGEST_PAUSE)

    (watcher := threading.Thread(target=watch, args=[own_bytes() + room], daemon=True)).start()
    memory.keep_all_in_the_heap()
    try:
        yield
    finally:
        is_over.set()
        watcher.join()
        memory.return_freed_memory()
        memory.trim_heap()
