"""From the arguments of `fade compare`, or from one file that has all rows, to a design."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from fade_flower.comparison.design import (
    ATTACKS,
    MAX_SEEDS,
    Axis,
    Design,
    Given,
    Row,
    names_of_configs,
)
from fade_flower.errors import FadeError, did_you_mean
from fade_flower.launch.app_folder import merged, named_configs
from fade_flower.runs.folder import NOT_STORED
from fade_flower.settings.fields import explained
from fade_flower.settings.sources import read_toml, with_plain_keys
from fade_flower.settings.values import one_of


@dataclass(frozen=True)
class Flags:
    """What the command line says of all rows."""

    bases: Sequence[str]
    shared: Given
    varied: tuple[Axis, ...]
    tuned: Axis | None

    def row(self, row: Row, *configs: str | Path | Given) -> Row:
        tuned, varied = self.tuned or row.tuned, (*row.varied, *self.varied)
        for key in self.shared.keys() & {*NOT_STORED, *(a.key for a in (*varied, tuned) if a)}:
            raise FadeError(f"--set: {key} is decided by another part of the comparison.")
        given = merged(*self.bases, *configs, self.shared)
        return replace(row, given=given, tuned=tuned, varied=varied)


class _Entry(BaseModel):
    """A row. Any other key is a setting."""

    model_config = ConfigDict(extra="allow")

    label: str = ""
    config: str = ""
    vary: dict[str, Any] = {}
    tune: dict[str, Any] | None = None


class _File(BaseModel):
    model_config = ConfigDict(extra="forbid")

    rows: dict[str, _Entry] = Field(min_length=1)
    settings: dict[str, Any] = {}
    tune: dict[str, Any] = {}
    seeds: int = Field(1, ge=1, le=MAX_SEEDS)
    attack: Annotated[str, BeforeValidator(one_of(ATTACKS))] = "pgd"
    label: str = Field("", pattern=r"^[A-Za-z0-9:._-]*$")
    results: str = ""


def design_of(configs: Sequence[str], flags: Flags) -> Design:
    files = [path for path in (Path(typed).expanduser() for typed in configs) if _has_rows(path)]
    if not files:
        pairs = zip(names_of_configs(configs), configs, strict=True)
        return Design([flags.row(Row(name, {}), config) for name, config in pairs])
    if len(configs) > 1:
        raise FadeError(f"{files[0]} has rows of its own, so give it alone. Add the others to it.")
    return _read(files[0], flags)


def _has_rows(path: Path) -> bool:
    return path.is_file() and bool(read_toml(path).keys() & {"rows", "row"})


def _read(path: Path, flags: Flags) -> Design:
    try:
        file = _File.model_validate(read_toml(path))
    except ValidationError as error:
        first = error.errors()[-1]
        key, reason = ".".join(map(str, first["loc"])), explained(first)
        if first["type"] == "extra_forbidden":
            hint = " A setting belongs under [settings], and a row under [rows.NAME]."
            reason = f"no such key.{did_you_mean(key, _File.model_fields) or hint}"
        raise FadeError(f"{path}: {key}: {reason}") from None
    shared, rows = with_plain_keys(file.settings, path), []
    for name, entry in file.rows.items():
        place = f"{path}: rows.{name}"
        own = with_plain_keys(entry.model_extra or {}, place)
        tuned = _axes(file.tune if entry.tune is None else entry.tune, f"{place}: tune")
        if len(tuned) > 1:
            raise FadeError(f"{place}: tune takes one setting. Give the others to vary.")
        # A row that sets or varies the setting which the others tune keeps its own values.
        varied = _axes(entry.vary, f"{place}: vary")
        is_decided = (
            entry.tune is None and tuned and tuned[0].key in {*own, *(a.key for a in varied)}
        )
        row = Row(name, {}, entry.label, tuned[0] if tuned and not is_decided else None, varied)
        rows.append(
            row := flags.row(row, shared, *(config := _config(path, name, entry, own)), own)
        )
        if not (config or "strategy" in {*row.given, *(axis.key for axis in row.varied)}):
            hint = did_you_mean(name, named_configs()) or " Give it a strategy, or a config."
            raise FadeError(f"{place}: no config has that name.{hint}")
    results = path.parent / Path(file.results).expanduser() if file.results else None
    return Design(rows, file.seeds, file.attack, file.label, results)


def _config(path: Path, name: str, entry: _Entry, own: Given) -> list[str | Path]:
    """A row that names neither a config nor a strategy takes the config of its own name."""
    if entry.config:
        return [beside if (beside := path.parent / entry.config).is_file() else entry.config]
    return [name] if name.lower() in named_configs() and "strategy" not in own else []


def _axes(table: Mapping[str, Any], flag: str, within: str = "") -> tuple[Axis, ...]:
    axes: list[Axis] = []
    for key, listed in table.items():
        if isinstance(listed, dict):
            axes += _axes(listed, flag, f"{within}{key}.")
        elif isinstance(listed, list) and listed:
            words = [str(word).lower() if isinstance(word, bool) else str(word) for word in listed]
            axes.append(Axis.of(within + key, words, flag))
        else:
            raise FadeError(f"{flag}: {within}{key} takes a list of values, such as [0.1, 0.2].")
    return tuple(axes)
