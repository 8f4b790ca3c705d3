"""What a device imports for a run's model. Nearly every model needs only torch."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module

import torch

from fade_flower.core.models.blueprint import prepare_to_read
from fade_flower.core.training.stored import Stored

# Each library, and what it imports wherever that is installed: up to 130 MiB.
UNUSED = {
    "hf": ("transformers", ("triton", "torchvision", "scipy")),
    "timm": ("timm", ("triton",)),
    "torchvision": ("torchvision", ("triton",)),
}

_imported_without = set[str]()


def import_library(model: str) -> None:
    """Load what any job may need of torch, and what stands in for a model's library.

    Only a job's message says if the library itself is needed, and that job then imports it.
    """
    # For a streamed, sliced or recomputed step, torch imports 40 MiB of its own when it first meets
    # a gradient that is given, or a subclass of Tensor. That has to count as fixed cost.
    import_module("torch.fx.experimental.symbolic_shapes")
    Stored(torch.zeros(1), torch.float32, torch.device("cpu")).neg()
    if model.partition(":")[0] in UNUSED:
        prepare_to_read()


@contextmanager
def without_extras(model: str) -> Iterator[None]:
    """Hide the unused packages from a model's library, unless it has seen them already."""
    library, extras = UNUSED.get(model.partition(":")[0], ("", ()))
    if library not in sys.modules:
        _imported_without.add(library)
    hidden = [n for n in extras if library in _imported_without and n not in sys.modules]
    # To Python, a module that is None is not installed.
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in hidden:
            del sys.modules[name]
