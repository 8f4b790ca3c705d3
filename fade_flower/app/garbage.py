"""Keeping Python's garbage collector from slowing a command's start."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def few_full_collections() -> Iterator[None]:
    """Put off the collections that walk all objects, which take a fifth of an import's time.

    Young garbage is still collected. This is not for training, where old cycles may hold tensors.
    """
    usual = gc.get_threshold()
    gc.set_threshold(*usual[:2], 1000)
    try:
        yield
    finally:
        gc.set_threshold(*usual)
