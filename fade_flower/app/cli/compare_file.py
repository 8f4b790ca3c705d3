"""From the arguments of `fade compare`, or from one file that has all rows, to a design."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from fade_flower.app.comparison.design import MAX_SEEDS, Axis, Design, Given, Row, names_of_configs
from fade_flower.app.launch.app_folder import merged, named_configs
from fade_flower.app.runs.folder import NOT_STORED
from fade_flower.core.options.fields import explained
from fade_flower.core.options.sources import read_toml, with_plain_keys
from fade_flower.core.options.values import one_of
from fade_flower.errors import FadeError, did_you_mean
from fade_flower.federation.settings.tasks import TEST_ATTACKS


@dataclass(frozen=True)
class Flags:
    """Holds what the command line says of all rows."""

    bases: Sequence[str]
    shared: Given
    varied: tuple[Axis, ...]
    tuned: Axis | None

    def row(self, row: Row, *configs: str | Path | Given) -> Row:
        tuned, varied = self.tuned or row.tuned, (*row.varied, *self.varied)
        for key in self.shared.keys() & {*NOT_STORED, *(a.key for a in (*varied, tuned) if a)}:
            raise FadeError(f"--set: {key} is decided by another part of the comparison.")
        # A row may replace a base whole.
        given = merged(merged(*self.bases), *configs, self.shared)
        return replace(row, given=given, tuned=tuned, varied=varied)


class _Entry(BaseModel):
    """Holds a row of the file. Any other key is a setting."""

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
    attack: Annotated[str, BeforeValidator(one_of(TEST_ATTACKS))] = "cascade"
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
    rows = [_row(path, file, name, flags) for name in file.rows]
    results = path.parent / Path(file.results).expanduser() if file.results else None
    return Design(rows, file.seeds, file.attack, file.label, results)


def _row(path: Path, file: _File, name: str, flags: Flags) -> Row:
    entry, place = file.rows[name], f"{path}: rows.{name}"
    own, varied = (
        with_plain_keys(entry.model_extra or {}, place),
        _axes(entry.vary, f"{place}: vary"),
    )
    tuned = _axes(file.tune if entry.tune is None else entry.tune, f"{place}: tune")
    if len(tuned) > 1:
        raise FadeError(f"{place}: tune takes one setting. Give the others to vary.")
    chosen = {*own, *(axis.key for axis in (*varied, *flags.varied))}
    fixed = {*flags.shared, *(chosen if entry.tune is None else ())}
    row = Row(name, {}, entry.label, next((a for a in tuned if a.key not in fixed), None), varied)

    configs: list[str | Path] = []
    if entry.config:
        configs = [beside if (beside := path.parent / entry.config).is_file() else entry.config]
    elif "strategy" not in chosen and name.lower() in named_configs():
        configs = [name]
    row = flags.row(row, with_plain_keys(file.settings, path), *configs, own)
    if not (configs or "strategy" in chosen):
        # A slip in a name must not train the other rows' strategy under it.
        hint = did_you_mean(name, named_configs())
        if hint or "strategy" not in row.given:
            raise FadeError(f"{place}: no config has that name.{hint} Or give it a strategy.")
    return row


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
