"""Importing what a setting names as `package.module:name`."""

import re
import sys
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from fade_flower.errors import FadeError, did_you_mean
from fade_flower.settings.presets import PRESETS
from fade_flower.settings.topics import strategy_name

OWN_NAME = re.compile(r"(?!\d|timm:|torchvision:|hf:)[\w.]+:(?!\d)\w+")


def own_settings(written: Mapping[str, object]) -> dict[str, str]:
    """The settings that name own code. A path is absolute, so it never has this form."""
    named = {k: v for k, v in written.items() if not k.endswith("-column")}  # As `dc:creator`.
    return {k: v for k, v in named.items() if isinstance(v, str) and OWN_NAME.fullmatch(v)}


def own_strategy(given: Mapping[str, object]) -> str:
    """Return the class that unchecked settings name as their strategy, if they name one."""
    with suppress(ValueError):  # The setting itself says what is wrong.
        return name if ":" in (name := strategy_name(given.get("strategy"))) else ""
    return ""


def is_outside(name: str) -> bool:
    """It names a library's model, or a class or function that no preset of ours names."""
    return ":" in name and all(name != preset.get("objective") for preset in PRESETS.values())


def outside_settings(written: Mapping[str, object]) -> dict[str, str]:
    """Those by which a device would run what this package does not hold."""
    named = {key: str(written[key]) for key in ("model", "objective", "attack")}
    outside = {key: name for key, name in named.items() if is_outside(name)}
    return outside | (
        {"model-options": str(written["model-options"])} if "model" in outside else {}
    )


def chosen_columns(config: Mapping[str, object]) -> dict[str, str]:
    """Those of a device's table. Their cells can reach the server, as classes or in an error."""
    keys = (key for key in config if key.endswith("-column") and key != "client-column")
    return {key: name for key in keys if (name := str(config[key]).strip())}


def look_in_working_directory() -> None:
    """Flower puts its bundle on the path; `fade` and a user's script have only the app folder."""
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
        raise FadeError(f"{setting}: {module_name} has no {kind} {name!r}.{hint}")
    return found  # type: ignore[no-any-return]


def with_place(error: Exception, module_name: str) -> str:
    """The error, and the last line of the user's file that it passed through."""
    frames = traceback.walk_tb(error.__traceback__)
    lines = [line for frame, line in frames if frame.f_globals.get("__name__") == module_name]
    return f"{type(error).__name__}: {error}" + (f" (line {lines[-1]})" if lines else "")
