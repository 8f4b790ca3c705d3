"""Keeping a model's library from importing, on a device, what a device never uses."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module

# Each library, and what it imports wherever that is installed: up to 130 MiB.
UNUSED = {
    "hf": ("transformers", ("triton", "torchvision", "scipy")),
    "timm": ("timm", ("triton",)),
    "torchvision": ("torchvision", ("triton",)),
}
SLOW_PARTS = {"transformers": "transformers.modeling_utils"}

_imported_without = set[str]()


def import_library(model: str) -> None:
    """Ahead of a device's jobs, which would each take seconds for it."""
    with without_extras(model):
        if library := UNUSED.get(model.partition(":")[0]):
            import_module(SLOW_PARTS.get(library[0], library[0]))


@contextmanager
def without_extras(model: str) -> Iterator[None]:
    """Around each use of the model's library that may import, unless it has seen them already."""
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
