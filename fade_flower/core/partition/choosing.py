"""How `fade-auto` trains within a budget: the most accurate way that fits, and in time."""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import islice, takewhile
from typing import NamedTuple, Protocol

from fade_flower.core.models.architecture import Span
from fade_flower.core.options.budgets import Budget
from fade_flower.core.options.client import ClientOptions
from fade_flower.core.partition.costs import Costs
from fade_flower.core.partition.cuts import Partition, most_even
from fade_flower.core.partition.plans import (
    Plan,
    as_whole,
    fitted,
    in_fewest_modules,
    in_modules,
    in_stages,
)
from fade_flower.core.partition.savings import Savings, savings_for, work
from fade_flower.core.training.job import Job
from fade_flower.core.training.memory_plan import PLAIN, MemoryPlan
from fade_flower.core.training.recipe import costliest_round, recipe
from fade_flower.core.updates.traffic import traffic
from fade_flower.errors import FadeError

CONCLUSIONS = {
    "whole": "The whole model fits, and training it whole is the most accurate.",
    "in-turn": "So each client trains all the modules, one at a time, by the whole model's loss.",
    "fedepth": "So each client trains all the modules, one at a time, each against a head.",
    "fade-exact": "So each client trains one module, by the whole model's loss.",
    "fade-plus": "So each client trains one module against a head, which spares it the rest.",
}
SUBJECTS = {"whole": "The whole model", "in-turn": "Training its modules in turn"}
IN_TURN = "in-turn", "fedepth"


class Kind(Hashable, Protocol):
    """How quick a kind of device is."""

    @property
    def gflops(self) -> float: ...
    @property
    def start_seconds(self) -> float: ...
    @property
    def down_mbps(self) -> float: ...
    @property
    def up_mbps(self) -> float: ...


class Device(NamedTuple):
    """A kind of the fleet file."""

    name: str
    kind: Kind


def may_use_heads(options: ClientOptions) -> bool:
    """Sums that are noised or masked are laid out for one kind of module."""
    return options.module_loss == "head" or (
        options.chooses_loss and not options.sharing.sends_changes
    )


def may_take_turns(options: ClientOptions) -> bool:
    """A private sum counts on one module a client, and measured norms on one pass before it."""
    return not options.sharing.sends_changes and options.sharing.norms == "mean"


def typical_job(costs: Costs, span: Span, memory_plan: MemoryPlan) -> Job:
    usual = recipe(costs.options, costliest_round(costs.options))
    shape = costs.features[span.stop].shape
    return Job(
        0, 1, span, shape, usual, memory_plan, "", has_suffix=costs.is_exact, needs=costs.needs
    )


def seconds(costs: Costs, span: Span, stages: Mapping[Span, MemoryPlan], kind: Kind) -> float:
    """Modelled, from the job's sending to its reply's arrival, once frozen weights are cached."""
    job = typical_job(costs, span, stages.get(span, PLAIN))
    down, up = traffic(job, costs.architecture, costs.options.sharing)
    step = sum(work(costs, *stage) for stage in stages.items())
    computing = costs.options.local_steps.most * step / 1e9 / kind.gflops
    return kind.start_seconds + computing + 8e-6 * (down / kind.down_mbps + up / kind.up_mbps)


def longest(plan: Plan, costs: Costs, kind: Kind) -> float:
    own, modules = plan.own(costs), plan.trainable_modules(costs)
    return max(seconds(own, module, plan.stages(module, costs), kind) for module in modules)


def allowed_ways(options: ClientOptions) -> list[str]:
    """From the most accurate down."""
    turns, heads = may_take_turns(options), may_use_heads(options)
    allowed = {"in-turn": turns, "fedepth": turns and heads, "fade-plus": heads}
    return [name for name in CONCLUSIONS if allowed.get(name, True)]


def costs_for(way: str, costs: Costs) -> Costs:
    own = costs.by_loss(is_exact=way not in ("fedepth", "fade-plus"))
    return own.in_stages() if way in IN_TURN else own


def full_pass_plans(budget: Budget, size: int, costs: Costs) -> Iterator[Plan]:
    """The ways in which a client runs every layer, at the largest micro-batch first."""
    names = [name for name in allowed_ways(costs.options) if name not in ("whole", "fade-plus")]
    for savings in savings_for(costs):
        if whole := as_whole(budget, size, costs, savings):
            yield whole
            continue
        for name in names:
            cut = in_stages if name in IN_TURN else in_modules
            yield from filter(None, [cut(budget, size, costs_for(name, costs), savings)])


def head_plans(budget: Budget, size: int, costs: Costs, device: Device | None) -> Iterator[Plan]:
    costs = costs.by_loss(is_exact=False)
    for savings in savings_for(costs) if may_use_heads(costs.options) else ():
        if device:
            made = _first_layers(budget, size, costs, savings, device.kind)
        else:
            made = in_fewest_modules(budget, size, costs, savings)
        yield from filter(None, [made])


def choose(budget: Budget, size: int, costs: Costs, device: Device | None) -> Plan | None:
    """None if nothing fits the memory. With a `device`, each module keeps to `round-time`."""
    limit, fits_memory = costs.options.sharing.round_time, False
    for plans in (full_pass_plans(budget, size, costs), head_plans(budget, size, costs, device)):
        for made in plans:
            made, fits_memory = replace(made, gpu=costs.gpu), True
            if not device or longest(made, costs, device.kind) <= limit:
                return replace(made, kind=device.name if device else "")
    if device and (fits_memory or any(head_plans(budget, size, costs, None))):
        raise FadeError(
            f"round-time: on {budget}, a device of the kind {device.name!r} can train no layer in "
            f"{limit:g} seconds. Raise it, or lower local-steps, batch-size or attack-steps."
        )
    return None


def first_in_time(plans: Iterable[Plan], costs: Costs, device: Device) -> Plan:
    """Return the first of these plans that keeps to `round-time`, or the last one cut short."""
    limit = costs.options.sharing.round_time
    for made in plans:
        made = replace(made, kind=device.name)
        if longest(made, costs, device.kind) <= limit:
            return made

    def is_in_time(stage: tuple[Span, MemoryPlan]) -> bool:
        return seconds(made.own(costs), stage[0], dict([stage]), device.kind) <= limit

    first = dict(takewhile(is_in_time, made.memory_plan.items()))
    made = replace(made, memory_plan=first, stops_short=True)
    if made.is_exact or not made.trainable_modules(costs):
        raise FadeError(
            f"round-time: a device of the kind {device.name!r} cannot train the modules of "
            f"{made.budget} in {limit:g} seconds. Raise it, or give a budget in bytes."
        )
    return made


def _first_layers(
    budget: Budget, size: int, costs: Costs, savings: Savings, kind: Kind
) -> Plan | None:
    """A head spares a module the layers after it, so a slow device can still train early ones."""
    limit, last = costs.options.sharing.round_time, costs.whole.stop

    def in_time(span: Span) -> MemoryPlan | None:
        if seconds(costs, span, {span: PLAIN}, kind) > limit:
            return None
        plan = savings.fitting(costs, span, size)
        return plan if plan and seconds(costs, span, {span: plan}, kind) <= limit else None

    modules, start = dict[Span, MemoryPlan](), 0
    while start < last:
        spans = (Span(start, stop) for stop in range(last, start, -1))
        if not (found := next(((span, plan) for span in spans if (plan := in_time(span))), None)):
            break
        modules[found[0]], start = found[1], found[0].stop
    made = Plan(budget, size, modules, False, savings, stops_short=start < last)
    return made if made.trainable_modules(costs) else None


class Way(NamedTuple):
    name: str
    plan: Plan
    """Within the budget if it `fits`, and else at its least memory."""
    fits: bool


def ways(chosen: Plan, costs: Costs) -> list[Way]:
    """The one that was chosen, among those that it was chosen over."""
    if chosen.has_given_cut:
        return [Way(chosen.way, chosen, True)]
    budget, size, layers = chosen.budget, chosen.budget_bytes, costs.whole.stop

    def way(name: str) -> Way:
        own = costs_for(name, costs)

        def cuts() -> Iterable[Partition]:
            return (
                [(costs.whole,)] if name == "whole" else islice(most_even(layers, memory), 1, None)
            )

        for savings in savings_for(own):
            memory = savings.least_memory(own)
            if cut := next((cut for cut in cuts() if max(map(memory, cut)) <= size), None):
                fit = in_stages if own.is_staged else partial(fitted, cut)
                if made := fit(budget, size, own, savings):
                    return Way(name, made, fits=True)
        least = min(cuts(), key=lambda cut: max(map(memory, cut)))
        plans = {module: savings.least_plan(own, module) for module in least}
        made = Plan(budget, size, plans, own.is_exact, savings, in_turn=own.is_staged)
        return Way(name, made, fits=False)

    names = allowed_ways(costs.options) if layers > 1 else ["whole"]
    return [Way(name, chosen, True) if name == chosen.way else way(name) for name in names]


def reason(chosen: Plan, options: list[Way], costs: Costs, device: Device | None) -> str:
    """Why each more accurate way was passed over."""
    words = ["The budget gives the cut."] * chosen.has_given_cut
    for way in takewhile(lambda way: way.plan is not chosen, options):
        subject = SUBJECTS.get(way.name, way.name)
        if not way.fits:
            words.append(f"{subject} does not fit.")
        elif device and longest(way.plan, costs, device.kind) > costs.options.sharing.round_time:
            words.append(f"{subject} would take longer than round-time.")
        else:
            least = way.plan.savings.least_batch
            words.append(f"{subject} fits only if BatchNorm takes {least} images at a time.")
    return " ".join([*words, CONCLUSIONS[chosen.way]])
