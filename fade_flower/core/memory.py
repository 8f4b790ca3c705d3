"""This process's memory: how much is free, and when freed memory goes back to the system."""

import ctypes
import mmap
import os
import platform
import resource
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from numpy.typing import NDArray

from fade_flower.core.hardware import shares_memory
from fade_flower.core.limits import AUTO_SHARE, CGROUP, left_by_rlimits, left_in_cgroups

MIB = 2**20
M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -2, -3, -4
USUAL_MMAP_MAX = 2**16
# oneDNN may keep a copy of a convolution's gradient for each thread. A plan allows for this many.
PLANNED_THREADS = 2
# In plain RuntimeErrors: from the CPU's allocator, CUDA, its libraries, and torch on a Jetson.
OUT_OF_MEMORY = (
    *("DefaultCPUAllocator", "error: out of memory", "_ALLOC_FAILED", "_ALLOCATION_FAILED"),
    "NVML_SUCCESS ==",
    # cuDNN says so when it has no room for the workspace of any algorithm.
    *("unable to find an engine", "Unable to find a valid cuDNN algorithm"),
)
# Whole messages, from C++ and oneDNN, whose own allocations can be the ones to meet `ulimit`.
UNDER_ULIMIT = ("std::bad_alloc", "could not create a primitive", "could not execute a primitive")
# On a device. By default torch gives cuBLAS 8 to 32 MiB for each thread.
CUBLAS_WORKSPACE_BYTES = MIB
# Linux cuts each request to read ahead to what the disk takes at once, which is this on an SD card.
READ_AT_ONCE = MIB // 2


def free_bytes(device: torch.device, cgroup: Path = CGROUP) -> int:
    free = [psutil.virtual_memory().available]
    free += [*left_in_cgroups(cgroup), left_by_rlimits()]
    # In shared memory CUDA counts the page cache as taken, which the system gives up on demand.
    if device.type == "cuda" and not shares_memory(device):
        free.append(torch.cuda.mem_get_info(device)[0])
    return int(min(free))


def auto_budget(device: torch.device, cgroup: Path = CGROUP) -> int:
    return max(1, int(AUTO_SHARE * free_bytes(device, cgroup) / MIB)) * MIB


def peak_bytes(device: torch.device) -> int:
    """Return the most that this process has held, with what torch has held on its GPU."""
    on_card = torch.cuda.max_memory_reserved(device) if device.type == "cuda" else 0
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 + on_card


@contextmanager
def held_to(budget: int, device: torch.device, *, message: int) -> Iterator[None]:
    """Let torch reserve no more of a GPU than the budget leaves. 0 stands for no budget.

    Near that limit it frees its cache, and cuDNN takes an algorithm with a smaller workspace.
    """
    if device.type != "cuda" or not budget:
        yield
        return
    torch.cuda.empty_cache()
    limit = torch.cuda.memory_reserved(device) + budget - message * shares_memory(device)
    share = limit / torch.cuda.get_device_properties(device).total_memory
    torch.cuda.set_per_process_memory_fraction(min(1.0, max(0.0, share)), device)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0, device)
        torch.cuda.empty_cache()  # The reply is made on the host.


def _shrink_workspaces() -> None:
    """Make cuBLAS's workspaces small. torch reads these sizes at its first product on a GPU."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", f":{CUBLAS_WORKSPACE_BYTES // 1024}:1")
    os.environ.setdefault("CUBLASLT_WORKSPACE_SIZE", str(CUBLAS_WORKSPACE_BYTES // 1024))


class _Allocator:
    """This records how the process's one allocator has been set."""

    returns_memory: bool = False
    spare_threads: int = 0


def return_freed_memory() -> None:
    """Have freed memory go back to the system at once, as a budget needs.

    By default glibc keeps freed tensors of up to 32 MiB.
    """
    _tune_malloc(own_pages_from=mmap.PAGESIZE, kept=2**16, ahead=0)
    _Allocator.returns_memory, _Allocator.spare_threads = _is_glibc(), 0
    _shrink_workspaces()


def keep_freed_memory() -> None:
    """Keep freed memory, so that a simulation does not fault the same tensors in again."""
    _tune_malloc(own_pages_from=2**25, kept=2**29, ahead=2**26)
    _Allocator.returns_memory = False


def keep_all_in_the_heap() -> None:
    """Have freed blocks of any size stay with the process, until `trim_heap` returns them."""
    _tune_malloc(own_pages_from=None, kept=2**31 - 1, ahead=0)


def keeps_to_a_budget() -> bool:
    """Return whether this process is a device's, as `return_freed_memory` has set it up."""
    return _Allocator.returns_memory


def allow_spare_threads(count: int) -> None:
    """Let this job's backward passes take so many threads more than its plan allows for."""
    _Allocator.spare_threads = count


def backward_threads() -> int:
    """Return the threads for weights' gradients, which only a budget limits."""
    most = PLANNED_THREADS + _Allocator.spare_threads if keeps_to_a_budget() else sys.maxsize
    return min(most, torch.get_num_threads())


def trim_heap() -> None:
    """On a device, return what was freed in the middle of the heap too, such as a message."""
    if _Allocator.returns_memory:
        _libc().malloc_trim(0)


def read_rows(array: NDArray[Any], rows: NDArray[Any]) -> NDArray[Any]:
    """Return these rows of an array.

    A device reads them from a mapped file one at a time, since the kernel may map 2 MiB for each.
    """
    file: object = array
    while file is not None and not isinstance(file, mmap.mmap):
        file = getattr(file, "base", None)
    if file is None or not _Allocator.returns_memory:
        return np.asarray(array[rows])
    found = np.empty((len(rows), *array.shape[1:]), array.dtype)
    for at, row in enumerate(rows):
        found[at] = array[row]
        file.madvise(mmap.MADV_DONTNEED)
    return found


def read_ahead(mapped: torch.Tensor) -> None:
    """Have the system begin to read a tensor that lies in a mapped file. Others are left alone."""
    start, advise = mapped.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE, _libc().madvise
    end = mapped.data_ptr() + mapped.nbytes
    for at in range(start, end, READ_AT_ONCE) if mapped.is_cpu else ():
        advise(
            ctypes.c_void_p(at), ctypes.c_size_t(min(READ_AT_ONCE, end - at)), mmap.MADV_WILLNEED
        )


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


@cache
def _is_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc"


def _tune_malloc(*, own_pages_from: int | None, kept: int, ahead: int) -> None:
    """Set which blocks are mapped apart, what stays at the heap's top, and how far that grows."""
    options = {M_TRIM_THRESHOLD: kept, M_TOP_PAD: ahead, M_MMAP_MAX: 0}
    if own_pages_from:
        options |= {M_MMAP_THRESHOLD: own_pages_from, M_MMAP_MAX: USUAL_MMAP_MAX}
    for option, value in options.items() if _is_glibc() else ():
        _libc().mallopt(option, value)


def is_out_of_memory(error: BaseException) -> bool:
    is_worded_so = any(words in str(error) for words in OUT_OF_MEMORY) or str(error) in UNDER_ULIMIT
    return is_worded_so or isinstance(error, MemoryError | torch.OutOfMemoryError)
