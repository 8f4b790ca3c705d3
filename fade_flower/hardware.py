"""The machine that this process runs on."""

import platform

import torch

from fade_flower.errors import FadeError


def pick_device(setting: str) -> torch.device:
    if setting == "cpu":
        return torch.device("cpu")
    if torch.cuda.is_available():
        return torch.device("cuda", 0)
    if setting == "cuda":
        raise FadeError("device: 'cuda' was asked for, but torch sees no GPU. Use 'auto' or 'cpu'.")
    return torch.device("cpu")


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    capability = torch.backends.cpu.get_cpu_capability()
    return f"{platform.machine()} CPU ({capability}), threads: {torch.get_num_threads()}"


def is_out_of_memory(error: BaseException) -> bool:
    # torch's CPU allocator raises a plain RuntimeError.
    from_allocator = "DefaultCPUAllocator" in str(error)
    return from_allocator or isinstance(error, MemoryError | torch.OutOfMemoryError)
