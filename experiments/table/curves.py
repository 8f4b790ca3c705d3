"""A comparison's learning curves as a picture, and how far each row still rose at its end.

python experiments/table/curves.py runs/table docs/curves.png
"""

from inspect import unwrap
from pathlib import Path
from statistics import fmean

import matplotlib as mpl
import typer

from fade_flower.app.comparison.record import Record
from fade_flower.app.report.charts import STYLE, learning_of_rows

LAST_SHARE = 0.1


def main(comparison: Path, picture: Path) -> None:
    rows = [row for row in Record.read(comparison).rows if row.results]
    curves = {row.title: [each.curve for each in row.results] for row in rows}
    with mpl.rc_context(STYLE):
        unwrap(learning_of_rows)(curves).savefig(picture, dpi=110)
    for title, seeds in curves.items():
        gains = []
        for *earlier, last in seeds:
            before = max(point for point in earlier if point[0] <= (1 - LAST_SHARE) * last[0])
            gains.append((last[1] - before[1], last[2] - before[2]))
        clean, robust = (100 * fmean(each) for each in zip(*gains, strict=True))
        print(f"{title}: {clean:+.1f} clean and {robust:+.1f} robust points in the last tenth")


if __name__ == "__main__":
    typer.run(main)
