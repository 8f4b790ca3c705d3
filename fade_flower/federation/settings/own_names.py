"""Which settings name code, a model or a column that is not this package's."""

import re
from collections.abc import Mapping
from contextlib import suppress

from fade_flower.core.options.own_code import OWN_NAME, import_own
from fade_flower.federation.settings.presets import PRESETS, inherited_by
from fade_flower.federation.settings.topics import strategy_name

RUN_IN_JOBS = ("model", "objective", "attack", "optimizer", "augment")


def own_settings(written: Mapping[str, object]) -> dict[str, str]:
    """Return the settings that name own code. A path is absolute, so it never has this form."""
    named = {k: v for k, v in written.items() if not k.endswith("-column")}  # As `dc:creator`.
    named.pop("loggers", None)  # They change no result.
    return {k: v for k, v in named.items() if isinstance(v, str) and OWN_NAME.fullmatch(v)}


def own_strategy(given: Mapping[str, object]) -> str:
    """Return the class that unchecked settings name as their strategy, if they name one."""
    with suppress(ValueError):  # The setting itself says what is wrong.
        return name if ":" in (name := strategy_name(given.get("strategy"))) else ""
    return ""


def is_outside(name: str) -> bool:
    """Return whether this names a library's model, or code that no preset of ours names."""
    return ":" in name and all(name != preset.get("objective") for preset in PRESETS.values())


def outside_settings(written: Mapping[str, object]) -> dict[str, str]:
    """Return the settings by which a device would run what this package does not hold."""
    named = {key: str(written[key]) for key in RUN_IN_JOBS}
    outside = {key: name for key, name in named.items() if is_outside(name)}
    return outside | (
        {"model-options": str(written["model-options"])} if "model" in outside else {}
    )


def chosen_columns(config: Mapping[str, object]) -> dict[str, str]:
    """Return the settings that choose columns of a device's table.

    Their cells can reach the server, as classes or in an error.
    """
    keys = (key for key in config if key.endswith("-column") and key != "client-column")
    return {key: name for key in keys if (name := str(config[key]).strip())}


def with_parent(given: Mapping[str, object]) -> Mapping[str, object]:
    """Fill in `parent-strategy`, so that a device need not import the user's class."""
    if given.get("parent-strategy") or not (name := own_strategy(given)):
        return given
    return {**given, "parent-strategy": inherited_by(import_own("strategy", name, "class"))}


def in_main(written: Mapping[str, object]) -> list[str]:
    """Return the settings that name code of a script or a notebook, which no other process has."""
    return [key for key, value in written.items() if re.search(r"(^| )__main__:", str(value))]
