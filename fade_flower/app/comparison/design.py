"""Which runs a comparison makes: configs, times varied settings, times seeds."""

import re
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from math import prod
from pathlib import Path

from fade_flower.app.runs.folder import NOT_STORED
from fade_flower.core.options.sources import read_pairs, with_option
from fade_flower.core.options.values import number
from fade_flower.errors import FadeError

MAX_RUNS, MAX_SEEDS, MOST_WIDENINGS = 10_000, 1000, 5
Given = dict[str, object]


@dataclass(frozen=True)
class Axis:
    """Holds a setting, and the values that it takes."""

    key: str
    values: tuple[str, ...]
    ratio: float = 0
    """Where the list ended in dots: the factor by which a search goes on past either end."""

    @classmethod
    def parse(cls, text: str, flag: str) -> "Axis":
        """Read `KEY=A,B,C`.

        Commas part the values, unless a semicolon does: a value of `budgets` has commas.
        """
        key, equals, listed = text.partition("=")
        words = [word for word in listed.split(";" if ";" in listed else ",") if word.strip()]
        if not equals or not words:
            raise FadeError(f"{flag} takes KEY=A,B,C, not {text!r}.")
        axis = cls.of(key, words, flag)
        if axis.key == "budgets" and ";" not in listed and sum(":" in word for word in words) > 1:
            raise FadeError(f"{flag}: part budgets with semicolons: 'budgets=50%:a, 50%:b; full'.")
        return axis

    @classmethod
    def of(cls, key: str, words: Sequence[str], flag: str) -> "Axis":
        """Return the axis of a key and its values.

        `flag` says in messages who asked for it. Only a tuned one may end in dots.
        """
        if len(words) > 1 and words[-1].strip() in ("...", "\u2026"):
            return cls.of(key, words[:-1], flag)._open(flag)
        pairs = [next(iter(read_pairs([f"{key}={word}"]).items())) for word in words]
        axis = cls(pairs[0][0], tuple(str(value) for _, value in pairs))
        if axis.key in ("seed", *NOT_STORED):
            raise FadeError(f"{flag}: {axis.key} is the comparison's own. See --seeds and --out.")
        if len(set(axis.values)) < len(words):
            raise FadeError(f"{flag}: {axis.key} lists a value twice.")
        return axis

    def _open(self, flag: str) -> "Axis":
        try:
            *_, before, last = numbers = sorted(map(number, self.values))
        except ValueError:
            numbers = [0]
        if not flag.endswith("tune") or not 0 < numbers[0] <= before < last:
            raise FadeError(f"{flag}: dots are for --tune, after two or more positive numbers.")
        return replace(self, ratio=last / before)

    def beyond(self, best: str, tried: Collection[str]) -> str | None:
        """Return the next value to try, if the search is open and the best lies at an end."""
        if not self.ratio or len(tried) >= len(self.values) + MOST_WIDENINGS:
            return None
        in_order = sorted(tried, key=number)
        factor = {in_order[0]: 1 / self.ratio, in_order[-1]: self.ratio}.get(best)
        return f"{number(best) * factor:.4g}" if factor else None


def with_choice(given: Given, choice: Mapping[str, str]) -> Given:
    """Return the settings with these values chosen.

    A key such as `strategy-options.alpha` sets one option, and keeps the others.
    """
    given = dict(given)
    for key, value in choice.items():
        setting, dot, option = key.partition(".")
        if dot and setting.endswith("-options"):
            given[setting] = with_option(setting, given.get(setting, ""), option, value)
        else:
            given[key] = value
    return given


@dataclass(frozen=True)
class Row:
    name: str
    """It names the row's folder, so a label can change without training anew."""
    given: Given
    label: str = ""
    tuned: Axis | None = None
    varied: tuple[Axis, ...] = ()

    def spread(self) -> Iterator["Row"]:
        """Yield a row for each combination of the varied values."""
        for pairs in product(*([(axis.key, v) for v in axis.values] for axis in self.varied)):
            name = " ".join([self.name, *map("=".join, pairs)])
            words = (f"{key.rpartition('.')[2]} = {value}" for key, value in pairs)
            label = self.label and ", ".join([self.label, *words])
            yield Row(name, with_choice(self.given, dict(pairs)), label, self.tuned)

    def folder(self, tuned: Mapping[str, str], seed: int) -> Path:
        """Return a run's folder, relative to the comparison's."""
        steps = [self.name, *(f"{key}={value}" for key, value in tuned.items())]
        return Path("runs", *map(_slug, steps), f"seed-{seed}")


def _slug(name: str) -> str:
    """Return a name for a folder on any system. Two names never share one."""
    plain = re.sub(r"[^a-z0-9=.,-]+", "_", name.replace(" ", ","))[:80].lstrip(".")
    return plain if plain == name.replace(" ", ",") else f"{plain}-{zlib.crc32(name.encode()):08x}"


@dataclass(frozen=True)
class Design:
    rows: list[Row]
    seeds: int = 1
    attack: str = "cascade"
    label: str = ""
    """The LaTeX table's."""
    results: Path | None = None
    """Where a small file is kept of each run that has ended."""

    def spread(self) -> "Design":
        """Return the design with each varied value in a row of its own."""
        for row in self.rows:
            axes = (axis.key for axis in (*row.varied, row.tuned) if axis)
            _check_distinct(axes, "is varied or tuned twice")
        if (runs := sum(map(self._runs_of, self.rows))) > MAX_RUNS:
            raise FadeError(f"That is {runs:,} runs, over the limit of {MAX_RUNS:,}.")
        rows = [each for row in self.rows for each in row.spread()]
        _check_distinct((row.name for row in rows), "is given twice")
        _check_distinct((row.label or row.name for row in rows), "labels two rows")
        return replace(self, rows=rows)

    def _runs_of(self, row: Row) -> int:
        trials = len(row.tuned.values) - 1 if row.tuned else 0
        return prod(len(axis.values) for axis in row.varied) * (self.seeds + trials)


def names_of_configs(configs: Sequence[str]) -> list[str]:
    stems = [Path(typed).stem if typed.endswith(".toml") else typed for typed in configs]
    pairs = zip(stems, configs, strict=True)
    return [stem if stems.count(stem) == 1 else typed for stem, typed in pairs]


def _check_distinct(names: Iterable[str], complaint: str) -> None:
    seen = set()
    for name in names:
        if name in seen:
            raise FadeError(f"{name} {complaint}.")
        seen.add(name)
