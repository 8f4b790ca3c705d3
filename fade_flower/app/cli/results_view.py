"""What `fade evaluate` and `fade compare` show on a terminal."""

from collections.abc import Mapping
from statistics import median
from typing import Any

from fade_flower.app.cli.terminal import grid, plain_console
from fade_flower.app.comparison.table import Table
from fade_flower.app.runs.result_lines import accuracy_lines, noun_of

BAR = 30
MOST_ROWS = 20


def show_comparison(table: Table) -> None:
    console = plain_console()
    console.print()
    console.print(grid(table.header, map(table.cells, table.lines)))
    console.print("\n".join(["", table.caption, *table.footnotes]), soft_wrap=True)


def show_evaluation(report: Mapping[str, Any]) -> None:
    console = plain_console()
    for key in ("class", "client"):
        console.print(
            grid([key, noun_of(report), "clean", "robust"], _groups(report[f"by_{key}"], key))
        )
        console.print()
    if curve := report["curve"]:
        shares = ((f"{point['epsilon']:.4g}", point["robust_accuracy"]) for point in curve)
        rows = ([radius, f"{share:.1%}", "#" * round(BAR * share)] for radius, share in shares)
        console.print(grid(["radius", "robust", ""], rows))
        console.print()
    for check in report["checks"]:
        verdict = "passed" if check["passed"] else "FAILED"
        console.print(f"Check {verdict}, {check['name']}: {check['finding']}")
    console.print("\n".join(accuracy_lines(report)), soft_wrap=True)


def _groups(groups: list[dict[str, Any]], key: str) -> list[list[str]]:
    """Return a row for each group or, of many, for the least and most robust and the median.

    `--json` has them all.
    """
    if len(groups) > MOST_ROWS:
        in_order = sorted(groups, key=lambda group: group["robust_accuracy"])
        figures = ("samples", "clean_accuracy", "robust_accuracy")
        middle = {name: median(group[name] for group in groups) for name in figures}
        groups = [*in_order[:3], {key: f"median of {len(groups)}", **middle}, *in_order[-3:]]
    return [
        [
            str(group[key]),
            f"{group['samples']:,.0f}",
            f"{group['clean_accuracy']:.1%}",
            f"{group['robust_accuracy']:.1%}",
        ]
        for group in groups
    ]
