"""The ways in which a client can train within a budget. Each says what it needs and costs."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import islice

from fade_flower.core.models.architecture import Span
from fade_flower.core.options.budgets import Budget
from fade_flower.core.options.client import ClientOptions
from fade_flower.core.partition.costs import Costs
from fade_flower.core.partition.cuts import Partition, most_even
from fade_flower.core.partition.plans import Plan, as_whole, fitted, in_modules, in_stages
from fade_flower.core.partition.savings import Savings


def may_use_heads(options: ClientOptions) -> bool:
    """Sums that are noised or masked are laid out for one kind of module."""
    return options.module_loss == "head" or (
        options.chooses_loss and not options.sharing.sends_changes
    )


@dataclass(frozen=True)
class Way:
    """A client trains one module in a round. Subclasses train more."""

    name: str
    trains: str
    """What a client trains in a round, in words."""
    has_heads: bool = False
    subject: str = ""
    """What a sentence calls it, if not by its name."""

    def is_allowed(self, options: ClientOptions) -> bool:
        return not self.has_heads or may_use_heads(options)

    def costs(self, costs: Costs) -> Costs:
        return costs.by_loss(is_exact=not self.has_heads)

    def plan(self, budget: Budget, size: int, costs: Costs, savings: Savings) -> Plan | None:
        """Return the plan with the fewest modules that fit these bytes, if any do."""
        return in_modules(budget, size, self.costs(costs), savings)

    def cuts(self, layers: int, memory: Callable[[Span], int]) -> Iterable[Partition]:
        """Return the partitions that it could train, the coarsest first."""
        return islice(most_even(layers, memory), 1, None)

    def near(
        self, cut: Partition, budget: Budget, size: int, costs: Costs, savings: Savings
    ) -> Plan | None:
        """Return a plan, given a cut whose modules each fit."""
        return fitted(cut, budget, size, self.costs(costs), savings)


class Whole(Way):
    def plan(self, budget: Budget, size: int, costs: Costs, savings: Savings) -> Plan | None:
        return as_whole(budget, size, costs, savings)

    def cuts(self, layers: int, memory: Callable[[Span], int]) -> Iterable[Partition]:
        return [(Span(0, layers),)]


class InTurn(Way):
    def is_allowed(self, options: ClientOptions) -> bool:
        """A private sum counts on one module a client, and measured norms on one pass before it."""
        is_plain = not options.sharing.sends_changes and options.sharing.norms == "mean"
        return is_plain and super().is_allowed(options)

    def costs(self, costs: Costs) -> Costs:
        return super().costs(costs).in_stages()

    def plan(self, budget: Budget, size: int, costs: Costs, savings: Savings) -> Plan | None:
        return in_stages(budget, size, self.costs(costs), savings)

    def near(
        self, cut: Partition, budget: Budget, size: int, costs: Costs, savings: Savings
    ) -> Plan | None:
        return self.plan(budget, size, costs, savings)  # The stages together may need a finer one.


WAYS = WHOLE_MODEL, EXACT_IN_TURN, HEADS_IN_TURN, EXACT, HEADS = (
    Whole("whole", "the whole model", subject="The whole model"),
    InTurn(
        "in-turn",
        "all the modules, one at a time, by the whole model's loss",
        subject="Training its modules in turn",
    ),
    InTurn("fedepth", "all the modules, one at a time, each against a head", has_heads=True),
    Way("fade-exact", "one module, by the whole model's loss"),
    Way("fade-plus", "one module against a head, which spares it the rest", has_heads=True),
)
"""From the most accurate down."""


def way_of(plan: Plan) -> Way:
    if plan.in_turn:
        return EXACT_IN_TURN if plan.is_exact else HEADS_IN_TURN
    if plan.is_whole:
        return WHOLE_MODEL
    return EXACT if plan.is_exact else HEADS


def allowed_ways(options: ClientOptions) -> list[Way]:
    return [way for way in WAYS if way.is_allowed(options)]
