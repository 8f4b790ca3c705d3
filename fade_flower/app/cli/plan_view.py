"""`fade plan`, for people."""

from functools import partial
from statistics import fmean
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from fade_flower.app.launch.console import PlainConsole
from fade_flower.core.options.budgets import size_text

BAR = 20
ON_DISK = "disk_bytes", "written_bytes"
PLACES = {"half": "float16", "disk": "disk"}


def show_plans(plans: dict[str, Any]) -> None:
    console, whole = PlainConsole(), plans["whole_model"]
    console.print(f"{plans['model']} on {plans['samples']}, batch size {plans['batch_size']}")
    console.print(f"Layers: {' '.join(whole['layers'])}")
    console.print(
        f"Whole: {whole['parameters']:,} parameters, {size_text(whole['memory_bytes'])}, "
        f"{whole['flops'] / 1e9:,.1f} GFLOP a step"
    )
    if whole["frozen_bytes"]:
        console.print(
            f"A device downloads {size_text(whole['frozen_bytes'])} of frozen weights once, "
            f"and {size_text(whole['download_bytes'])} a round for the whole model"
        )
    for budget in plans["budgets"]:
        label = ", ".join(filter(None, [budget["budget"], budget["kind"]]))
        title = f"\n{budget['share']:.0%} of clients on {label}: "
        if not (modules := budget["modules"]):
            console.print(title + budget["trains"], style="bold")
            continue
        memory = max(module["memory_bytes"] for module in modules) / whole["memory_bytes"]
        flops = [module["flops"] for module in modules]
        compute = (sum(flops) if budget.get("in_turn") else fmean(flops)) / whole["flops"]
        console.print(
            f"{title}{memory:.0%} of the whole's memory, {compute:.0%} of its compute", style="bold"
        )
        if "trains" in budget:
            console.print(f" Each trains {budget['trains']}.")
        table = partial(_table, modules, whole, plans["batch_size"])
        console.print(table(has_bar=_fits(table(has_bar=True), console)))
        needs = max(module["memory_bytes"] for module in modules) + plans["fixed_cost_bytes"]
        console.print(f" With the runtime, that is a memory-limit of about {size_text(needs)}.")
        space, written = (max(each[key] for each in modules) for key in ON_DISK)
        if space:
            console.print(
                f" It needs {size_text(space)} of disk, and writes {size_text(written)} a round."
            )
        if "ways" in budget:
            console.print(f"\n {budget['reason']} Each way's memory is after its savings.")
            console.print(_ways_table(budget["ways"], budget["way"]))
    console.print(
        "\nAll figures are modelled; a full bar is the whole model's memory.\nBeside its budget, "
        f"a device needs about {size_text(plans['fixed_cost_bytes'])} for Python, torch and Flower,"
        "\nwith torch's CPU build. With a GPU both are larger: run `fade doctor` there."
    )


def _fits(table: Table, console: Console) -> bool:
    """Return whether the terminal can show the table without breaking a word."""
    wider = console.options.update_width(2 * console.width)  # rich caps a measure at the width.
    return console.measure(table, options=wider).minimum <= console.width


def _empty_table(first: str, *numbers: str) -> Table:
    table = Table(first, box=box.SIMPLE_HEAD, show_edge=False, collapse_padding=True)
    for title in numbers:
        table.add_column(title, justify="right", no_wrap=True)
    return table


def _table(
    modules: list[dict[str, Any]], whole: dict[str, Any], batch: int, *, has_bar: bool
) -> Table:
    names = _short_names(whole["layers"])
    in_pieces = any(module["micro_batch"] < batch for module in modules)
    table = _empty_table("module", "parameters", "GFLOP", "memory", *["batch"] * in_pieces)
    table.columns[0].overflow = "fold"
    if has_bar:
        table.columns[0].no_wrap = True
        table.add_column(no_wrap=True)
    table.add_column("saves by", min_width=len("recomputed,"))
    for module in modules:
        filled = max(1, round(BAR * min(1, module["memory_bytes"] / whole["memory_bytes"])))
        ends = (names[module["layers"][at]] for at in (0, -1))
        table.add_row(
            Text("..".join(dict.fromkeys(ends))),
            f"{module['parameters']:,}",
            f"{module['flops'] / 1e9:,.1f}",
            size_text(module["memory_bytes"]),
            *[str(module["micro_batch"])] * in_pieces,
            *[("#" * filled).ljust(BAR, ".")] * has_bar,
            ", ".join(_savings(module)),
        )
    return table


def _short_names(layers: list[str]) -> dict[str, str]:
    """Return each name's last two parts, or as many more as tell it from every other layer's."""

    def shortened(name: str) -> str:
        parts = name.split(".")
        ends = (".".join(parts[-count:]) for count in range(2, len(parts)))
        unique = (end for end in ends if sum(f".{n}".endswith(f".{end}") for n in layers) == 1)
        return next(unique, name)

    return {name: shortened(name) for name in layers}


def _savings(module: dict[str, Any]) -> list[str]:
    place = "streamed" if module["streamed"] else PLACES.get(module["frozen_weights"])
    used = {
        "lean": module["lean"],
        f"{module['pieces']} pieces": module["pieces"] > 1,
        f"{module['recomputed_layers']} recomputed": module["recomputed_layers"],
        place: place,
    }
    return [str(name) for name, is_used in used.items() if is_used]


def _ways_table(ways: list[dict[str, Any]], chosen: str) -> Table:
    is_timed = ways[0]["seconds"] is not None
    titles = "modules", "memory", "GFLOP", "down", "up", *["seconds"] * is_timed
    table = _empty_table("way", *titles)
    table.add_column("")
    for way in ways:
        table.add_row(
            way["way"],
            str(way["modules"]),
            size_text(way["memory_bytes"]),
            f"{way['flops'] / 1e9:,.1f}",
            *(size_text(way[key]) for key in ("download_bytes", "upload_bytes")),
            *[f"{way['seconds'] or 0:,.0f}"] * is_timed,
            "chosen" if way["way"] == chosen else "" if way["fits"] else "too large",
        )
    return table
