"""`fade_flower.compare`, and what `fade compare` shares with it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from fade_flower.app import api
from fade_flower.app.cli.compare_file import Flags, design_of
from fade_flower.app.cli.options import chosen
from fade_flower.app.code_digests import start_afresh
from fade_flower.app.comparison.design import MAX_SEEDS, Axis
from fade_flower.core.options.own_code import by_names, name_of
from fade_flower.core.options.sources import with_plain_keys
from fade_flower.errors import FadeError
from fade_flower.federation.settings.tasks import TEST_ATTACKS


def compare(
    *configs: str | PathLike[str],
    out: str | PathLike[str],
    seeds: int | None = None,
    vary: Mapping[str, Sequence[object]] | None = None,
    tune: Mapping[str, Sequence[object]] | None = None,
    test: str | None = None,
    results: str | PathLike[str] | None = None,
    jobs: int | None = None,
    curve: bool = False,
    **settings: object,
) -> list[dict[str, Any]]:
    """Compare configs, as [`fade compare`](comparing.md) does, and return the table's rows.

    Each row is a dict with [the columns of `table.csv`](comparing.md#the-table).

    - `configs` are files or names from `strategies/`, one for each row, or one file with all rows.
    - `out` is a new folder, or an earlier comparison to carry on.
    - `seeds` is the number of runs in each row.
    - `vary` maps settings to the values that each get a row, and `tune` maps one setting to those
      from which each row takes its best.
    - `test` is the test's attack, as `--attack` names it.
    - `results` is a folder for [a small file of each run](comparing.md#result-files).
    - `jobs` is the number of runs at once.
    - `curve` also tests each run at eight radii, for a chart in the report.
    - `settings`, such as `num_server_rounds=5`, hold for all rows.
    """
    if not configs or not all(isinstance(each, str | PathLike) for each in configs):
        raise FadeError("configs: give one or more files or names, such as 'fade', 'fedavg'.")
    for name, count in (("seeds", seeds), ("jobs", jobs)):
        if count is not None and count not in range(1, MAX_SEEDS + 1):
            raise FadeError(f"{name}: choose from 1 to {MAX_SEEDS}, not {count!r}.")
    if len(tuned := _axes(tune, "tune")) > 1:
        raise FadeError("tune takes one setting. Give the others to vary.")
    shared = with_plain_keys(by_names(settings), "the arguments")
    flags = Flags((), shared, _axes(vary, "vary"), next(iter(tuned), None))
    kept = None if results is None else Path(results)
    names = [fspath(each) for each in configs]
    return compared(names, flags, Path(out), seeds, test, kept, jobs, "local", curve)


def _axes(given: Mapping[str, Sequence[object]] | None, name: str) -> tuple[Axis, ...]:
    pairs = (given or {}).items()
    for key in (key for key, values in pairs if not (isinstance(values, list | tuple) and values)):
        raise FadeError(f"{name}: give {key} a list of values.")
    return tuple(
        Axis.of(key, [name_of(key, v) if callable(v) else str(v) for v in values], name)
        for key, values in pairs
    )


def compared(
    configs: Sequence[str],
    flags: Flags,
    out: Path,
    seeds: int | None,
    attack: str | None,
    results: Path | None,
    jobs: int | None,
    runtime: str,
    curve: bool,
) -> list[dict[str, Any]]:
    """Make the runs, show and write the table, and return its rows."""
    start_afresh()
    runtime, design = chosen("--runtime", runtime, api.RUNTIMES), design_of(configs, flags)
    design = replace(
        design,
        seeds=seeds or design.seeds,
        attack=design.attack if attack is None else chosen("--attack", attack, TEST_ATTACKS),
        results=results.expanduser() if results else design.results,
    ).spread()

    from fade_flower.app.cli.compare import Comparison
    from fade_flower.app.cli.results_view import show_comparison
    from fade_flower.app.comparison.formats import records
    from fade_flower.app.comparison.table import Table
    from fade_flower.app.report.comparison import write_comparison_report

    out = out.expanduser().resolve()
    record = Comparison(out, design, runtime, jobs, curve).run_all()
    show_comparison(table := Table(record))
    print(f"\nWrote table.csv, table.md, table.tex and {write_comparison_report(out)}")
    if missing := sum(design.seeds - len(row.results) for row in record.rows):
        raise FadeError(
            f"The table lacks {missing} of its runs. The same command tries them again."
        )
    return records(table)
