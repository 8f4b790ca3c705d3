"""The machine that this process runs on."""

import platform
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from fade_flower.errors import FadeError

# A card's device, its driver's record of it, and a Jetson's mark and its memory's device.
GPU_FILES = ("dev/nvidia[0-9]*", "proc/driver/nvidia/gpus/*", "etc/nv_tegra_release", "dev/nvmap")


@dataclass(frozen=True)
class Gpu:
    """Holds what a plan needs to know of a device's GPU."""

    shares_memory: bool
    """The GPU shares the CPU's memory, as on a Jetson."""
    bfloat16: bool


def pick_device(setting: str) -> torch.device:
    if setting == "cpu":
        return torch.device("cpu")
    if torch.cuda.is_available():
        return torch.device("cuda", 0)
    if setting == "cuda":
        raise FadeError("device: 'cuda' was asked for, but torch sees no GPU. Use 'auto' or 'cpu'.")
    return torch.device("cpu")


def has_gpu_files(root: Path = Path("/")) -> bool:
    """Return whether the machine has a GPU of NVIDIA's, also if torch cannot use it."""
    return any(next(root.glob(pattern), None) for pattern in GPU_FILES)


def has_bfloat16(device: torch.device) -> bool:
    """Return whether the device has bfloat16 in hardware. Emulated, it is slower than float32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return torch.cpu._is_avx512_bf16_supported()


def shares_memory(device: torch.device) -> bool:
    """Return whether the device is a GPU whose tensors lie in the host's RAM."""
    return device.type == "cuda" and bool(torch.cuda.get_device_properties(device).is_integrated)


def gpu_of(device: torch.device) -> Gpu | None:
    return Gpu(shares_memory(device), has_bfloat16(device)) if device.type == "cuda" else None


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    capability = torch.backends.cpu.get_cpu_capability()
    return f"{platform.machine()} CPU ({capability}), threads: {torch.get_num_threads()}"


@contextmanager
def threads_limited_to(count: int) -> Iterator[None]:
    """Limit torch's threads for this thread, and for threads that first use torch meanwhile."""
    before = torch.get_num_threads()
    if count == before:
        yield
        return
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
