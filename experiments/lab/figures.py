"""The experiments' figures. Points are means over seeds, and bars one standard deviation."""

from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from fade_flower.app.comparison.table import Figures, Spread
from fade_flower.app.report.charts import BLUE, GREY, ORANGE
from lab.gradient_gap import Gap

KINDS = (("clean", ORANGE), ("robust", BLUE))


def _line(axes: Axes, points: Mapping[Any, Spread], **style: Any) -> None:
    means = [spread.mean for spread in points.values()]
    bars = [spread.deviation or 0 for spread in points.values()]
    axes.errorbar(list(points), means, bars, marker="o", markersize=4, capsize=2, **style)
    axes.grid(alpha=0.3)


def _accuracies(axes: Axes, rows: Mapping[Any, Figures], name: str = "") -> None:
    for kind, colour in KINDS:
        points = {x: getattr(figures, kind) for x, figures in rows.items()}
        _line(axes, points, color=colour, label=name + kind)
    axes.set_ylabel("test accuracy")
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))


def share(rows: Mapping[int, Figures], feddynat: Figures) -> Figure:
    figure = Figure(figsize=(7, 3))
    axes = figure.add_subplot(xlabel="clients that can hold the whole model")
    _accuracies(axes, rows, "FADE, ")
    for kind, colour in KINDS:
        label = f"full FedDynAT, {kind}"
        axes.axhline(getattr(feddynat, kind).mean, color=colour, linestyle=":", label=label)
    axes.xaxis.set_major_formatter(PercentFormatter())
    figure.legend(loc="outside right upper")
    return figure


def sweep(rows: Mapping[float, Figures], gaps: Mapping[float, Sequence[Gap]]) -> Figure:
    figure = Figure(figsize=(9, 2.8))
    accuracy, distance, cosine = figure.subplots(1, 3, subplot_kw={"xscale": "log", "xlabel": "λ"})
    _accuracies(accuracy, rows)
    accuracy.legend()
    for axes in figure.axes:
        axes.xaxis.set_major_formatter("{x:g}")  # The default needs math text, which is off.
    for axes, field, label in (
        (distance, "distance", "distance between the gradients"),
        (cosine, "cosine", "their cosine"),
    ):
        points = {x: Spread.of([getattr(gap, field) for gap in each]) for x, each in gaps.items()}
        _line(axes, points, color=GREY)
        axes.set_ylabel(label)
    return figure
