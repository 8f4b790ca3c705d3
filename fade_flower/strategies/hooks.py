"""Finding the method of a user's strategy that was meant as a hook, and would never be called."""

import ast
import inspect
from collections.abc import Iterator
from contextlib import suppress

from fade_flower.errors import FadeError, did_you_mean
from fade_flower.strategies.fade import Fade


def check_hooks(kind: type) -> None:
    own = [each for each in kind.__mro__ if not _is_library(each)]
    inherited = {name for each in kind.__mro__ if _is_library(each) for name in vars(each)}
    defined = {name: value for each in own for name, value in vars(each).items()}
    used = {name for each in own for name in _attributes_read(each)}
    free_hooks = [name for name in inherited - defined.keys() if not name.startswith("_")]
    for name in sorted(defined.keys() - inherited - used):
        if name.startswith("_") or not inspect.isfunction(defined[name]):
            continue
        hint = " Only a subclass of Fade has it." if name in vars(Fade) else ""
        if hint := hint or did_you_mean(name, free_hooks):
            raise FadeError(f"strategy: nothing would call {kind.__name__}.{name}.{hint}")


def _is_library(kind: type) -> bool:
    return kind.__module__.partition(".")[0] in ("fade_flower", "flwr", "abc", "builtins")


def _attributes_read(kind: type) -> Iterator[str]:
    """In the file that defines it, and in its methods where there is no file."""
    for method in filter(inspect.isfunction, vars(kind).values()):
        yield from method.__code__.co_names
    with suppress(OSError, TypeError):
        tree = ast.parse(inspect.getsource(inspect.getmodule(kind) or kind))
        yield from (node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute))
