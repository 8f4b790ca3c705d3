"""The report of a comparison."""

from contextlib import suppress
from pathlib import Path

from fade_flower.app.comparison.record import Record, RowRecord
from fade_flower.app.comparison.scoring import curve_of
from fade_flower.app.comparison.table import Table
from fade_flower.app.report import charts, energy
from fade_flower.app.report.data_sections import data_sections
from fade_flower.app.report.page import Section, write_page
from fade_flower.app.report.run import LAYERS_TITLE, radius_sections
from fade_flower.app.runs.dependence import checked_summary
from fade_flower.app.runs.folder import RunFolder
from fade_flower.core.options.values import number

MOST_PANELS = 48


def write_comparison_report(out: Path) -> Path:
    record = Record.read(out)
    for result in (each for row in record.rows for each in row.results):  # Of an early record.
        if not (folder := RunFolder(out / result.folder)).is_empty():
            result.curve = result.curve or curve_of(folder)
            if result.depends_on is None:
                result.depends_on = checked_summary(folder).get("depends_on")
    table = Table(record)
    cells = [table.header, *map(table.cells, table.lines)]
    sections = [Section("Results", table.caption, table=cells, notes=table.footnotes)]
    if done := [row for row in record.rows if row.results]:
        some = f" Only the first {MOST_PANELS} rows are shown." if len(done) > MOST_PANELS else ""
        curves = {row.title: [each.curve for each in row.results] for row in done[:MOST_PANELS]}
        sections += [
            Section(
                "Robustness against memory",
                "Bars through the points reach one standard deviation over seeds each way.",
                chart=charts.robustness_against_memory(table.lines),
            ),
            Section(
                "Learning curves",
                f"Validation accuracy: the mean over seeds, and their range.{some}",
                chart=charts.learning_of_rows(curves),
            ),
            *_from_run_folders(out, done[:MOST_PANELS], some),
        ]
    sections += [_tuning(record, key) for key in table.tuned]
    lead = f"A comparison. Rows: {len(record.rows)}. Seeds for each: {record.seeds}."
    return write_page(out / "report.html", out.name, lead, sections)


def _from_run_folders(out: Path, rows: list[RowRecord], some: str) -> list[Section]:
    """Return the sections that need the runs' folders.

    They leave out rows that were made elsewhere, and have only their result files here.
    """
    runs = {row.title: [RunFolder(out / each.folder) for each in row.results] for row in rows}
    runs = {name: seeds for name, seeds in runs.items() if not any(map(RunFolder.is_empty, seeds))}
    if not runs:
        return []
    some += " Rows whose run folders are not here are left out." * (len(runs) < len(rows))
    metrics = {name: [run.read_metrics() for run in seeds] for name, seeds in runs.items()}
    layers = {name: (runs[name][0].read_summary()["layers"], metrics[name][0]) for name in runs}
    name, (first, *_) = next(iter(runs.items()))
    whose, beside = f"{name}, seed {first.read_summary()['seed']}", [s[0] for s in runs.values()]
    examples, split = data_sections(first, whose, beside)
    return [
        *radius_sections(runs),
        *examples,
        Section(LAYERS_TITLE, f"With the first seed.{some}", charts.layers_trained(layers)),
        *split,
        *energy.comparison_sections(metrics),
    ]


def _tuning(record: Record, key: str) -> Section:
    tunings = {r.title: r.tuning for r in record.rows if r.tuning and r.tuning.key == key}
    values = list(dict.fromkeys(value for each in tunings.values() for value in each.validation))
    with suppress(ValueError):
        values = sorted(values, key=number)

    def cell(score: tuple[float, float] | None, is_best: bool) -> str:
        return f"{'✓ ' * is_best}{100 * score[1]:.1f} / {100 * score[0]:.1f}" if score else "-"

    rows = [
        [name, *(cell(tuning.validation.get(value), value == tuning.best) for value in values)]
        for name, tuning in tunings.items()
    ]
    text = "Clean / robust accuracy in %, on validation data, with the first seed."
    return Section(f"Tuning {key}", text, table=[["run", *values], *rows])
