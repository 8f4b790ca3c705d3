"""How `fade-auto` trains within a budget: the whole model, unless a limit calls for modules."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import NamedTuple

from fade_flower.core.models.architecture import Span
from fade_flower.core.options.budgets import Budget
from fade_flower.core.partition.costs import Costs
from fade_flower.core.partition.limits import Limit, Limits
from fade_flower.core.partition.plans import Plan, Room
from fade_flower.core.partition.savings import savings_for
from fade_flower.core.training.memory_plan import PLAIN, MemoryPlan
from fade_flower.core.training.ways import CHOICES, EXACT, HEADS, STREAMED, WHOLE_MODEL
from fade_flower.core.training.ways.way import Way
from fade_flower.errors import FadeError


def _plans(budget: Budget, size: int, costs: Costs, limits: Limits) -> Iterator[Plan | None]:
    """Yield from the most accurate down, and for each way the largest micro-batch first."""
    rooms = [Room(budget, size, costs, savings) for savings in savings_for(costs)]
    for room in rooms:
        yield WHOLE_MODEL.plan(room)
        yield STREAMED.plan(room)
    for room in rooms:
        yield EXACT.plan(room)
        if costs.options.sharing.round_traffic:  # A finer cut uploads less.
            yield room.in_modules(partial(limits.allows_traffic, costs))
    for room in rooms if HEADS.is_allowed(costs.options) else ():
        if not limits.device:
            yield room.under(HEADS).in_fewest_modules()
        yield _first_layers(room.under(HEADS), limits)


def choose(budget: Budget, size: int, costs: Costs, limits: Limits) -> Plan | None:
    """Return None if nothing fits the memory, and raise FadeError if another limit is why."""
    broken: Limit | None = None
    for made in filter(None, _plans(budget, size, costs, limits)):
        made = replace(made, gpu=costs.gpu, kind=limits.device.name if limits.device else "")
        if not (broken := limits.broken_by(made, costs)):
            return made
    if not broken and limits.device and any(_plans(budget, size, costs, Limits())):
        broken = "round-time"
    if broken:
        raise FadeError(limits.refusal(broken, costs, budget, "no layer"))
    return None


def first_within(plans: Iterable[Plan], costs: Costs, limits: Limits) -> Plan:
    """Return the first of these plans that keeps to the limits, or the last one cut short."""
    for made in plans:
        made = replace(made, kind=limits.device.name if limits.device else "")
        if not (broken := limits.broken_by(made, costs)):
            return made

    def is_within(module: tuple[Span, MemoryPlan]) -> bool:
        return not limits.broken_by_module(made.own(costs), *module)

    first = dict(takewhile(is_within, made.memory_plan.items()))
    made = replace(made, memory_plan=first, stops_short=True)
    if not made.way.has_heads or not made.trainable_modules(costs):
        assert broken
        raise FadeError(limits.refusal(broken, costs, made.budget, "none of these modules"))
    return made


def _first_layers(room: Room, limits: Limits) -> Plan | None:
    """Return a plan that trains only as many of the first layers as the limits allow.

    A head spares a module the layers after it, so a slow device can still train early ones.
    """
    costs, last = room.costs, room.costs.whole.stop

    def within(span: Span) -> MemoryPlan | None:
        if limits.broken_by_module(costs, span, PLAIN):
            return None
        plan = room.savings.fitting(costs, span, room.size)
        return plan if plan and not limits.broken_by_module(costs, span, plan) else None

    if not (limits.device or limits.disk or costs.options.sharing.round_traffic):
        return None
    modules, start = dict[Span, MemoryPlan](), 0
    while start < last:
        spans = (Span(start, stop) for stop in range(last, start, -1))
        if not (found := next(((span, plan) for span in spans if (plan := within(span))), None)):
            break
        modules[found[0]], start = found[1], found[0].stop
    made = replace(room.plan(modules), stops_short=start < last)
    # Too little memory for the last layers is for the user to hear of.
    is_usable = limits.device or start == last or room.in_fewest_modules()
    return made if made.trainable_modules(costs) and is_usable else None


class Option(NamedTuple):
    way: Way
    plan: Plan
    """The plan is within the budget if it `fits`, and otherwise has its least memory."""
    fits: bool


def options_beside(chosen: Plan, costs: Costs, *, stop_at_chosen: bool = False) -> list[Option]:
    """Return the way that was chosen, among those that it was chosen over."""

    def option(way: Way) -> Option:
        if way is chosen.shown_way:
            return Option(way, chosen, fits=True)
        own = costs.under(way).on(chosen.sized_for)
        for savings in savings_for(own):
            if made := way.plan(room := Room(chosen.budget, chosen.budget_bytes, own, savings)):
                return Option(way, made, fits=True)
        return Option(way, way.least(room), fits=False)

    has_choice = costs.whole.stop > 1 and not chosen.has_given_cut
    ways = [way for way in CHOICES if way.is_allowed(costs.options)] * has_choice
    ways = [way for way in ways if way is not STREAMED or STREAMED.suits(costs)]
    ways = ways or [chosen.shown_way]
    return list(map(option, ways[: ways.index(chosen.shown_way) + 1] if stop_at_chosen else ways))


def reason(chosen: Plan, options: list[Option], costs: Costs, limits: Limits) -> str:
    """Say why each more accurate way was passed over."""
    words = ["The budget gives the cut."] * chosen.has_given_cut
    for way, plan, fits in takewhile(lambda option: option.plan is not chosen, options):
        subject = way.subject or way.name
        if not fits:
            words.append(f"{subject} does not fit in memory.")
        elif broken := limits.broken_by(plan, costs):
            words.append(f"{subject} {limits.excess(broken)}.")
        else:
            least = plan.savings.least_batch
            words.append(f"{subject} fits only if BatchNorm takes {least} images at a time.")
    if (way := chosen.shown_way) is WHOLE_MODEL:
        verb = "fits" + " with savings" * chosen.saves
        words.append(f"The whole model {verb}, and training it whole is the most accurate.")
        return " ".join(words)
    return " ".join([*words, f"So each client trains {way.trains}."])
