"""The tables and the figure of `frontier.py`, from its lines of results."""

from pathlib import Path
from statistics import fmean

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter, ScalarFormatter

from fade_flower.app.comparison.table import MIB, Spread
from fade_flower.app.report.charts import GREY, STYLE
from support.frontier_costs import BARE, MODELS, PLAIN, Line

KINDS = "clean", "robust"
LABELS = {"lora": "LoRA", "fade": "FADE"}
COLOURS = {"streamed": "C0", "LoRA": "C1", "fade-exact": "C2", "fade-plus": "C4", "FADE": "C3"}
SPENT = {"GFLOP": ("flops", 1e9), "MiB down": ("bytes_down", MIB), "MiB up": ("bytes_up", MIB)}


def seeds_by_row(lines: list[Line]) -> dict[tuple[str, int], list[Line]]:
    rows: dict[tuple[str, int], list[Line]] = {}
    for line in (line for line in lines if line["part"] == "accuracy"):
        rows.setdefault((line["method"], line["rounds"]), []).append(line)
    return rows


def costs_by_way(lines: list[Line], model: str) -> dict[str, Line]:
    found = {line["way"]: line for line in lines if line.get("model") == model}
    return {way: found[way] for way in MODELS[model][1] if way in found}


def tables(lines: list[Line]) -> str:
    accuracy = [["method", "rounds", "rates tried", "seeds", "clean %", "robust %", *SPENT]]
    for (method, rounds), runs in seeds_by_row(lines).items():
        own = (line for line in lines if line.get("method") == method and line["rounds"] == rounds)
        rates, tests = sorted({line["rate"] for line in own}), [run["test"] for run in runs]
        tried = ", ".join(f"**{r:g}**" if r == runs[0]["rate"] else f"{r:g}" for r in rates)
        cells = [str(Spread.of([test[kind] for test in tests])) for kind in KINDS]
        cells += [f"{fmean(t[key] for t in tests) / unit:,.0f}" for key, unit in SPENT.values()]
        accuracy.append([LABELS.get(method, method), str(rounds), tried, str(len(runs)), *cells])
    sizes = {"planned": "planned, MiB", "measured": "peak, MiB", "written": "written, MiB"}
    costs = [["model", "way", *sizes.values(), "step, s", "to plain", "to bare"]]
    for model in MODELS:
        for way, line in (ways := costs_by_way(lines, model)).items():
            cells = [f"{line[key] / MIB:,.0f}" if key in line else "" for key in sizes]
            cells.append(f"{line['seconds']:.1f}")
            for other in map(ways.get, (PLAIN, BARE)):
                cells.append(f"{line['seconds'] / other['seconds']:.2f}" if other else "")
            costs.append([model, way, *cells])
    return f"{_markdown(accuracy, words=3)}\n\n{_markdown(costs, words=2)}"


def _markdown(rows: list[list[str]], words: int) -> str:
    rule = ["---"] * words + ["---:"] * (len(rows[0]) - words)
    return "\n".join(f"| {' | '.join(row)} |" for row in (rows[0], rule, *rows[1:]))


def _draw_curves(axes: Axes, lines: list[Line], key: str, unit: float) -> None:
    drawn = set()
    for (method, rounds), runs in seeds_by_row(lines).items():
        points = [[(p[key] / unit, p["robust"]) for p in run["validation"]] for run in runs]
        spent, robust = np.array(points).T
        label = LABELS.get(method, method)
        style = "o--" if method in drawn else "o-"
        colour, label = COLOURS[label], f"{label}, {rounds} rounds"
        axes.plot(spent.mean(1), robust.mean(1), style, color=colour, markersize=3, label=label)
        axes.fill_between(spent.mean(1), robust.min(1), robust.max(1), color=colour, alpha=0.12)
        drawn.add(method)
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.set_xlim(left=0)


def _draw_costs(axes: Axes, ways: dict[str, Line]) -> None:
    for (way, line), marker in zip(ways.items(), "_soD^v<>Ph*X", strict=False):
        if way == BARE:
            axes.axhline(line["seconds"], color=GREY, linestyle=":", label=way)
        else:
            colour = COLOURS.get(way.split()[0].strip(","), "black")
            axes.plot(line["measured"] / MIB, line["seconds"], marker, color=colour, label=way)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(ScalarFormatter())
    axes.set_ylim(0, 1.1 * max(line["seconds"] for line in ways.values()))
    axes.set(xlabel="peak memory, MiB (measured)", ylabel="seconds for a step (measured)")
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.2), ncols=2, fontsize=8)


@mpl.rc_context(STYLE)
def draw(lines: list[Line], file: Path) -> None:
    models = [model for model in list(MODELS)[:2] if costs_by_way(lines, model)]
    figure = Figure(figsize=(9, 7.4 if models else 3.7))
    top, *bottom = figure.subfigures(1 + bool(models), squeeze=False)[:, 0]
    panels = top.subplots(1, len(SPENT), sharey=True)
    for axes, (title, (key, unit)) in zip(panels, SPENT.items(), strict=True):
        _draw_curves(axes, lines, key, unit)
        axes.set_xlabel(f"a client's {title} so far (modelled)")
    panels[0].set_ylabel("robust validation accuracy (PGD-5)")
    top.suptitle("ViT-tiny on the flowers: the mean and the range of the seeds", fontsize=9.5)
    top.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    for place, model in enumerate(models, 1):
        _draw_costs(
            bottom[0].add_subplot(1, len(models), place, title=model), costs_by_way(lines, model)
        )
    for axes in figure.axes:
        axes.grid(alpha=0.3)
    figure.savefig(file, dpi=110)
