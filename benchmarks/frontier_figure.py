"""The tables and the figure of `frontier.py`, from its lines of results."""

from pathlib import Path
from typing import Any

import matplotlib as mpl
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullFormatter, PercentFormatter, ScalarFormatter

from fade_flower.app.comparison.table import Spread
from fade_flower.app.report.charts import GREY, STYLE
from frontier_methods import METHODS, RESNET, VIT

Line = dict[str, Any]
KINDS, MIB = ("clean", "robust"), 2**20
MODELS = {RESNET: ("ResNet-50", "o"), VIT: ("ViT-B/16", "s")}
COLOURS = [*(f"C{place}" for place in range(10)), "black", "gold"]
COSTS = {
    "planned": ("least budget of a client, MiB (modelled)", MIB, [125, 250, 500, 1000, 2000]),
    "seconds": ("seconds for a step at that budget (measured)", 1, [50, 100, 200, 400, 800]),
}


def lines_of(lines: list[Line], name: str, on: str) -> list[Line]:
    return [line for line in lines if (line["method"], line["on"]) == (name, on)]


def tested(lines: list[Line], name: str) -> list[Line]:
    """At the rate that was chosen last."""
    own = lines_of(lines, name, "test")
    return [line for line in own if line["rate"] == own[-1]["rate"]]


def table(lines: list[Line]) -> str:
    accuracy = [["method", "rates tried", "seeds", "clean %", "robust %"]]
    titles = "budget, MiB", "process, MiB", "step, s"
    costs = [["method", *(f"{model}: {t}" for model, _ in MODELS.values() for t in titles)]]
    for name, method in METHODS.items():
        if runs := tested(lines, name):
            rates = sorted(line["rate"] for line in lines_of(lines, name, "validation"))
            marked = [f"**{rate:g}**" if rate == runs[0]["rate"] else f"{rate:g}" for rate in rates]
            spreads = (str(Spread.of([run[kind] for run in runs])) for kind in KINDS)
            accuracy.append([method.label, ", ".join(marked), str(len(runs)), *spreads])
        cells = [cell for model in MODELS for cell in _cost_cells(lines_of(lines, name, model))]
        costs += [[method.label, *cells]] * any(cells)
    return "\n\n".join(map(_markdown, (accuracy, costs)))


def _cost_cells(lines: list[Line]) -> list[str]:
    for line in lines:
        figures = line["planned"] / MIB, line["process"] / MIB, line["seconds"]
        return [f"{figure:,.0f}" for figure in figures]
    return [""] * 3


def _markdown(rows: list[list[str]]) -> str:
    rule = ["---", *["---:"] * (len(rows[0]) - 1)]
    return "\n".join(f"| {' | '.join(row)} |" for row in (rows[0], rule, *rows[1:]))


@mpl.rc_context(STYLE)
def draw(lines: list[Line], file: Path) -> None:
    figure = Figure(figsize=(9, 5.4))
    panels = figure.subplots(2, 2, sharex="col", sharey="row")
    drawn = [name for name, method in METHODS.items() if method.large and tested(lines, name)]
    for row, kind in zip(panels, reversed(KINDS), strict=True):
        for axes, (cost, (title, unit, ticks)) in zip(row, COSTS.items(), strict=True):
            if joint := [run[kind] for run in tested(lines, "joint")]:
                style: Line = {"color": GREY, "linestyle": ":", "label": "joint training"}
                axes.axhline(Spread.of(joint).mean, **style)
            for place, name in enumerate(drawn):
                spread = Spread.of([run[kind] for run in tested(lines, name)])
                style = {"color": COLOURS[place], "linestyle": "", "markersize": 6}
                axes.plot([], [], marker="o", label=METHODS[name].label, **style)
                for model, (_, marker) in MODELS.items():
                    for line in lines_of(lines, name, model):
                        point = line[cost] / unit, spread.mean, spread.deviation
                        axes.errorbar(*point, marker=marker, capsize=2, **style)
            axes.set_xscale("log")
            axes.set_xticks(ticks)
            axes.xaxis.set(major_formatter=ScalarFormatter(), minor_formatter=NullFormatter())
            axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
            axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
            axes.set(xlabel=title, ylabel=f"{kind} accuracy of ResNet-18")
            axes.grid(alpha=0.3)
            axes.label_outer()
    for model, marker in MODELS.values():
        style = {"color": "black", "linestyle": "", "fillstyle": "none"}
        panels[0, 0].plot([], [], marker=marker, label=f"costs of {model}", **style)
    figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside right center")
    figure.savefig(file, dpi=110)
