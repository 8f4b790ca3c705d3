"""`fade plan`: each budget's cuts, memory and compute, as JSON or for people."""

from statistics import fmean
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from fade_flower.data.federated import load_spec
from fade_flower.models.architecture import Span, architecture_of
from fade_flower.models.backbones import with_image_size
from fade_flower.partition.costs import Costs, fixed_cost
from fade_flower.partition.planner import check_cut_names, plan
from fade_flower.settings import Settings
from fade_flower.settings.budgets import size_text
from fade_flower.training.job import Job
from fade_flower.training.memory_plan import MemoryPlan
from fade_flower.training.recipe import first_attacking_round, recipe
from fade_flower.updates.transforms import cached_parts, frozen_bytes, traffic

BAR = 20


def describe_plans(settings: Settings) -> dict[str, Any]:
    spec = load_spec(with_image_size(settings))
    costs = Costs(architecture_of(settings, spec), settings)
    plans = [(share, plan(budget, costs)) for share, budget in settings.budgets.shares]
    check_cut_names(costs, [made for _, made in plans])
    return {
        "model": settings.model,
        "image_shape": spec.shape,
        "batch_size": settings.batch_size,
        "fixed_cost_bytes": fixed_cost(settings.model),
        "whole_model": _describe_module(costs, costs.whole, MemoryPlan()),
        "budgets": [
            {
                "budget": str(made.budget),
                "share": share,
                "budget_bytes": made.budget_bytes,
                "modules": [
                    _describe_module(costs, *module) for module in made.memory_plan.items()
                ],
            }
            for share, made in plans
        ],
    }


def _describe_module(costs: Costs, span: Span, memory_plan: MemoryPlan) -> dict[str, Any]:
    layers = costs.architecture.layers[span.start : span.stop]
    parameters = sum(layer.parameters for layer in layers)
    job = Job(
        0,
        1,
        span,
        costs.features[span.stop].shape,
        recipe(costs.settings, first_attacking_round(costs.settings)),
        memory_plan,
        "",
        has_suffix=costs.is_exact,
    )
    moved = traffic(job, costs.architecture, costs.settings)
    return {
        "layers": [layer.name for layer in layers],
        "parameters": parameters,
        "trainable_parameters": sum(layer.trainable_parameters for layer in layers),
        "download_bytes": moved.down,
        "frozen_bytes": frozen_bytes(cached_parts(job, costs.architecture)),
        "upload_bytes": moved.up,
        "head_parameters": costs.parameters(span) - parameters,
        "memory_bytes": costs.memory(span, memory_plan),
        "flops": costs.flops(span, memory_plan),
        "pieces": memory_plan.chunks,
        "lean": memory_plan.sliced,
    }


def show_plans(plans: dict[str, Any]) -> None:
    console, whole = Console(markup=False, highlight=False), plans["whole_model"]
    shape = "x".join(map(str, plans["image_shape"]))
    console.print(f"{plans['model']} on {shape} images, batch size {plans['batch_size']}")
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
        modules = budget["modules"]
        memory = max(module["memory_bytes"] for module in modules) / whole["memory_bytes"]
        compute = fmean(module["flops"] for module in modules) / whole["flops"]
        console.print(
            f"\n{budget['share']:.0%} of clients on {budget['budget']}: "
            f"{memory:.0%} of the whole's memory, {compute:.0%} of its compute",
            style="bold",
        )
        console.print(_table(modules, whole["memory_bytes"]))
    console.print(
        "\nAll figures are modelled; a full bar is the whole model's memory.\nBeside its budget, "
        f"a device needs up to {size_text(plans['fixed_cost_bytes'])} for Python, torch and Flower."
        "\nThat is on a CPU. On a GPU both are larger: run `fade doctor` on the device."
    )


def _table(modules: list[dict[str, Any]], whole_bytes: int) -> Table:
    table = Table("module", box=box.SIMPLE_HEAD, show_edge=False, collapse_padding=True)
    for title in ("parameters", "GFLOP", "memory"):
        table.add_column(title, justify="right")
    table.add_column(no_wrap=True)
    table.add_column("saves by")
    for module in modules:
        layers, filled = module["layers"], round(BAR * module["memory_bytes"] / whole_bytes)
        savings = ["lean"] * module["lean"] + [f"{module['pieces']} pieces"] * (
            module["pieces"] > 1
        )
        table.add_row(
            Text(layers[0] if len(layers) == 1 else f"{layers[0]}..{layers[-1]}"),
            f"{module['parameters']:,}",
            f"{module['flops'] / 1e9:,.1f}",
            size_text(module["memory_bytes"]),
            ("#" * max(1, filled)).ljust(BAR, "."),
            ", ".join(savings),
        )
    return table
