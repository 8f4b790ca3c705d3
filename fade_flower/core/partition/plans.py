"""What a budget comes to: a partition, with a memory plan for each of its modules."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cache

from fade_flower.core.hardware import Gpu
from fade_flower.core.models.architecture import Span
from fade_flower.core.options.budgets import Budget, Bytes, MemoryOf, Modules, size_text
from fade_flower.core.partition.costs import Costs
from fade_flower.core.partition.cuts import Partition, fewest_that_fit, most_even
from fade_flower.core.partition.savings import BASIC, Savings
from fade_flower.core.training.memory_plan import PLAIN, MemoryPlan
from fade_flower.core.training.ways import WHOLE_MODEL
from fade_flower.core.training.ways.way import Stages, Way
from fade_flower.errors import FadeError

EVALUATION_BATCHES = (100, 50, 20, 10, 5, 2, 1)


@dataclass(frozen=True)
class Plan:
    budget: Budget
    budget_bytes: int
    memory_plan: dict[Span, MemoryPlan]
    way: Way
    savings: Savings = BASIC
    gpu: Gpu | None = None
    """This is the GPU of the device that the plan is for."""
    kind: str = ""
    """This is that device's kind, if the plan is to keep to a time."""
    stops_short: bool = False
    """The time leaves no room for the model's last layers."""

    @property
    def label(self) -> str:
        return f"{self.budget}, {self.kind}" if self.kind else str(self.budget)

    @property
    def sized_for(self) -> Gpu | None:
        """Return the GPU that the budget was planned for, if any.

        Only a budget in bytes goes by the hardware. `2-modules` means the same on any.
        """
        return self.gpu if isinstance(self.budget, Bytes) else None

    @property
    def has_given_cut(self) -> bool:
        """Return whether the budget names the cut, where others leave it to the planner."""
        return not isinstance(self.budget, Bytes | MemoryOf) and self.budget != Modules(1)

    @property
    def limit(self) -> int:
        """Return the bytes to which its device holds a GPU, or 0."""
        return self.budget_bytes if self.sized_for else 0

    @property
    def modules(self) -> Partition:
        return tuple(self.memory_plan)

    def trainable_modules(self, costs: Costs) -> Partition:
        """Return the modules that a client may be given: those that are not all frozen."""
        modules = [costs.whole] if self.way.trains_all else self.modules
        return tuple(filter(costs.architecture.trains, modules))

    def stages(self, module: Span, costs: Costs) -> Stages:
        """Return what a client trains, one after another, when it is given this module."""
        return self.way.stages(self, module, costs.architecture)

    @property
    def is_whole(self) -> bool:
        return len(self.memory_plan) == 1 and not self.stops_short

    @property
    def shown_way(self) -> Way:
        return WHOLE_MODEL if self.is_whole and self.way.is_like_whole else self.way

    def own(self, costs: Costs) -> Costs:
        """Return the costs by which this plan's modules were planned."""
        return costs.under(self.way).on(self.sized_for)

    def fit(self, module: Span, costs: Costs) -> MemoryPlan | None:
        """Return how this budget would hold a module that is not of its own partition."""
        return Room(self.budget, self.budget_bytes, self.own(costs), self.savings).fitting(module)

    @property
    def saves(self) -> bool:
        """Return whether any module trades time for memory."""
        return set(self.memory_plan.values()) != {PLAIN}

    def evaluation(self, costs: Costs) -> tuple[int, MemoryPlan]:
        return plan_evaluation(self.budget_bytes, costs.on(self.sized_for))


@dataclass(frozen=True)
class Room:
    """Holds a budget's bytes, and the costs and savings by which modules are fitted to them."""

    budget: Budget
    size: int
    costs: Costs
    savings: Savings = BASIC

    def under(self, way: Way) -> "Room":
        return replace(self, costs=self.costs.under(way))

    def plan(self, modules: dict[Span, MemoryPlan]) -> Plan:
        return Plan(self.budget, self.size, modules, self.costs.way, self.savings)

    def fitting(self, module: Span) -> MemoryPlan | None:
        """Return the quickest memory plan that this kind of budget allows, and that fits."""
        costs = self.costs
        if isinstance(self.budget, Bytes | MemoryOf) or costs.options.attack_on == "pixels":
            return self.savings.fitting(costs, module, self.size)
        plain = costs.best(module, PLAIN)
        return plain if costs.memory(module, plain) <= self.size else None

    def fitted(self, modules: Partition) -> Plan | None:
        fits = {each: fit for each in modules if (fit := self.fitting(each))}
        return self.plan(fits) if len(fits) == len(modules) else None

    def as_whole(self) -> Plan | None:
        costs, whole = self.costs, self.costs.whole
        if costs.memory(whole, plain := costs.best(whole, PLAIN)) <= self.size:
            return self.plan({whole: plain})
        fits = self.savings.least_memory(costs)(whole) <= self.size
        return self.fitted((whole,)) if fits else None

    def in_modules(self, is_allowed: Callable[[Span], bool] = lambda _: True) -> Plan | None:
        """Return as few as fit, and at least two."""
        own, whole, size = self.savings.least_memory(self.costs), self.costs.whole, self.size
        need = cache(lambda span: own(span) if span != whole and is_allowed(span) else size + 1)
        modules = fewest_that_fit(whole.stop, need, size)
        return self.fitted(modules) if modules else None

    def leanest(self, among: Callable[[Iterable[Partition]], Iterable[Partition]]) -> Plan:
        """Return the plan with the least memory, among some of the most even cuts."""
        memory = self.savings.least_memory(self.costs)
        cuts = among(most_even(self.costs.whole.stop, memory))
        least = min(cuts, key=lambda cut: max(map(memory, cut)))
        return self.plan({module: self.savings.least_plan(self.costs, module) for module in least})

    def in_fewest_modules(self) -> Plan | None:
        return self.as_whole() or self.in_modules()


def plan_evaluation(budget_bytes: int, costs: Costs) -> tuple[int, MemoryPlan]:
    """Return how many images a client can attack at once in the whole model, and by what plan."""
    groups = [[PLAIN, MemoryPlan(sliced=True)]]
    if costs.options.sharing.norms == "mean":  # Otherwise a client first makes a model of its own.
        disk = MemoryPlan(frozen_weights="disk")
        groups += [[disk], [replace(disk, recomputed=costs.whole.stop - 1, recomputes_attack=True)]]
    options = [(batch, plan) for plans in groups for batch in EVALUATION_BATCHES for plan in plans]
    for option in options:
        if costs.evaluation_memory(*option) <= budget_bytes:
            return option
    needed = min(costs.evaluation_memory(*option) for option in options)
    raise FadeError(
        f"budgets: in this run, clients evaluate the whole model. That needs "
        f"{size_text(needed)}, more than {size_text(budget_bytes)}."
    )
