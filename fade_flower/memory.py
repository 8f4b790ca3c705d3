"""This process's memory: how much is free, and when freed memory goes back to the system."""

import ctypes
import platform
import resource
from pathlib import Path

import psutil
import torch

from fade_flower.limits import CGROUP, left_by_rlimits, left_in_cgroups

# Of what is free, the share that `auto` takes. The rest is for the runtime, and for other programs.
AUTO_SHARE = 0.75
MIB = 2**20
M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_THRESHOLD = -1, -2, -3
# In plain RuntimeErrors: from the CPU's allocator, CUDA, its libraries, and torch on a Jetson.
OUT_OF_MEMORY = ("DefaultCPUAllocator", "error: out of memory", "_ALLOC_FAILED", "NVML_SUCCESS ==")
# Whole messages, from C++ and oneDNN, whose own allocations can be the ones to meet `ulimit`.
UNDER_ULIMIT = ("std::bad_alloc", "could not create a primitive", "could not execute a primitive")


def free_bytes(device: torch.device, cgroup: Path = CGROUP) -> int:
    free = [psutil.virtual_memory().available]
    free += [*left_in_cgroups(cgroup), left_by_rlimits()]
    if device.type == "cuda":
        free.append(torch.cuda.mem_get_info(device)[0])
    return int(min(free))


def auto_budget(device: torch.device, cgroup: Path = CGROUP) -> int:
    return max(1, int(AUTO_SHARE * free_bytes(device, cgroup) / MIB)) * MIB


def peak_bytes(device: torch.device) -> int:
    """The most that this process has held, and what torch has held on its GPU."""
    on_card = torch.cuda.max_memory_reserved(device) if device.type == "cuda" else 0
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 + on_card


class _Allocator:
    """There is one for the whole process."""

    returns_memory: bool = False


def return_freed_memory() -> None:
    """For a device. By default glibc keeps freed tensors of up to 32 MiB, which breaks a budget."""
    _tune_malloc({M_MMAP_THRESHOLD: 2**12, M_TRIM_THRESHOLD: 2**16, M_TOP_PAD: 0})
    _Allocator.returns_memory = _is_glibc()


def keep_freed_memory() -> None:
    """For a simulation. Otherwise every pass pays page faults for the same tensors again."""
    _tune_malloc({M_MMAP_THRESHOLD: 2**25, M_TRIM_THRESHOLD: 2**29, M_TOP_PAD: 2**26})
    _Allocator.returns_memory = False


def trim_heap() -> None:
    """On a device, also return what was freed in the middle of the heap, such as a message."""
    if _Allocator.returns_memory:
        ctypes.CDLL(None).malloc_trim(0)


def _is_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc"


def _tune_malloc(options: dict[int, int]) -> None:
    if _is_glibc():
        for option, value in options.items():
            ctypes.CDLL(None).mallopt(option, value)


def is_out_of_memory(error: BaseException) -> bool:
    is_worded_so = any(words in str(error) for words in OUT_OF_MEMORY) or str(error) in UNDER_ULIMIT
    return is_worded_so or isinstance(error, MemoryError | torch.OutOfMemoryError)
