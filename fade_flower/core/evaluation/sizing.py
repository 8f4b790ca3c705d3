"""How many images go through a model at once: by the planner's model, then by what happens."""

import gc
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

import torch

from fade_flower.core import memory
from fade_flower.core.limits import left_by_rlimits
from fade_flower.core.options.budgets import size_text
from fade_flower.core.training.memory_plan import PLAIN, MemoryPlan
from fade_flower.errors import FadeError

if TYPE_CHECKING:
    from fade_flower.core.partition.costs import Costs

T = TypeVar("T")

BATCH = 100
"""The most images at once. Each block of this many shares a seed, whatever the batch."""
FLOPS_A_BLOCK, LEAST_BLOCK = 150e9, 6
# Of what is free. The rest is for copies of the weights, gaps in the heap, and other work.
SHARE = 0.5


class TooLittleMemory(FadeError):
    def __init__(self, detail: str = "") -> None:
        super().__init__(
            f"There is too little memory to evaluate the model, even one image at a time{detail}. "
            "Free some memory or raise its limit, or choose a smaller model or image-size."
        )


def bytes_per_image(costs: "Costs", batch: int = BATCH, plan: MemoryPlan = PLAIN) -> int:
    """Return the modelled bytes for each image in an attack on the whole model, without weights."""
    return (costs.evaluation_memory(batch, plan) - costs.evaluation_weights(plan)) // batch


def block_size(costs: "Costs", device: torch.device) -> int:
    """Return the images in a block of a test: on a CPU, few enough to show progress often."""
    if device.type == "cuda":
        return BATCH
    return halved_to(max(LEAST_BLOCK, int(FLOPS_A_BLOCK / costs.evaluation_flops(1))))


def room_for_images(image_bytes: int, device: torch.device) -> int:
    """Return how many images can be attacked at once in the memory that is free now."""
    if _free_bytes(device) < image_bytes:
        _release_memory()
        # Under `ulimit` it is safe to try, where the kernel would otherwise kill the process.
        if (free := _free_bytes(device)) < image_bytes <= left_by_rlimits():
            raise TooLittleMemory(f": that needs {size_text(image_bytes)}, of {size_text(free)}")
    return max(1, int(SHARE * _free_bytes(device)) // image_bytes)


def halved_to(room: int, batch: int = BATCH) -> int:
    """Halve the batch until it fits the room.

    Halving keeps to a few sizes, for each of which a convolution makes its plans anew.
    """
    while batch > max(1, room):
        batch //= 2
    return batch


def fitting_batch(image_bytes: int, device: torch.device, most: int = BATCH) -> int:
    return halved_to(room_for_images(image_bytes, device), most)


def shrinking(work: Callable[[int], T], batch: int) -> T:
    """Return `work(batch)`, begun again with half the batch whenever it runs out of memory."""
    while batch:
        try:
            return work(batch)
        except Exception as error:
            if not memory.is_out_of_memory(error):
                raise
        _release_memory()  # Only here has the traceback let go of its tensors.
        batch //= 2
    raise TooLittleMemory


def whole(work: Callable[[], T]) -> T:
    """Do work that no smaller batch would help, or raise TooLittleMemory."""
    return shrinking(lambda batch: work(), 1)


def _free_bytes(device: torch.device) -> int:
    """Return the free bytes, with what torch has set aside on the GPU but does not use."""
    if device.type != "cuda":
        return memory.free_bytes(device)
    unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return memory.free_bytes(device) + unused


def _release_memory() -> None:
    gc.collect()
    memory.return_freed_memory()
    memory.trim_heap()
