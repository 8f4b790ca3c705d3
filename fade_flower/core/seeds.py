"""All randomness is a function of the run's seed, a purpose, and numbers such as round and client.

So nothing depends on which node does the work, and resuming needs no saved generator.
"""

import random
import threading
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

import numpy as np
import torch

Pause = Callable[[], AbstractContextManager[None]]

_GLOBAL_GENERATOR = threading.RLock()


def rng(seed: int, purpose: str, *numbers: int) -> np.random.Generator:
    return np.random.default_rng([seed, zlib.crc32(purpose.encode()), *numbers])


def draw_seed(source: np.random.Generator) -> int:
    return int(source.integers(2**63))


def generator_of(device: torch.device | None) -> torch.Generator:
    if device is not None and device.type == "cuda":
        return torch.cuda.default_generators[device.index or 0]
    return torch.default_generator


@contextmanager
def seeded_torch(seed: int, device: torch.device | None = None) -> Iterator[Pause]:
    """Borrow torch's global generator, the only one that initialisers and dropout can use.

    Inside the pause that this yields, other threads may borrow it.
    """
    generator = generator_of(device)
    before: torch.Tensor

    @contextmanager
    def pause() -> Iterator[None]:
        nonlocal before
        own = generator.get_state()
        generator.set_state(before)
        _GLOBAL_GENERATOR.release()
        try:
            yield
        finally:
            _GLOBAL_GENERATOR.acquire()
            before = generator.get_state()
            generator.set_state(own)

    with _GLOBAL_GENERATOR:
        before = generator.get_state()
        generator.manual_seed(seed)
        try:
            yield pause
        finally:
            generator.set_state(before)


@contextmanager
def seeded_libraries(seed: int) -> Iterator[None]:
    """Borrow the global generators of torch, NumPy and Python, from which a user's code draws."""
    with seeded_torch(seed):
        before = random.getstate(), np.random.get_state()
        random.seed(seed)
        np.random.seed(seed % 2**32)
        try:
            yield
        finally:
            random.setstate(before[0])
            np.random.set_state(before[1])
