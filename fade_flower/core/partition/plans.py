"""What a budget comes to: a partition, with a memory plan for each of its modules."""

from dataclasses import dataclass, replace

from fade_flower.core.hardware import Gpu
from fade_flower.core.models.architecture import Span
from fade_flower.core.options.budgets import Budget, Bytes, MemoryOf, Modules, size_text
from fade_flower.core.partition.costs import Costs
from fade_flower.core.partition.cuts import Partition, fewest_that_fit
from fade_flower.core.partition.savings import BASIC, Savings
from fade_flower.core.training.memory_plan import PLAIN, MemoryPlan
from fade_flower.errors import FadeError

EVALUATION_BATCHES = (100, 50, 20, 10, 5, 2, 1)


@dataclass(frozen=True)
class Plan:
    budget: Budget
    budget_bytes: int
    memory_plan: dict[Span, MemoryPlan]
    is_exact: bool
    """Its modules take the whole model's loss, and have no heads."""
    savings: Savings = BASIC
    gpu: Gpu | None = None
    """That of the device which it is for."""
    kind: str = ""
    """That device's kind, if it was planned to keep to a time."""
    stops_short: bool = False
    """The time leaves no room for the model's last layers."""
    in_turn: bool = False
    """A client trains all the modules in each round, one after another."""

    @property
    def label(self) -> str:
        return f"{self.budget}, {self.kind}" if self.kind else str(self.budget)

    @property
    def sized_for(self) -> Gpu | None:
        """Only a budget in bytes goes by the hardware. `2-modules` means the same on any."""
        return self.gpu if isinstance(self.budget, Bytes) else None

    @property
    def has_given_cut(self) -> bool:
        """Whether the budget names the cut, where others leave it to the planner."""
        return not isinstance(self.budget, Bytes | MemoryOf) and self.budget != Modules(1)

    @property
    def limit(self) -> int:
        """The bytes to which its device holds a GPU, or 0."""
        return self.budget_bytes if self.sized_for else 0

    @property
    def modules(self) -> Partition:
        return tuple(self.memory_plan)

    def trainable_modules(self, costs: Costs) -> Partition:
        """Those that a client may be given: none that is all frozen."""
        return tuple(
            filter(costs.architecture.trains, [costs.whole] if self.in_turn else self.modules)
        )

    def stages(self, module: Span, costs: Costs) -> dict[Span, MemoryPlan]:
        """What a client trains, one after another, when it is given this module."""
        spans = filter(costs.architecture.trains, self.modules) if self.in_turn else [module]
        return {span: self.memory_plan[span] for span in spans}

    @property
    def is_whole(self) -> bool:
        return len(self.memory_plan) == 1 and not self.stops_short

    def own(self, costs: Costs) -> Costs:
        """As its modules were planned."""
        costs = costs.by_loss(is_exact=self.is_exact).on(self.sized_for)
        return costs.in_stages() if self.in_turn else costs

    def fit(self, module: Span, costs: Costs) -> MemoryPlan | None:
        """How this budget would hold a module that is not of its own partition."""
        return fitting(module, self.budget, self.budget_bytes, self.own(costs), self.savings)

    def evaluation(self, costs: Costs) -> tuple[int, MemoryPlan]:
        return plan_evaluation(self.budget_bytes, costs.on(self.sized_for))


def fitting(
    module: Span, budget: Budget, size: int, costs: Costs, savings: Savings = BASIC
) -> MemoryPlan | None:
    """The quickest memory plan that this kind of budget allows, and that keeps within its size."""
    if isinstance(budget, Bytes | MemoryOf) or costs.options.attack_on == "pixels":
        return savings.fitting(costs, module, size)
    plain = costs.best(module, PLAIN)
    return plain if costs.memory(module, plain) <= size else None


def fitted(
    modules: Partition, budget: Budget, size: int, costs: Costs, savings: Savings = BASIC
) -> Plan | None:
    fits = {each: fit for each in modules if (fit := fitting(each, budget, size, costs, savings))}
    made = Plan(budget, size, fits, costs.is_exact, savings, in_turn=costs.is_staged)
    return made if len(fits) == len(modules) else None


def in_fewest_modules(budget: Budget, size: int, costs: Costs, savings: Savings) -> Plan | None:
    return as_whole(budget, size, costs, savings) or in_modules(budget, size, costs, savings)


def as_whole(budget: Budget, size: int, costs: Costs, savings: Savings) -> Plan | None:
    plain = costs.best(costs.whole, PLAIN)
    if costs.memory(costs.whole, plain) <= size:
        return Plan(budget, size, {costs.whole: plain}, costs.is_exact, savings)
    fits = savings.least_memory(costs)(costs.whole) <= size
    return fitted((costs.whole,), budget, size, costs, savings) if fits else None


def in_modules(budget: Budget, size: int, costs: Costs, savings: Savings) -> Plan | None:
    """As few as fit, and at least two."""
    own, layers = savings.least_memory(costs), costs.whole.stop
    modules = fewest_that_fit(layers, lambda s: size + 1 if s == costs.whole else own(s), size)
    return fitted(modules, budget, size, costs, savings) if modules else None


def in_stages(budget: Budget, size: int, costs: Costs, savings: Savings) -> Plan | None:
    """All the modules in turn. Each shares the budget with the model and the others' heads."""
    if sum(layer.bytes + layer.changing_bytes for layer in costs.architecture.layers) > size:
        return None  # The model and the reply alone are too much, so no module need be traced.
    costs, room = costs.in_stages(), size
    while made := in_modules(budget, room, costs, savings):
        if (over := costs.memory_in_stages(made.stages(costs.whole, costs), None) - size) <= 0:
            return replace(made, budget_bytes=size)
        room -= over
    return None


def plan_evaluation(budget_bytes: int, costs: Costs) -> tuple[int, MemoryPlan]:
    """How many images at a time a client can attack through the whole model, and by what plan."""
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
