"""From budgets to partitions."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from itertools import combinations, islice, pairwise

from fade_flower.errors import FadeError, unknown_choice
from fade_flower.hardware import Gpu
from fade_flower.models.architecture import Span
from fade_flower.partition.costs import Costs
from fade_flower.partition.cuts import Partition, fewest_that_fit, least_budget, most_even
from fade_flower.settings.budgets import Budget, Bytes, Cuts, Modules, size_text
from fade_flower.training.memory_plan import MemoryPlan

log = logging.getLogger(__name__)

CHUNKS = (1, 2, 4, 8)
EVALUATION_BATCHES = (100, 50, 20, 10, 5, 2, 1)
AFTER_FAILURE = 0.8


@dataclass(frozen=True)
class Plan:
    budget: Budget
    budget_bytes: int
    memory_plan: dict[Span, MemoryPlan]
    gpu: Gpu | None = None
    """That of the device which it is for."""

    @property
    def sized_for(self) -> Gpu | None:
        """Only a budget in bytes goes by the hardware. `2-modules` means the same on any."""
        return self.gpu if isinstance(self.budget, Bytes) else None

    @property
    def limit(self) -> int:
        """The bytes to which its device holds a GPU, or 0."""
        return self.budget_bytes if self.sized_for else 0

    @property
    def modules(self) -> Partition:
        return tuple(self.memory_plan)

    def trainable_modules(self, costs: Costs) -> Partition:
        """Without those whose layers are all frozen."""
        return tuple(filter(costs.architecture.trains, self.memory_plan))

    @property
    def is_whole(self) -> bool:
        return len(self.memory_plan) == 1

    def fit(self, module: Span, costs: Costs) -> MemoryPlan | None:
        """How this budget would hold a module that is not of its own partition."""
        return fitting(module, self.budget, self.budget_bytes, costs.on(self.sized_for))

    def evaluation(self, costs: Costs) -> tuple[int, bool]:
        return plan_evaluation(self.budget_bytes, costs.on(self.sized_for))


def plan(budget: Budget, costs: Costs) -> Plan:
    """Only a budget in bytes, or an attack on pixels, makes clients trade time for memory."""
    if isinstance(budget, Bytes):
        return replace(_plan_for_bytes(budget, costs), gpu=costs.gpu)
    if costs.gpu:
        usual = plan(budget, costs.on(None))
        memory_plan = {module: costs.best(module, own) for module, own in usual.memory_plan.items()}
        return replace(usual, memory_plan=memory_plan, gpu=costs.gpu)
    plain = _memory_under(costs.on_features, [MemoryPlan()])
    modules = _even_cut(budget, costs) if isinstance(budget, Modules) else _named(budget, costs)
    if costs.is_exact:  # It runs every layer, so the budget gives the cut, and not the bytes.
        plain = _memory_under(costs, [MemoryPlan()])
    size = max(map(plain, modules))
    if made := _fitted(modules, budget, size, costs):
        return made
    # The prefix, which an attack on pixels keeps, has pushed a module over.
    if isinstance(budget, Modules):
        cuts = islice(most_even(costs.whole.stop, least_memory(costs)), budget.count - 1, None)
        if made := next(filter(None, (_fitted(cut, budget, size, costs) for cut in cuts)), None):
            return made
    raise FadeError(
        f"budgets: {budget} stands for {size_text(size)}, too little to attack the pixels through "
        "the prefix. Give a larger size in bytes, or set attack-on to 'features'."
    )


def _fitted(modules: Partition, budget: Budget, size: int, costs: Costs) -> Plan | None:
    fits = {module: fit for module in modules if (fit := fitting(module, budget, size, costs))}
    return Plan(budget, size, fits) if len(fits) == len(modules) else None


def _memory_under(costs: Costs, choices: list[MemoryPlan]) -> Callable[[Span], int]:
    return cache(lambda span: min(costs.memory(span, costs.best(span, t)) for t in choices))


def _quickest_first(costs: Costs) -> list[MemoryPlan]:
    # Pieces keep two samples or more: for one, torch switches to a hungrier convolution.
    counts = [count for count in CHUNKS if 2 * count <= costs.settings.batch_size]
    slicings = (
        (False,) if costs.is_second_order else (False, True)
    )  # Slices have no second derivative.
    return [MemoryPlan(count, sliced) for sliced in slicings for count in counts]


def least_memory(costs: Costs) -> Callable[[Span], int]:
    choices = _quickest_first(costs)
    return _memory_under(costs, [choices[0], choices[-1]])


def _even_cut(budget: Modules, costs: Costs) -> Partition:
    layers, memory = costs.whole.stop, _memory_under(costs.for_cuts, [MemoryPlan()])
    if budget.count > layers:
        raise FadeError(
            f"budgets: {costs.architecture.model} has {layers} layers, too few for {budget}. "
            f"Choose {Modules(layers)} or fewer."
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


def _plan_for_bytes(budget: Bytes, costs: Costs) -> Plan:
    if not costs.settings.fast_path:
        raise FadeError(f"fast-path: the reference update cannot keep to the budget {budget}.")
    plain = costs.best(costs.whole, MemoryPlan())
    if costs.memory(costs.whole, plain) <= budget.size:
        return Plan(budget, budget.size, {costs.whole: plain})
    modules = fewest_that_fit(costs.whole.stop, least_memory(costs), budget.size)
    if modules and (made := _fitted(modules, budget, budget.size, costs)):
        return made
    raise FadeError(_too_small(budget, costs))


def fitting(module: Span, budget: Budget, size: int, costs: Costs) -> MemoryPlan | None:
    """The quickest memory plan that this kind of budget allows, and that keep within its size."""
    may_trade = isinstance(budget, Bytes) or costs.settings.attack_on == "pixels"
    choices = _quickest_first(costs) if may_trade else [MemoryPlan()]
    options = (costs.best(module, memory_plan) for memory_plan in choices)
    return next((option for option in options if costs.memory(module, option) <= size), None)


def finer_budget(failed: Plan, used: int, costs: Costs) -> int | None:
    """For a client that could not hold a module of `used` bytes: less, and in more modules."""
    layers, memory = costs.whole.stop, least_memory(costs.on(failed.gpu))
    least = least_budget(layers, memory)
    had = failed.budget_bytes if failed.sized_for == failed.gpu else used
    if least >= had or not costs.settings.fast_path:
        return None
    size = int(AFTER_FAILURE * min(used, had))
    while (cut := fewest_that_fit(layers, memory, size)) and len(cut) <= len(failed.modules):
        size = max(map(memory, cut)) - 1
    return max(size, least)


def _too_small(budget: Bytes, costs: Costs) -> str:
    architecture, settings, layers = costs.architecture, costs.settings, costs.whole.stop
    memory = least_memory(costs)
    spans = [Span(*ends) for ends in combinations(range(layers + 1), 2)]
    needs = [min(memory(span) for span in spans if at in range(*span)) for at in range(layers)]
    hungriest = architecture.layers[needs.index(max(needs))].name

    remedy = "No batch-size would fit: the weights alone are too large. Choose a smaller model."
    if (batch := _largest_batch(budget.size, costs)) > 1:
        remedy = f"Or set batch-size to {batch}, which would fit."
    where = " on this GPU" if costs.gpu else ""
    return (
        f"budgets: no cut of {architecture.model} fits {budget}{where}. At batch-size "
        f"{settings.batch_size}, any module with layer {hungriest} needs "
        f"{size_text(max(needs))}. The least budget that works is "
        f"{size_text(least_budget(layers, memory))}. {remedy}"
    )


def _largest_batch(size: int, costs: Costs) -> int:
    """1 if none fits. Each batch size is traced anew, so try few, and on few layers."""
    layers, settings = costs.whole.stop, costs.settings

    @cache
    def memory_at(batch: int) -> Callable[[Span], int]:
        smaller = settings.model_copy(update={"batch_size": batch})
        return least_memory(Costs(costs.architecture, smaller).on(costs.gpu))

    def largest(need: Callable[[int], int], low: int) -> int:
        high = settings.batch_size
        if low >= high or need(low) > size:
            return low - 1
        while high - low > 1:  # Memory rises nearly in line with the batch.
            share = (size - need(low)) / (need(high) - need(low))
            guess = min(max(low + int(share * (high - low)), low + 1), high - 1)
            low, high = (guess, high) if need(guess) <= size else (low, guess)
        return low

    singles = (Span(at, at + 1) for at in range(layers))
    over = [span for span in singles if memory_at(settings.batch_size)(span) > size]
    rough = largest(lambda batch: max(map(memory_at(batch), over)), 2)
    return largest(lambda batch: least_budget(layers, memory_at(batch)), rough + 1)


def plan_evaluation(budget_bytes: int, costs: Costs) -> tuple[int, bool]:
    """How many images at a time a client can attack through the whole model, and if leanly."""
    for batch in EVALUATION_BATCHES:
        for sliced in (False, True):
            if (needed := costs.evaluation_memory(batch, sliced=sliced)) <= budget_bytes:
                return batch, sliced
    raise FadeError(
        f"budgets: in this run, clients evaluate the whole model. That needs "
        f"{size_text(needed)}, more than {size_text(budget_bytes)}."
    )


def check_cut_names(costs: Costs, plans: list[Plan]) -> None:
    used = sorted({module.start for made in plans for module in made.modules[1:]})
    for field in ("feature_epsilon", "feature_step_size", "head_decay"):
        key = field.replace("_", "-")
        for cut, _ in getattr(costs.settings, field).named:
            if _place_of(cut, costs, key) not in used:
                in_use = ", ".join(map(costs.architecture.cut_name, used)) or "none"
                log.warning("%s: no budget cuts after %s. The cuts are: %s", key, cut, in_use)
