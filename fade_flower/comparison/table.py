"""A comparison's figures, with their caption and notes, for any format to show."""

from dataclasses import dataclass
from statistics import fmean, stdev
from string import ascii_lowercase
from typing import NamedTuple

from fade_flower.comparison.record import Record, Result, RowRecord
from fade_flower.evaluation.causes import dependence_warnings
from fade_flower.runs.result_lines import attack_text

MIB = 2**20


class Spread(NamedTuple):
    mean: float
    deviation: float | None
    """The sample standard deviation. None for one seed."""

    @classmethod
    def of(cls, values: list[float]) -> "Spread":
        return cls(fmean(values), stdev(values) if len(values) > 1 else None)

    def __str__(self) -> str:
        spread = "" if self.deviation is None else f" ± {100 * self.deviation:.1f}"
        return f"{100 * self.mean:.1f}{spread}"


@dataclass(frozen=True)
class Figures:
    clean: Spread
    robust: Spread
    memory_bytes: int
    """The most that any of the smallest clients who trained would need."""
    peak_memory_bytes: int
    flops: float
    bytes_moved: float

    @classmethod
    def of(cls, results: list[Result]) -> "Figures":
        costs = [result.costs for result in results]
        return cls(
            clean=Spread.of([result.clean_accuracy for result in results]),
            robust=Spread.of([result.robust_accuracy for result in results]),
            memory_bytes=max(cost["least_budget_peak_memory_bytes"] for cost in costs),
            peak_memory_bytes=max(cost["peak_memory_bytes"] for cost in costs),
            flops=fmean(cost["flops"] for cost in costs),
            bytes_moved=fmean(cost["bytes_up"] + cost["bytes_down"] for cost in costs),
        )

    def cells(self) -> list[str]:
        memory = (f"{size / MIB:,.1f}" for size in (self.memory_bytes, self.peak_memory_bytes))
        compute, moved = _short(self.flops / 1e12), _short(self.bytes_moved / MIB)
        return [str(self.clean), str(self.robust), *memory, compute, moved]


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


class Table:
    def __init__(self, record: Record) -> None:
        self.record = record
        self.tuned = next((row.tuning.key for row in record.rows if row.tuning), None)
        self.tests = list(dict.fromkeys(_test(r) for row in record.rows for r in row.results))
        self.lines = [
            Line(row, Figures.of(row.results) if row.results else None, self._notes(row))
            for row in record.rows
        ]
        texts = dict.fromkeys(note for line in self.lines for note in line.notes)
        self.marks = {text: _mark(place) for place, text in enumerate(texts)}

    def _notes(self, row: RowRecord) -> list[str]:
        results = row.results
        notes = [f"Not comparable: {result.caveat}." for result in results if result.caveat]
        notes += dependence_warnings([c for result in results for c in result.depends_on or ()])
        if any(result.trusted is False and not result.depends_on for result in results):
            notes.append("Robust accuracy cannot be trusted: a check for masked gradients failed.")
        if any(result.costs["jobs_over_budget"] for result in results):
            notes.append("Small clients go over their memory budget.")
        if len(self.tests) > 1:
            notes += [f"Tested {_test(result)}." for result in results]
        if row.tuning and row.tuning.is_at_edge:
            notes.append(f"The best {row.tuning.key} was at the edge of those tried.")
        if len(results) < self.record.seeds:
            notes.append(f"{len(results)} of {self.record.seeds} seeds have finished.")
        return list(dict.fromkeys([*notes, *row.notes, *row.failures]))

    @property
    def header(self) -> list[str]:
        figures = ["clean %", "robust %", "smallest MiB", "peak MiB", "TFLOP", "moved MiB"]
        return ["run", *filter(None, [self.tuned]), *figures, "notes"]

    def cells(self, line: Line) -> list[str]:
        tuning = line.row.tuning
        tuned = [(tuning and tuning.best) or "-"] if self.tuned else []
        figures = line.figures.cells() if line.figures else ["-"] * 6
        marks = sorted((self.marks[note] for note in line.notes), key=lambda m: (len(m), m))
        return [line.row.name, *tuned, *figures, ", ".join(marks)]

    @property
    def caption(self) -> str:
        seeds = sorted({result.seed for row in self.record.rows for result in row.results})
        test = f" {self.tests[0]}" if len(self.tests) == 1 else ""
        over = "the mean ± standard deviation over seeds" if len(seeds) > 1 else "seed"
        tuned = f" Each {self.tuned} was chosen by clean plus robust validation accuracy."
        return (
            f"Accuracy is measured{test}: {over} {', '.join(map(str, seeds)) or '(none yet)'}."
            f"{tuned if self.tuned else ''} Memory is modelled, for the smallest clients that "
            "trained and at its peak over all. Compute (modelled) and bytes moved are the "
            "clients' totals for a run."
        )

    @property
    def footnotes(self) -> list[str]:
        return [f"({mark}) {text}" for text, mark in self.marks.items()]


def _test(result: Result) -> str:
    return (
        f"on {result.samples:,} test images of {result.dataset}, under {attack_text(dict(result))}"
    )


def _mark(place: int) -> str:
    laps, pending = divmod(place, len(ascii_lowercase))
    return ascii_lowercase[pending] + (str(laps) if laps else "")
