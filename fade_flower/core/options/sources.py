"""Where settings come from: TOML files and KEY=VALUE pairs."""

import tomllib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import date, time
from pathlib import Path
from typing import Any

import tomli_w

from fade_flower.core.options.values import options
from fade_flower.errors import FadeError

MAX_FILE_BYTES = 1_000_000


def read_toml(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise FadeError(f"{path} is over {MAX_FILE_BYTES:,} bytes, too large for settings.")
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise FadeError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise FadeError(f"{path} is not UTF-8 text. Save it with the UTF-8 encoding.") from None
    except tomllib.TOMLDecodeError as error:
        raise FadeError(
            f"{path} is not valid TOML: {error}. "
            "Put text, fractions like 8/255, and paths in 'single quotes'."
        ) from None


def with_plain_keys(given: Mapping[str, object], source: object) -> dict[str, object]:
    """Read `num_clients` and `Num-Clients` as `num-clients`."""
    plain: dict[str, object] = {}
    for written, value in given.items():
        key = written.strip().lower().replace("_", "-")
        if key in plain:
            raise FadeError(f"{key}: given twice in {source}.")
        if key.endswith("-options") and isinstance(value, dict):
            value = _inline(_as_toml(key, value))
        if isinstance(value, dict | list):
            raise FadeError(
                f"{written}: a table or list in {source}. "
                "Each setting is one `key = value` line, with a number or text as its value."
            )
        plain[key] = value
    return plain


def _as_toml(setting: str, value: Any) -> Any:
    """Return the value as TOML can hold it.

    A run stores its settings as TOML, which has numbers and lists but no arrays.
    """
    if isinstance(value, dict):
        return {str(key): _as_toml(setting, each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_as_toml(setting, each) for each in value]
    value = value.item() if getattr(value, "shape", None) == () else value
    if not isinstance(value, int | float | str | date | time):
        raise FadeError(
            f"{setting}: it can hold numbers, text and lists, but no {type(value).__name__}. "
            "For an array or a tensor, give its .tolist()."
        )
    return value


def _inline(table: Mapping[str, object]) -> str:
    return ", ".join(tomli_w.dumps({key: value}).strip() for key, value in table.items())


def with_option(setting: str, text: object, option: str, word: str) -> str:
    """Return a setting's inline TOML with one option set. A word that is no TOML value is text."""
    try:
        table = options(str(text))
    except ValueError as error:
        raise FadeError(f"{setting}: {error}.") from None
    value: object = word
    with suppress(ValueError):
        value = options(f"value = {word}")["value"]
    return _inline(table | {option.replace("-", "_"): value})


def read_config(path: Path) -> dict[str, object]:
    return with_plain_keys(read_toml(path), path)


def read_pairs(pairs: Iterable[str]) -> dict[str, object]:
    """Read the `KEY=VALUE` pairs of `--set`.

    Values stay text, with or without quotes: each setting knows how to read its own.
    """
    given: dict[str, object] = {}
    for pair in pairs:
        key, equals, value = (part.strip() for part in pair.partition("="))
        if not equals:
            raise FadeError(f"--set takes KEY=VALUE, not {pair!r}.")
        quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
        given |= with_plain_keys({key: value[1:-1] if quoted else value}, "--set")
    return given
