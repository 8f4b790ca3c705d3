"""This process's memory: how much is free, and when freed memory goes back to the system."""

import ctypes
import platform
from pathlib import Path

import psutil
import torch

# Of what is free, the share that `auto` takes. The rest is for the runtime, and for other programs.
AUTO_SHARE = 0.75
MIB = 2**20
CGROUP = Path("/sys/fs/cgroup")
M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_THRESHOLD = -1, -2, -3


def auto_budget(device: torch.device, cgroup: Path = CGROUP) -> int:
    free = [psutil.virtual_memory().available]
    limit = cgroup / "memory.max"
    if limit.exists() and limit.read_text().strip().isdigit():  # In a container.
        used = dict(line.split() for line in (cgroup / "memory.stat").read_text().splitlines())
        free.append(int(limit.read_text()) - int(used["anon"]))
    if device.type == "cuda":
        free.append(torch.cuda.mem_get_info(device)[0])
    return max(1, int(AUTO_SHARE * min(free) / MIB)) * MIB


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
    # torch's CPU allocator raises a plain RuntimeError.
    from_allocator = "DefaultCPUAllocator" in str(error)
    return from_allocator or isinstance(error, MemoryError | torch.OutOfMemoryError)
