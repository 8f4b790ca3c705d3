"""Importing what a setting names as `package.module:name`."""

import re
import sys
import traceback
from collections.abc import Callable, Mapping
from importlib import import_module
from pathlib import Path

from fade_flower.errors import FadeError, did_you_mean

OWN_NAME = re.compile(r"(?!\d|timm:|torchvision:|hf:)[\w.]+:(?!\d)\w+")
NEVER_OBJECTS = {"dataset", "strategy", "objective", "attack", "optimizer"}


def look_in_working_directory() -> None:
    """Put the working directory on the path of imports.

    Flower puts its bundle on the path; `fade` and a user's script have only the app folder.
    """
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)


def import_own(setting: str, path: str, kind: str) -> Callable[..., object]:
    module_name, colon, name = path.partition(":")
    if not colon:  # It would not have needed a device's approval.
        raise FadeError(f"{setting}: there is no {path!r}.")
    look_in_working_directory()
    try:
        module = import_module(module_name)
    except Exception as error:
        raise FadeError(
            f"{setting}: cannot import {module_name}: {with_place(error, module_name)}\n"
            "Work in the folder that holds its file, or install its package."
        ) from None
    if not callable(found := getattr(module, name, None)):
        hint = did_you_mean(name, dir(module))
        if module_name == "__main__" and not hint:
            hint = " It was in a script or a notebook. Define it, and call fade_flower from there."
        raise FadeError(f"{setting}: {module_name} has no {kind} {name!r}.{hint}")
    return found  # type: ignore[no-any-return]


def with_place(error: Exception, module_name: str) -> str:
    """Return the error, and the last line of the user's file that it passed through."""
    frames = traceback.walk_tb(error.__traceback__)
    lines = [line for frame, line in frames if frame.f_globals.get("__name__") == module_name]
    return f"{type(error).__name__}: {error}" + (f" (line {lines[-1]})" if lines else "")


def by_names(given: Mapping[str, object]) -> dict[str, object]:
    """Return the settings with `module:name` in place of each function or class."""

    def named(key: str, value: object) -> object:
        if key == "loggers" and isinstance(value, list | tuple):
            return ", ".join(str(named(key, each)) for each in value)
        is_object = key in NEVER_OBJECTS and not isinstance(value, str | None)
        return name_of(key, value) if callable(value) or is_object else value

    return {key: named(key, value) for key, value in given.items()}


def name_of(setting: str, thing: object) -> str:
    module, name = getattr(thing, "__module__", ""), getattr(thing, "__qualname__", "")
    if getattr(sys.modules.get(module), name, None) is not thing:
        given = name or f"a {type(thing).__name__}"
        raise FadeError(
            f"{setting}: a run stores its code by name, so give a function or a class that is "
            f"defined at the top of a file or a cell, and not {given}."
        )
    return f"{module}:{name}"
