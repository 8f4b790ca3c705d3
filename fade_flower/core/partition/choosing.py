"""How `fade-auto` trains within a budget: the most accurate way that fits, and in time."""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import takewhile
from typing import NamedTuple, Protocol

from fade_flower.core.models.architecture import Span
from fade_flower.core.options.budgets import Budget
from fade_flower.core.partition.costs import Costs
from fade_flower.core.partition.cuts import most_even
from fade_flower.core.partition.plans import Plan, Room
from fade_flower.core.partition.savings import savings_for, work
from fade_flower.core.training.job import Job
from fade_flower.core.training.memory_plan import PLAIN, MemoryPlan
from fade_flower.core.training.recipe import costliest_round, recipe
from fade_flower.core.training.ways import HEADS, WAYS, WHOLE_MODEL
from fade_flower.core.training.ways.way import Way
from fade_flower.core.updates.traffic import traffic
from fade_flower.errors import FadeError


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


def allowed_ways(costs: Costs) -> list[Way]:
    return [way for way in WAYS.values() if way.is_allowed(costs.options)]


def typical_job(costs: Costs, span: Span, memory_plan: MemoryPlan) -> Job:
    usual = recipe(costs.options, costliest_round(costs.options))
    shape = costs.features[span.stop].shape
    return Job(
        0, 1, span, shape, usual, memory_plan, "", way_name=costs.way.name, needs=costs.needs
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


def full_pass_plans(budget: Budget, size: int, costs: Costs) -> Iterator[Plan]:
    """The ways in which a client runs every layer, at the largest micro-batch first."""
    ways = [way for way in allowed_ways(costs) if way not in (WHOLE_MODEL, HEADS)]
    for savings in savings_for(costs):
        if whole := WHOLE_MODEL.plan(room := Room(budget, size, costs, savings)):
            yield whole
        else:
            yield from filter(None, (way.plan(room) for way in ways))


def head_plans(budget: Budget, size: int, costs: Costs, device: Device | None) -> Iterator[Plan]:
    for savings in savings_for(costs) if HEADS.is_allowed(costs.options) else ():
        room = Room(budget, size, costs, savings).under(HEADS)
        made = _first_layers(room, device.kind) if device else room.in_fewest_modules()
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
    if not made.way.has_heads or not made.trainable_modules(costs):
        raise FadeError(
            f"round-time: a device of the kind {device.name!r} cannot train the modules of "
            f"{made.budget} in {limit:g} seconds. Raise it, or give a budget in bytes."
        )
    return made


def _first_layers(room: Room, kind: Kind) -> Plan | None:
    """A head spares a module the layers after it, so a slow device can still train early ones."""
    costs = room.costs
    limit, last = costs.options.sharing.round_time, costs.whole.stop

    def in_time(span: Span) -> MemoryPlan | None:
        if seconds(costs, span, {span: PLAIN}, kind) > limit:
            return None
        plan = room.savings.fitting(costs, span, room.size)
        return plan if plan and seconds(costs, span, {span: plan}, kind) <= limit else None

    modules, start = dict[Span, MemoryPlan](), 0
    while start < last:
        spans = (Span(start, stop) for stop in range(last, start, -1))
        if not (found := next(((span, plan) for span in spans if (plan := in_time(span))), None)):
            break
        modules[found[0]], start = found[1], found[0].stop
    made = replace(room.plan(modules), stops_short=start < last)
    return made if made.trainable_modules(costs) else None


class Option(NamedTuple):
    way: Way
    plan: Plan
    """Within the budget if it `fits`, and else at its least memory."""
    fits: bool


def options_beside(chosen: Plan, costs: Costs) -> list[Option]:
    """Return the way that was chosen, among those that it was chosen over."""
    budget, size, layers = chosen.budget, chosen.budget_bytes, costs.whole.stop

    def option(way: Way) -> Option:
        if way is chosen.shown_way:
            return Option(way, chosen, fits=True)
        own = costs.under(way)
        for savings in savings_for(own):
            room, memory = Room(budget, size, own, savings), savings.least_memory(own)
            cuts = way.cuts(most_even(layers, memory))
            cut = next((each for each in cuts if max(map(memory, each)) <= size), None)
            if made := cut and way.near(cut, room):
                return Option(way, made, fits=True)
        least = min(way.cuts(most_even(layers, memory)), key=lambda cut: max(map(memory, cut)))
        plans = {module: savings.least_plan(own, module) for module in least}
        return Option(way, room.plan(plans), fits=False)

    has_choice = layers > 1 and not chosen.has_given_cut
    return list(map(option, allowed_ways(costs) if has_choice else [chosen.shown_way]))


def reason(chosen: Plan, options: list[Option], costs: Costs, device: Device | None) -> str:
    """Say why each more accurate way was passed over."""
    words = ["The budget gives the cut."] * chosen.has_given_cut
    for way, plan, fits in takewhile(lambda option: option.plan is not chosen, options):
        subject = way.subject or way.name
        if not fits:
            words.append(f"{subject} does not fit.")
        elif device and longest(plan, costs, device.kind) > costs.options.sharing.round_time:
            words.append(f"{subject} would take longer than round-time.")
        else:
            least = plan.savings.least_batch
            words.append(f"{subject} fits only if BatchNorm takes {least} images at a time.")
    if (way := chosen.shown_way) is WHOLE_MODEL:
        return " ".join(
            [*words, "The whole model fits, and training it whole is the most accurate."]
        )
    return " ".join([*words, f"So each client trains {way.trains}."])
