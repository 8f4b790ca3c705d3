"""A comparison's figures, with their caption and notes, for any format to show."""

from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean, stdev
from string import ascii_lowercase
from typing import NamedTuple

from fade_flower.app.comparison.record import Record, Result, RowRecord
from fade_flower.app.runs.result_lines import attack_text
from fade_flower.core.evaluation.causes import dependence_warnings
from fade_flower.federation.progress import attack_title
from fade_flower.federation.settings.choices import data_name

MIB = 2**20
COST_TITLES = ("smallest MiB", "peak MiB", "TFLOP", "moved MiB")


class Best(str):
    """Marks a cell that a format shows in bold."""


class Spread(NamedTuple):
    mean: float
    deviation: float | None
    """The sample standard deviation. None for one seed."""

    @classmethod
    def of(cls, values: list[float]) -> "Spread":
        return cls(fmean(values), stdev(values) if len(values) > 1 else None)

    @property
    def shown(self) -> float:
        return round(100 * self.mean, 1)

    def __str__(self) -> str:
        spread = "" if self.deviation is None else f" ± {100 * self.deviation:.1f}"
        return f"{self.shown:.1f}{spread}"


@dataclass(frozen=True)
class Figures:
    clean: Spread
    robust: Spread
    pgd: Spread | None
    """Where `robust` is a stronger attack's."""
    memory_bytes: int
    """The most that any of the smallest clients who trained would need."""
    peak_memory_bytes: int
    flops: float
    bytes_moved: float

    @classmethod
    def of(cls, results: list[Result]) -> "Figures":
        costs = [result.costs for result in results]
        pgd = [result.pgd_accuracy for result in results if result.pgd_accuracy is not None]
        return cls(
            pgd=Spread.of(pgd) if len(pgd) == len(results) else None,
            clean=Spread.of([result.clean_accuracy for result in results]),
            robust=Spread.of([result.robust_accuracy for result in results]),
            memory_bytes=max(cost["least_budget_peak_memory_bytes"] for cost in costs),
            peak_memory_bytes=max(cost["peak_memory_bytes"] for cost in costs),
            flops=fmean(cost["flops"] for cost in costs),
            bytes_moved=fmean(cost["bytes_up"] + cost["bytes_down"] for cost in costs),
        )

    def cost_cells(self) -> list[str]:
        memory = (f"{size / MIB:,.1f}" for size in (self.memory_bytes, self.peak_memory_bytes))
        compute, moved = _short(self.flops / 1e12), _short(self.bytes_moved / MIB)
        return [*memory, compute, moved]


def _short(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


@dataclass(frozen=True)
class Line:
    row: RowRecord
    figures: Figures | None
    notes: list[str]

    @property
    def is_comparable(self) -> bool:
        return not any(result.caveat for result in self.row.results)

    def can_win(self, kind: str) -> bool:
        """Return whether this accuracy may be marked as the best. One that is in doubt may not."""
        is_doubted = any(result.trusted is False for result in self.row.results)
        return self.is_comparable and (kind == "clean" or not is_doubted)

    def accuracy(self, kind: str) -> Spread | None:
        return getattr(self.figures, kind) if self.figures else None


class Table:
    def __init__(self, record: Record) -> None:
        self.record = record
        self.tuned = list(dict.fromkeys(row.tuning.key for row in record.rows if row.tuning))
        self.accuracies = {"clean %": "clean", "robust %": "robust"}
        """Each column's title, and its field of `Figures`."""
        for result in (r for row in record.rows for r in row.results if r.pgd_accuracy is not None):
            strong = f"{'robust' if result.attack == 'cascade' else attack_title(result.attack)} %"
            self.accuracies = {"clean %": "clean", "PGD-20 %": "pgd", strong: "robust"}
        self.tests = list(dict.fromkeys(_test(r) for row in record.rows for r in row.results))
        self.lines = [
            Line(row, Figures.of(row.results) if row.results else None, self._notes(row))
            for row in record.rows
        ]
        texts = dict.fromkeys(note for line in self.lines for note in line.notes)
        self.marks = {text: _mark(place) for place, text in enumerate(texts)}
        self._highest = {kind: self._highest_of(kind) for kind in self.accuracies.values()}

    def _highest_of(self, kind: str) -> float | None:
        """Return the highest accuracy as it is shown, if several rows can be compared."""
        spreads = (line.accuracy(kind) for line in self.lines if line.can_win(kind))
        means = [spread.shown for spread in spreads if spread]
        return max(means) if len(means) > 1 else None

    def _notes(self, row: RowRecord) -> list[str]:
        results = row.results
        notes = [f"Not comparable: {result.caveat}." for result in results if result.caveat]
        notes += dependence_warnings([c for result in results for c in result.depends_on or ()])
        if any(result.trusted is False and not result.depends_on for result in results):
            notes.append("Robust accuracy cannot be trusted: a check for masked gradients failed.")
        if any(result.costs["jobs_over_budget"] for result in results):
            notes.append("Small clients go over their memory budget.")
        if self._has_more_memory(row):
            notes.append("The same budgets stand for more bytes here than in another row.")
        if any(result.collapses for result in results):
            notes.append(
                "Robustness collapsed in training, and the guard raised the attack's steps."
            )
        if len(self.tests) > 1:
            notes += [f"Tested {_test(result)}." for result in results]
        if row.tuning and row.tuning.is_at_edge:
            notes.append(f"The best {row.tuning.key} was at the edge of those tried.")
        if len(results) < self.record.seeds:
            notes.append(f"{len(results)} of {self.record.seeds} seeds have finished.")
        return list(dict.fromkeys([*notes, *row.failures]))

    def _has_more_memory(self, row: RowRecord) -> bool:
        """Return whether the row has over a tenth more memory than one with the same `budgets`."""

        def sizes(rows: Iterable[RowRecord]) -> list[int]:
            return [result.costs["least_budget_bytes"] for each in rows for result in each.results]

        if not (row.budgets and row.results):
            return False
        alike = (each for each in self.record.rows if each.budgets == row.budgets)
        return max(sizes([row])) > 1.1 * min(sizes(alike))

    @property
    def header(self) -> list[str]:
        return ["run", *self.tuned, *self.accuracies, *COST_TITLES, "notes"]

    def cells(self, line: Line) -> list[str]:
        tuning = line.row.tuning
        tuned = [(tuning and tuning.key == key and tuning.best) or "-" for key in self.tuned]
        accuracies = (self._accuracy(line, kind) for kind in self.accuracies.values())
        costs = line.figures.cost_cells() if line.figures else ["-"] * len(COST_TITLES)
        marks = sorted((self.marks[note] for note in line.notes), key=lambda m: (len(m), m))
        return [line.row.title, *tuned, *accuracies, *costs, ", ".join(marks)]

    def _accuracy(self, line: Line, kind: str) -> str:
        if not (spread := line.accuracy(kind)):
            return "-"
        is_best = line.can_win(kind) and spread.shown == self._highest[kind]
        return Best(spread) if is_best else str(spread)

    @property
    def caption(self) -> str:
        seeds = sorted({result.seed for row in self.record.rows for result in row.results})
        test = f" {self.tests[0]}" if len(self.tests) == 1 else ""
        over = "the mean ± standard deviation over seeds" if len(seeds) > 1 else "seed"
        keys = " and ".join(self.tuned)
        tuned = f" Each {keys} was chosen by clean plus robust validation accuracy."
        bold = " The best mean of each accuracy is bold." * any(self._highest.values())
        return (
            f"Accuracy is measured{test}: {over} {', '.join(map(str, seeds)) or '(none yet)'}."
            f"{bold}{tuned if self.tuned else ''} Memory is modelled, for the smallest clients "
            "that trained and at its peak over all. Compute (modelled) and bytes moved are the "
            "clients' totals for a run."
        )

    @property
    def footnotes(self) -> list[str]:
        return [f"({mark}) {text}" for text, mark in self.marks.items()]


def _test(result: Result) -> str:
    facts = dict(result)
    attacks = attack_text(facts)
    if result.pgd_accuracy is not None:
        pgd = attack_text(facts | {"attack": "pgd-20", "attack_in_words": ""})
        attacks = f"{pgd if result.attack_in_words else 'PGD-20'} and {attacks}"
    return (
        f"on {result.samples:,} test {result.noun} of {data_name(result.dataset)}, under {attacks}"
    )


def _mark(place: int) -> str:
    laps, pending = divmod(place, len(ascii_lowercase))
    return ascii_lowercase[pending] + (str(laps) if laps else "")
