"""What follows from the hooks that a strategy overrides, and from what it declares."""

import ast
import inspect
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

from fade_flower.errors import FadeError, did_you_mean

if TYPE_CHECKING:
    from fade_flower.federation.strategies.modular import ModularStrategy

# Through these, one client could change what another adds.
CHOOSING = {
    "candidates",
    "cohort",
    "deal_modules",
    "assign",
    "job_for",
    "jobs",
    "choose_module",
    "choose_steps",
    "choose_objective_options",
}
# These hooks are told what happens, and decide nothing.
LOGGING = {"prepare", "conclude", "log_round"}


def only_logs(kind: type, parent: type) -> bool:
    """Return whether `kind` changes nothing that `parent` does, and extends only what `parent`
    extends.
    """
    others = [each for each in kind.__mro__ if each not in parent.__mro__]
    defined = {name for each in others for name in vars(each) if not name.startswith("_")}
    return not any(map(_is_library, others)) and not (defined - LOGGING) & {*dir(parent)}


def supports_privacy(kind: type["ModularStrategy"]) -> bool:
    """Return whether the class declares that it supports privacy.

    A subclass inherits the declaration only while it overrides none of the hooks that choose.
    """
    last = next(
        vars(each) for each in kind.__mro__ if vars(each).keys() & {*CHOOSING, "supports_privacy"}
    )
    return bool(last.get("supports_privacy"))


def check_hooks(kind: type) -> None:
    """Refuse a method that was meant as a hook, and would never be called."""
    own = [each for each in kind.__mro__ if not _is_library(each)]
    inherited = {name for each in kind.__mro__ if _is_library(each) for name in vars(each)}
    defined = {name: value for each in own for name, value in vars(each).items()}
    used = {name for each in own for name in _attributes_read(each)}
    free_hooks = [name for name in inherited - defined.keys() if not name.startswith("_")]
    for name in sorted(defined.keys() - inherited - used):
        if name.startswith("_") or not inspect.isfunction(defined[name]):
            continue
        hint = " Only a subclass of Fade has it." if name == "choose_module" else ""
        if hint := hint or did_you_mean(name, free_hooks):
            raise FadeError(f"strategy: nothing would call {kind.__name__}.{name}.{hint}")


def _is_library(kind: type) -> bool:
    return kind.__module__.partition(".")[0] in ("fade_flower", "flwr", "abc", "builtins")


def _attributes_read(kind: type) -> Iterator[str]:
    """Yield the attributes that the class's file names, or its methods if there is no file."""
    for method in filter(inspect.isfunction, vars(kind).values()):
        yield from method.__code__.co_names
    with suppress(OSError, TypeError):
        tree = ast.parse(inspect.getsource(inspect.getmodule(kind) or kind))
        yield from (node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute))
