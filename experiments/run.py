"""Run the paper's experiments, and fade-plus's ablation. A second call carries on.

    python experiments/run.py [NAME ...] [--size small|paper] [--jobs 2]

Each writes its table, and any figure, to a folder of its name.
"""

import json
import sys
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Any

import matplotlib as mpl
import typer
from matplotlib.figure import Figure
from typer import Argument, Option

from fade_flower.app.comparison.formats import write_tables
from fade_flower.app.comparison.record import Record
from fade_flower.app.comparison.table import Figures, Spread, Table
from fade_flower.app.report.charts import STYLE
from fade_flower.app.runs.folder import RunFolder
from fade_flower.errors import FadeError, unknown_choice
from lab import figures
from lab.gradient_gap import Gap, gap_of
from lab.making import Lab
from lab.partition_costs import HEADER, cost_rows
from lab.rows import FEDDYNAT, LAMBDAS, ROWS, SHARES, Row

SIZES = ["small", "paper"]


def tabulate(lab: Lab, rows: Sequence[Row], out: Path) -> None:
    entries = [lab.record(row).model_copy(update={"name": row.name}) for row in rows]
    write_tables(Table(Record(seeds=lab.seeds, rows=entries)), out)


def write_markdown(file: Path, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    lines = [header, ["---"] * len(header), *rows]
    file.write_text("".join(f"| {' | '.join(line)} |\n" for line in lines), encoding="utf-8")


def save(figure: Callable[[], Figure], out: Path) -> None:
    with mpl.rc_context(STYLE):
        figure().savefig(out / "figure.png", dpi=110)


def kept(file: Path, measure: Callable[[], Any]) -> Any:
    if not file.exists():
        file.write_text(json.dumps(measure()))
    return json.loads(file.read_text())


def figures_of(lab: Lab, rows: dict[Any, Row]) -> dict[Any, Figures]:
    return {x: Figures.of(lab.record(row).results) for x, row in rows.items()}


def share(lab: Lab, out: Path) -> None:
    feddynat = Figures.of(lab.record(FEDDYNAT).results)
    save(lambda: figures.share(figures_of(lab, SHARES), feddynat), out)


def sweep(lab: Lab, out: Path) -> None:
    def gap(run: Path) -> Gap:
        return Gap(*kept(run / "gradient-gap.json", lambda: gap_of(RunFolder(run))))

    gaps = {
        value: [gap(lab.folder(row) / result.folder) for result in lab.record(row).results]
        for value, row in LAMBDAS.items()
    }
    save(lambda: figures.sweep(figures_of(lab, LAMBDAS), gaps), out)
    spreads = {x: [Spread.of(list(f)) for f in zip(*each, strict=True)] for x, each in gaps.items()}
    cells = (
        [f"{value:g}", *(f"{each.mean:.2f} ± {each.deviation or 0:.2f}" for each in row)]
        for value, row in spreads.items()
    )
    write_markdown(out / "gradients.md", ["lambda", *Gap._fields], cells)


def costs(lab: Lab, out: Path) -> None:
    write_markdown(out / "table.md", HEADER, cost_rows(lab.size, out))


BEYOND_A_TABLE = {"lambda": sweep, "share": share, "costs": costs}
NAMES = list(ROWS | BEYOND_A_TABLE)


def main(
    names: Annotated[list[str] | None, Argument(help=f"Default: {' '.join(NAMES)}")] = None,
    size: Annotated[str, Option(help="paper for a GPU, or small to try it on a CPU.")] = "small",
    out: Path = Path("runs/experiments"),
    seeds: Annotated[int, Option(min=1)] = 3,
    jobs: Annotated[int, Option(min=1, help="Rows at once. On a CPU, one for each core.")] = 1,
    fashion_mnist: Annotated[Path | None, Option(help="Its folder. Default: download.")] = None,
    cifar10_images: Annotated[
        Path | None, Option(help="Image files in train/ and test/, in place of the download.")
    ] = None,
) -> None:
    for word, choices in [(size, SIZES), *((n, NAMES) for n in names or ())]:
        if word not in choices:
            raise FadeError(f"{unknown_choice(word, choices)}.")
    data: dict[str, dict[str, object]] = {"fashion-mnist": {}, "cifar10": {}}
    if fashion_mnist:
        data["fashion-mnist"] = {"data-dir": fashion_mnist.resolve()}
    if cifar10_images:
        data["cifar10"] = {"dataset": "folder", "data-dir": cifar10_images.resolve()}
    lab = Lab(out.resolve() / size, size, seeds, data, jobs)
    for name in names or NAMES:
        (folder := lab.out / name).mkdir(parents=True, exist_ok=True)
        if rows := ROWS.get(name):
            with ThreadPoolExecutor(jobs) as pool:
                list(pool.map(lab.record, rows))
            tabulate(lab, rows, folder)
        if more := BEYOND_A_TABLE.get(name):
            more(lab, folder)
        print(f"\n{(folder / 'table.md').read_text(encoding='utf-8')}\nWrote {folder}\n")


if __name__ == "__main__":
    try:
        typer.run(main)
    except FadeError as error:
        sys.exit(f"Error: {error}")
