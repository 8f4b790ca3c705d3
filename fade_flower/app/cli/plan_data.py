"""What `fade plan --json` prints: each budget's cuts, memory, compute and bytes."""

from functools import cache, partial
from typing import Any

from fade_flower.app.data.loading import load_spec
from fade_flower.app.run_model.experiment import RunExperiment
from fade_flower.app.run_model.layout import sized
from fade_flower.core.models.architecture import Span
from fade_flower.core.partition.choosing import Option, options_beside, reason
from fade_flower.core.partition.costs import FIXED_COST_BYTES, Costs
from fade_flower.core.partition.limits import Device, Limits, disk_use, longest, typical_job
from fade_flower.core.partition.planner import capped, plan
from fade_flower.core.partition.plans import Plan
from fade_flower.core.training.memory_plan import PLAIN, MemoryPlan
from fade_flower.core.training.recipe import costliest_round
from fade_flower.core.updates.traffic import cached_bytes, cached_parts, traffic
from fade_flower.federation.settings import Settings
from fade_flower.federation.settings.fleet_file import read_fleet
from fade_flower.federation.strategies.choice import strategy_of
from fade_flower.federation.strategies.modular import ModularStrategy


def without_data(settings: Settings) -> ModularStrategy:
    """Return the strategy on a CPU, as if the images were on devices, so that none are read."""
    spec = load_spec(sized(settings))
    unread = {"dataset": "folder", "data_dir": "", "start_weights": "", "device": "cpu"}
    planned = settings.model_copy(update={**unread, "epsilon": settings.radius})
    (strategy := strategy_of(settings)).attach(RunExperiment(planned, ask_devices=lambda: spec))
    return strategy


def describe_plans(settings: Settings) -> dict[str, Any]:
    """Return each budget's plan as plain data.

    A module's `disk_bytes` is its space on a device's disk, and `written_bytes` is what a round
    writes there. Under a strategy that does not deal out FADE's modules, `modules` are the jobs
    that clients really get, each with its `width` as a share of the channels, and `in_turn` is
    true if a client does them all in each round.
    """
    strategy = without_data(settings)
    experiment = strategy.experiment
    costs, spec = experiment.costs, experiment.architecture.spec
    whole = _describe_module(costs, costs.whole, PLAIN)
    if not settings.traits.is_classifier:  # Its clients have another loss, and other costs.
        [whole] = _describe_jobs(strategy, strategy.own_plan(experiment.whole_plan))
    return {
        "model": settings.model,
        "image_shape": spec.shape,
        "samples": settings.task.samples_in_words(spec.shape),
        "batch_size": settings.batch_size,
        "fixed_cost_bytes": FIXED_COST_BYTES,
        "whole_model": whole,
        "budgets": [_describe_budget(strategy, *each) for each in _plans(costs, strategy.settings)],
    }


def _plans(costs: Costs, settings: Settings) -> list[tuple[float, Plan, Device | None]]:
    """Return the plans, with their shares of the clients.

    Under `round-time`, there are plans for each kind of device.
    """
    plan_for = cache(partial(plan, costs=costs))
    dealt = [(share, plan_for(budget)) for share, budget in settings.budgets.shares]
    if not settings.round_time:
        return [(share, made, None) for share, made in dealt]
    fleet, plans = read_fleet(settings.fleet_file), list[tuple[float, Plan, Device | None]]()
    listed = [len(kind.clients) / settings.num_clients for kind in fleet.kinds.values()]
    rest = (1 - sum(listed)) / (sum(fleet.shares) or 1)
    for named, own, weight in zip(fleet.kinds.items(), listed, fleet.shares, strict=True):
        for share, made in dealt:
            budget = capped(made, named[1].memory, plan_for).budget
            device = Device(*named)
            plans.append(
                (share * (own + rest * weight), plan_for(budget, limits=Limits(device)), device)
            )
    return plans


def _describe_budget(
    strategy: ModularStrategy, share: float, made: Plan, device: Device | None
) -> dict[str, Any]:
    made = strategy.own_plan(made)
    described = {"budget": str(made.budget), "share": share, "budget_bytes": made.budget_bytes}
    described["kind"], costs = made.kind, strategy.experiment.costs
    if not strategy.uses_partitions:
        jobs = strategy.possible_jobs(1, 0, made)
        described["trains"], described["in_turn"] = (
            strategy.describe(made),
            any(j.stages for j in jobs),
        )
        return described | {"modules": _describe_jobs(strategy, made)}
    described["modules"] = _describe_modules(costs, made)
    if costs.options.chooses_loss:
        options = options_beside(made, costs)
        described["way"], described["reason"] = (
            made.shown_way.name,
            reason(made, options, costs, Limits(device)),
        )
        described["ways"] = [_describe_way(costs, each, device) for each in options]
    return described


def _describe_way(costs: Costs, option: Option, device: Device | None) -> dict[str, Any]:
    """Describe a way by its largest job's figures, at its least memory if it does not fit."""
    modules = _describe_modules(costs, option.plan)
    keys: tuple[str, ...] = "memory_bytes", "flops", "download_bytes", "upload_bytes"
    keys += "disk_bytes", "written_bytes"
    figures = {key: max(module[key] for module in modules) for key in keys}
    return {
        "way": option.way.name,
        "fits": option.fits,
        "modules": len(modules),
        **figures,
        "micro_batch": min(module["micro_batch"] for module in modules),
        "seconds": longest(option.plan, costs, device.kind) if device else None,
    }


def _describe_modules(costs: Costs, made: Plan) -> list[dict[str, Any]]:
    return [_describe_module(made.own(costs), *module) for module in made.memory_plan.items()]


def _describe_jobs(strategy: ModularStrategy, made: Plan) -> list[dict[str, Any]]:
    """Describe the jobs that clients on this plan really get.

    A job in stages has a row for each, with the memory that it takes beside the model.
    """
    experiment, rows = strategy.experiment, []
    for job in strategy.possible_jobs(costliest_round(strategy.settings), 0, made):
        costs = experiment.costs_of(job)
        for each in job.stages or [job]:
            row = _describe_module(costs, each.module, each.memory_plan)
            moved = traffic(each, experiment.architecture, strategy.settings.sharing)
            row |= {
                "download_bytes": moved.down,
                "upload_bytes": moved.up,
                "width": job.width.share,
            }
            rows.append(row | {"flops": costs.flops(each.module, each.memory_plan, each.recipe)})
    return rows


def _describe_module(costs: Costs, span: Span, memory_plan: MemoryPlan) -> dict[str, Any]:
    layers, job = (
        costs.architecture.layers[span.start : span.stop],
        typical_job(costs, span, memory_plan),
    )
    parameters = sum(layer.parameters for layer in layers)
    moved, on_disk = traffic(job, costs.architecture, costs.options.sharing), disk_use(costs, job)
    return {
        "layers": [layer.name for layer in layers],
        "parameters": parameters,
        "trainable_parameters": sum(layer.trainable_parameters for layer in layers),
        "download_bytes": moved.down,
        "frozen_bytes": cached_bytes(
            cached_parts(job, costs.architecture, costs.options.sharing), costs.options.sharing
        ),
        "upload_bytes": moved.up,
        "disk_bytes": on_disk.space,
        "written_bytes": on_disk.written,
        "head_parameters": costs.parameters(span) - parameters,
        "memory_bytes": costs.memory(span, memory_plan),
        "flops": costs.flops(span, memory_plan),
        "pieces": memory_plan.chunks,
        "lean": memory_plan.sliced,
        "micro_batch": memory_plan.samples_at_once or costs.options.batch_size,
        "recomputed_layers": max(0, memory_plan.recomputed - costs.attacked(span).start),
        "recomputes_attack": memory_plan.recomputes_attack,
        "frozen_weights": memory_plan.frozen_weights,
        "streamed": bool(memory_plan.streaming),
    }
