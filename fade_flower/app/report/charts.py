"""The report's charts, each as the address of an SVG image."""

import io
import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import wraps
from typing import Any, ParamSpec

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from numpy.typing import NDArray

from fade_flower.app.comparison.formats import one_line
from fade_flower.app.comparison.record import Curve
from fade_flower.app.comparison.table import MIB, Line
from fade_flower.app.report.page import data_uri
from fade_flower.federation.progress import validated

P = ParamSpec("P")
Metrics = Sequence[Mapping[str, Any]]

WIDTH, COLUMNS, MOST_TICKS, LONGEST_NAME = 9, 4, 30, 40
BLUE, ORANGE, GREY = "#1f63a8", "#d1711b", "#7b8594"
MARKERS = "os^Dv"
STYLE: Any = {
    "svg.fonttype": "none",  # The browser has fonts for more scripts than matplotlib.
    "svg.hashsalt": "fade",
    "text.parse_math": False,
    "font.size": 9,
    "axes.titlesize": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
}


def chart(draw: Callable[P, Figure]) -> Callable[P, str]:
    @wraps(draw)
    def drawn(*args: P.args, **kwargs: P.kwargs) -> str:
        with mpl.rc_context(STYLE), warnings.catch_warnings(action="ignore", category=UserWarning):
            draw(*args, **kwargs).savefig(
                svg := io.BytesIO(), format="svg", metadata={"Date": None}
            )
        return data_uri(svg.getvalue(), "image/svg+xml")

    return drawn


def _label(name: str) -> str:
    name = one_line(name)
    return name if len(name) <= LONGEST_NAME else f"{name[:14]}…{name[15 - LONGEST_NAME :]}"


def _panels(names: Sequence[str], height: float) -> tuple[Figure, list[Axes]]:
    columns = min(len(names), COLUMNS if max(map(len, names)) < 25 else 2)
    rows = math.ceil(len(names) / columns)
    figure = Figure(figsize=(WIDTH, max(2.8, rows * height + 0.5)))
    panels = [figure.add_subplot(rows, columns, place + 1) for place in range(len(names))]
    for axes, name in zip(panels, names, strict=True):
        axes.set_title(_label(name), loc="left")
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    figure.supxlabel("round", fontsize=9)
    return figure, panels


def _validation(axes: Axes, points: Iterable[tuple[int, Mapping[str, float]]]) -> None:
    """Draw the validations, each of which is a round and its accuracies.

    A round that comes again is of another seed.
    """
    scores = defaultdict[str, dict[int, list[float]]](lambda: defaultdict(list))
    for number, accuracies in points:
        for kind, value in accuracies.items():
            scores[kind][number].append(value)
    for kind, found in scores.items():
        colour = BLUE if kind == "robust" else ORANGE
        rounds, values = list(found), found.values()
        axes.plot(rounds, list(map(np.mean, values)), ".-", color=colour, label=kind)
        ends = list(map(min, values)), list(map(max, values))
        axes.fill_between(rounds, *ends, color=colour, alpha=0.2, linewidth=0)
    axes.set(ylim=(0, 1), xlim=(0, None))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(axis="y", alpha=0.3)


@chart
def learning(lines: Metrics) -> Figure:
    key = "privacy_epsilon" if "privacy_epsilon" in lines[0] else "loss"
    title = "the clients' training loss" if key == "loss" else "privacy spent, as epsilon"
    figure, (first, accuracy) = _panels([title, "validation accuracy"], 2.5)
    trained = [line for line in lines if key in line]
    first.plot(*([line[k] for line in trained] for k in ("round", key)), ".-", color=GREY, ms=3)
    _validation(accuracy, [(line["round"], validated(line)) for line in lines])
    if accuracy.lines:
        accuracy.legend()
    return figure


@chart
def learning_of_rows(rows: Mapping[str, Sequence[Curve]]) -> Figure:
    figure, panels = _panels(list(rows), 1.7)
    for axes, seeds in zip(panels, rows.values(), strict=True):
        points = (point for curve in seeds for point in curve)
        _validation(axes, [(n, {"clean": clean, "robust": robust}) for n, clean, robust in points])
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper right", ncols=2)
    return figure


def _name_rows(axes: Axes, names: Sequence[str]) -> None:
    places = range(0, len(names), math.ceil(len(names) / MOST_TICKS))
    axes.set_yticks(places, [_label(names[place]) for place in places])


@chart
def layers_trained(runs: Mapping[str, tuple[Sequence[str], Metrics]]) -> Figure:
    most_layers = min(MOST_TICKS, max(len(layers) for layers, _ in runs.values()))
    figure, panels = _panels(list(runs), 0.6 + 0.15 * most_layers)
    counts = [np.array([line["layer_clients"] for line in lines]).T for _, lines in runs.values()]
    scale: Any = {"vmin": 0, "vmax": max(each.max() for each in counts), "cmap": "Blues"}
    for axes, (layers, lines), each in zip(panels, runs.values(), counts, strict=True):
        extent = 0.5, len(lines) + 0.5, len(layers) - 0.5, -0.5
        image = axes.imshow(each, aspect="auto", interpolation="nearest", extent=extent, **scale)
        _name_rows(axes, layers)
    figure.colorbar(image, ax=panels, label="clients", ticks=MaxNLocator(integer=True), aspect=30)
    return figure


@chart
def accuracy_of_classes(rows: Metrics) -> Figure:
    figure = Figure(figsize=(WIDTH, 0.9 + 0.3 * len(rows)))
    axes, places = figure.add_subplot(xlim=(0, 1), ylim=(-0.6, len(rows) - 0.4)), range(len(rows))
    for kind, colour, shift in (("clean", ORANGE, 0.18), ("robust", BLUE, -0.18)):
        shares = [row[f"{kind}_accuracy"] for row in rows]
        axes.barh([place + shift for place in places], shares, 0.36, color=colour, label=kind)
    axes.set_yticks(places, [f"{_label(row['class'])} ({row['samples']:,})" for row in rows])
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(axis="x", alpha=0.3)
    figure.legend(loc="outside upper right", ncols=2)
    return figure


@chart
def data_split(counts: NDArray[np.int64], classes: Sequence[str], noun: str) -> Figure:
    figure = Figure(figsize=(WIDTH, 1.2 + 0.18 * min(MOST_TICKS, len(classes))))
    axes = figure.add_subplot(xlabel="client")
    image = axes.imshow(counts, aspect="auto", interpolation="nearest", cmap="Blues", vmin=0)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    _name_rows(axes, classes)
    figure.colorbar(image, label=noun, ticks=MaxNLocator(integer=True))
    return figure


@chart
def memory_of_budgets(needs: Mapping[int, int]) -> Figure:
    """Draw each need as a share of its budget, since budgets may differ a hundredfold."""
    figure = Figure(figsize=(WIDTH, 0.7 + 0.35 * min(MOST_TICKS, len(needs))))
    axes = figure.add_subplot(xlabel="share of the budget")
    shares = [need / size for size, need in needs.items()]
    axes.barh(range(len(needs)), shares, 0.6, color=BLUE)
    axes.axvline(1, color=ORANGE, zorder=0)
    axes.set(xlim=(0, 1.05 * max(1, *shares)))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    _name_rows(
        axes, [f"{need / MIB:,.1f} of {size / MIB:,.1f} MiB" for size, need in needs.items()]
    )
    return figure


@chart
def robustness_against_memory(lines: Sequence[Line]) -> Figure:
    """Draw each row's accuracy and memory side by side.

    In a scatter, rows that need the same memory would hide each other.
    """
    rows = [(line, line.figures) for line in lines if line.figures]
    rows.sort(key=lambda row: (row[0].is_comparable, row[1].robust.mean))
    figure = Figure(figsize=(WIDTH, 1.2 + 0.27 * len(rows)))
    accuracy, memory = figure.subplots(1, 2, sharey=True, width_ratios=(2, 1))
    for place, (line, figures) in enumerate(rows):
        for kind, spread, colour in (
            ("robust", figures.robust, BLUE),
            ("clean", figures.clean, ORANGE),
        ):
            face = colour if line.is_comparable else "white"
            style = {
                "color": colour,
                "mfc": face,
                "label": kind if place == len(rows) - 1 else None,
            }
            at = place + (0.12 if kind == "clean" else -0.12)  # Equal ones would hide each other.
            accuracy.errorbar(spread.mean, at, xerr=spread.deviation, fmt="o", **style)
        is_over = any(result.costs["jobs_over_budget"] for result in line.row.results)
        label = "over budget" if is_over else "within budget"
        label = "" if label in memory.get_legend_handles_labels()[1] else label
        style = {"color": "#d5dae1" if is_over else GREY, "label": label}
        memory.bar_label(memory.barh(place, figures.memory_bytes / MIB, 0.6, **style), fmt=" %.1f")
    names = [
        _label(line.row.title) + " (not comparable)" * (not line.is_comparable) for line, _ in rows
    ]
    accuracy.set_yticks(range(len(rows)), names)
    accuracy.set(xlabel="test accuracy", xlim=(0, 1), ylim=(-0.7, len(rows) - 0.3))
    accuracy.xaxis.set_major_formatter(PercentFormatter(1))
    accuracy.grid(alpha=0.3)
    memory.set(xlabel="MiB on the smallest\nclients that train")
    memory.margins(x=0.15)
    figure.legend(loc="outside upper center", ncols=4)
    return figure


Points = Sequence[Sequence[tuple[float, float]]]
"""Each validation and seed has a point: what was spent until then, and the robust accuracy."""


@chart
def against_spending(panels: Mapping[str, Mapping[str, Points]]) -> Figure:
    names = list(next(iter(panels.values())))
    figure = Figure(figsize=(WIDTH, 3 + 0.2 * math.ceil(len(names) / 3)))
    for place, (unit, rows) in enumerate(panels.items()):
        axes = figure.add_subplot(1, len(panels), place + 1, xlabel=unit, ylabel="robust accuracy")
        for number, points in enumerate(rows.values()):
            means = np.reshape([np.mean(seeds, axis=0) for seeds in points], (-1, 2))
            axes.plot(*means.T, marker=MARKERS[number // 10 % 5], ms=3.5, color=f"C{number % 10}")
        axes.set(xlim=(0, None), ylim=(0, None))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.grid(alpha=0.3)
    if any(names):
        figure.legend(figure.axes[0].lines, map(_label, names), loc="outside upper center", ncols=3)
    return figure


@chart
def against_radius(rows: Mapping[str, Sequence[Metrics]]) -> Figure:
    """Draw robust accuracy against the radius, given for each row a curve for each seed."""
    figure = Figure(figsize=(WIDTH, 3 + 0.2 * math.ceil(len(rows) / 3)))
    axes = figure.add_subplot(xlabel="the attack's radius", ylabel="robust accuracy")
    for number, seeds in enumerate(rows.values()):
        found = defaultdict[float, list[float]](list)
        for point in (point for curve in seeds for point in curve):
            found[point["epsilon"]].append(point["robust_accuracy"])
        radii, shares = zip(*sorted(found.items()), strict=True)
        colour, ends = f"C{number % 10}", (list(map(min, shares)), list(map(max, shares)))
        axes.plot(
            radii,
            list(map(np.mean, shares)),
            marker=MARKERS[number // 10 % 5],
            ms=3.5,
            color=colour,
        )
        axes.fill_between(radii, *ends, color=colour, alpha=0.2, linewidth=0)
    axes.set(xlim=(0, None), ylim=(0, 1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(alpha=0.3)
    if any(rows):
        figure.legend(axes.lines, map(_label, rows), loc="outside upper center", ncols=3)
    return figure
