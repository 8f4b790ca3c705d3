"""From budgets to partitions."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from itertools import combinations, islice, pairwise

from fade_flower.core.models.architecture import Span
from fade_flower.core.options.budgets import Budget, Bytes, Cuts, MemoryOf, Modules, size_text
from fade_flower.core.partition.choosing import choose, first_within
from fade_flower.core.partition.costs import Costs
from fade_flower.core.partition.cuts import Partition, fewest_that_fit, least_budget, most_even
from fade_flower.core.partition.limits import Limits
from fade_flower.core.partition.plans import Plan, Room
from fade_flower.core.partition.savings import BASIC, savings_for
from fade_flower.core.training.memory_plan import PLAIN
from fade_flower.core.training.ways import EXACT, HEADS, STREAMED
from fade_flower.errors import FadeError, unknown_choice

log = logging.getLogger(__name__)

AFTER_FAILURE = 0.8
NO_LIMITS = Limits()


def plan(budget: Budget, costs: Costs, limits: Limits = NO_LIMITS) -> Plan:
    """Return the modules of a budget, which gives either their cut or the memory that they have.

    `full`, `N-modules` and `cuts=` name a cut. Under `fade` and `fade-exact` they take no memory
    plan. Under `fade-auto` and `fade-plus` a client tries to stay within FADE's memory by a plan
    that leaves its update unchanged, and `fade-plus` may take another cut into as many modules.
    """
    if isinstance(budget, Bytes):
        return replace(_within(budget, budget.size, costs, limits), gpu=costs.gpu)
    if costs.gpu:
        usual = plan(budget, costs.on(None), limits)
        own = costs.under(usual.way)
        memory_plan = {module: own.best(module, each) for module, each in usual.memory_plan.items()}
        return replace(usual, memory_plan=memory_plan, gpu=costs.gpu)
    modules = _named(budget, costs) if isinstance(budget, Cuts) else _even_cut(budget, costs)
    if isinstance(budget, MemoryOf):
        return _within(budget, _plain_size(modules, costs.on_features), costs, limits)
    if not costs.options.chooses_loss:
        return _on_cut(modules, budget, costs)
    if budget == Modules(1):
        return _within(budget, _plain_size(modules, costs), costs, limits)
    ways = [way for way in (EXACT, HEADS) if way.is_allowed(costs.options)]
    plans = (_on_cut(modules, budget, costs.under(way)) for way in ways)
    return first_within(plans, costs, limits)


def _on_cut(modules: Partition, budget: Modules | Cuts, costs: Costs) -> Plan:
    """Plan these modules within FADE's bytes, if a memory plan that changes no update can."""
    options, room = costs.options, Room(budget, _plain_size(modules, costs.on_features), costs)

    def plans() -> Iterator[Plan | None]:
        if options.module_loss != "model":
            yield room.fitted(modules)
            # The other layers, which an attack on pixels runs, have pushed a module over.
            if isinstance(budget, Modules) and not costs.is_exact:
                cuts = most_even(costs.whole.stop, BASIC.least_memory(costs))
                yield room.fitted(next(islice(cuts, budget.count - 1, None)))
            if options.fast_path and not options.chooses_loss:
                yield replace(room, savings=savings_for(costs)[-1]).fitted(modules)
        if options.chooses_loss:
            least = max(map(BASIC.least_memory(costs), modules))
            yield replace(room, size=least).fitted(modules)
        yield replace(room, size=_plain_size(modules, costs)).fitted(modules)

    return next(filter(None, plans()))


def _plain_size(modules: Partition, costs: Costs) -> int:
    return max(map(_plain_memory(costs), modules))


def capped(dealt: Plan, memory: Budget | None, plan_for: Callable[[Budget], Plan]) -> Plan:
    """Return the plan that was dealt, or a smaller one for a device with only this `memory`."""
    if memory is None or (isinstance(memory, Bytes) and memory.size >= dealt.budget_bytes):
        return dealt
    return min(dealt, plan_for(memory), key=lambda each: each.budget_bytes)


def _plain_memory(costs: Costs) -> Callable[[Span], int]:
    return cache(lambda span: costs.memory(span, costs.best(span, PLAIN)))


def least_memory(costs: Costs) -> Callable[[Span], int]:
    """Return a function that gives a module's least memory, by any plan that the run allows."""
    return savings_for(costs)[-1].least_memory(costs)


def _leanest(costs: Costs) -> Costs:
    return costs.under(HEADS) if HEADS.is_allowed(costs.options) else costs


def least_size(costs: Costs) -> int:
    """Return the least budget that works."""
    ways = [costs, _leanest(costs)]
    sizes = [least_budget(costs.whole.stop, least_memory(each)) for each in dict.fromkeys(ways)]
    if costs.options.chooses_loss and STREAMED.suits(costs):
        least = STREAMED.least_plan(Room(Modules(1), 0, costs, savings_for(costs)[-1]))
        sizes.append(costs.under(STREAMED).memory(costs.whole, least))
    return min(sizes)


def _even_cut(budget: Modules | MemoryOf, costs: Costs) -> Partition:
    layers, memory = costs.whole.stop, _plain_memory(costs.for_cuts)
    if budget.count > layers:
        raise FadeError(
            f"budgets: {costs.architecture.model} has {layers} layers, too few for {budget}. "
            f"Choose {type(budget)(layers)} or fewer."
        )
    return next(islice(most_even(layers, memory), budget.count - 1, None))


def _named(budget: Cuts, costs: Costs) -> Partition:
    places = sorted({_place_of(cut, costs, "budgets") for cut in budget.names})
    return tuple(Span(*ends) for ends in pairwise([0, *places, costs.whole.stop]))


def _place_of(cut: str, costs: Costs, setting: str) -> int:
    cuts = [layer.name for layer in costs.architecture.layers[:-1]]
    if not cuts:
        raise FadeError(f"{setting}: {costs.architecture.model} is one layer, and has no cuts.")
    if cut not in cuts:
        raise FadeError(f"{setting}: the cut {unknown_choice(cut, cuts)}.")
    return cuts.index(cut) + 1


def _within(budget: Budget, size: int, costs: Costs, limits: Limits) -> Plan:
    if not costs.options.fast_path and budget != Modules(1):
        raise FadeError(f"fast-path: the reference update cannot keep to the budget {budget}.")
    if costs.options.chooses_loss:
        made = choose(budget, size, costs, limits)
    else:
        plans = (Room(budget, size, costs, each).in_fewest_modules() for each in savings_for(costs))
        made = next(filter(None, plans), None)
    if not made:
        raise FadeError(_too_small(budget, size, costs))
    return made


def finer_budget(failed: Plan, used: int, costs: Costs) -> int | None:
    """Return a smaller budget for a client that could not hold a module of `used` bytes.

    If need be, it leads to more modules. None means that there is no smaller one.
    """
    costs = costs.on(failed.gpu)
    least, had = least_size(costs), failed.budget_bytes if failed.sized_for == failed.gpu else used
    if least >= had or not costs.options.fast_path:
        return None
    size = int(AFTER_FAILURE * min(used, had))
    if savings_for(costs)[0] == BASIC:  # Those save little without another cut.
        layers, memory = costs.whole.stop, BASIC.least_memory(costs)
        while (cut := fewest_that_fit(layers, memory, size)) and len(cut) <= len(failed.modules):
            size = max(map(memory, cut)) - 1
    return max(size, least)


def _too_small(budget: Budget, size: int, costs: Costs) -> str:
    architecture, options, layers = costs.architecture, costs.options, costs.whole.stop
    memory = least_memory(_leanest(costs))
    spans = [Span(*ends) for ends in combinations(range(layers + 1), 2)]
    needs = [min(memory(span) for span in spans if at in range(*span)) for at in range(layers)]
    hungriest = architecture.layers[needs.index(max(needs))].name

    remedy = "No batch-size would fit: the weights alone are too large. Choose a smaller model."
    if costs.is_exact and architecture.choices.create:
        remedy = "Smaller images would take less, and so would freezing some weights."
    elif costs.is_exact:  # Its batch is in pieces already.
        remedy = f"A smaller {options.traits.size_setting} would take less"
        remedy += (
            ", and so would trainable = 'lora'." if architecture.choices.trainable == "all" else "."
        )
    elif (batch := _largest_batch(size, costs)) > 1:
        remedy = f"Or set batch-size to {batch}, which would fit."
        remedy += " The strategy fade-auto needs less." * architecture.has_batch_norm
    elif costs.needs and costs.needs.has_tensors:
        remedy = f"That counts the tensors of {options.objective}, so no batch-size would fit."
    where = " on this GPU" if costs.gpu else ""
    return (
        f"budgets: no cut of {architecture.model} fits {budget}{where}. At batch-size "
        f"{options.batch_size}, any module with layer {hungriest} needs "
        f"{size_text(max(needs))}. The least budget that works is "
        f"{size_text(least_size(costs))}. {remedy}"
    )


def _largest_batch(size: int, costs: Costs) -> int:
    """Return the largest batch that fits, or 1 if none does.

    Each batch size is traced anew, so try few, and on few layers.
    """
    layers, options = costs.whole.stop, costs.options

    @cache
    def memory_at(batch: int) -> Callable[[Span], int]:
        smaller = options.model_copy(update={"batch_size": batch})
        return least_memory(Costs(costs.architecture, smaller).on(costs.gpu))

    def largest(need: Callable[[int], int], low: int) -> int:
        high = options.batch_size
        if low >= high or need(low) > size:
            return low - 1
        while high - low > 1:  # Memory rises nearly in line with the batch.
            share = (size - need(low)) / (need(high) - need(low))
            guess = min(max(low + int(share * (high - low)), low + 1), high - 1)
            low, high = (guess, high) if need(guess) <= size else (low, guess)
        return low

    singles = (Span(at, at + 1) for at in range(layers))
    over = [span for span in singles if memory_at(options.batch_size)(span) > size]
    rough = largest(lambda batch: max(map(memory_at(batch), over)), 2)
    return largest(lambda batch: least_budget(layers, memory_at(batch)), rough + 1)


def check_cut_names(costs: Costs, plans: list[Plan]) -> None:
    used = sorted({module.start for made in plans for module in made.modules[1:]})
    for field in ("feature_epsilon", "feature_step_size", "head_decay"):
        key = field.replace("_", "-")
        for cut, _ in getattr(costs.options, field).named:
            if _place_of(cut, costs, key) not in used:
                in_use = ", ".join(map(costs.architecture.cut_name, used)) or "none"
                log.warning("%s: no budget cuts after %s. The cuts are: %s", key, cut, in_use)
