"""Keeping a model's library from importing, on a device, what a device never uses."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

# Each library, and what it imports wherever that is installed: up to 130 MiB.
UNUSED = {
    "hf": ("transformers", ("triton", "torchvision", "scipy")),
    "timm": ("timm", ("triton",)),
    "torchvision": ("torchvision", ("triton",)),
}


@contextmanager
def without_extras(model: str) -> Iterator[None]:
    """Around the first use of the model's library in this process."""
    library, extras = UNUSED.get(model.partition(":")[0], ("", ()))
    hidden = [] if library in sys.modules else [n for n in extras if n not in sys.modules]
    # To Python, a module that is None is not installed.
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in hidden:
            del sys.modules[name]
