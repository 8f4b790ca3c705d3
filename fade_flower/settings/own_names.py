"""Which settings name code, a model or a column that is not this package's."""

from collections.abc import Mapping
from contextlib import suppress

from fade_flower.core.options.own_code import OWN_NAME
from fade_flower.settings.presets import PRESETS
from fade_flower.settings.topics import strategy_name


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
    named = {key: str(written[key]) for key in ("model", "objective", "attack", "optimizer")}
    outside = {key: name for key, name in named.items() if is_outside(name)}
    return outside | (
        {"model-options": str(written["model-options"])} if "model" in outside else {}
    )


def chosen_columns(config: Mapping[str, object]) -> dict[str, str]:
    """Those of a device's table. Their cells can reach the server, as classes or in an error."""
    keys = (key for key in config if key.endswith("-column") and key != "client-column")
    return {key: name for key in keys if (name := str(config[key]).strip())}
