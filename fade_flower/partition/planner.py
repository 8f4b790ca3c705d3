"""From budgets to partitions, and from clients to budgets."""

from dataclasses import dataclass
from functools import cache
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from fade_flower.errors import FadeError, unknown_choice
from fade_flower.partition.costs import Costs
from fade_flower.partition.cuts import Partition, most_even
from fade_flower.seeds import rng
from fade_flower.settings import Settings
from fade_flower.settings.budgets import Budget


@dataclass(frozen=True)
class Plan:
    budget: Budget
    modules: Partition


def plan(budget: Budget, costs: Costs) -> Plan:
    layers = len(costs.architecture.layers)
    if budget.count > layers:
        raise FadeError(
            f"budgets: {costs.architecture.model} has {layers} layers, too few for {budget}. "
            f"Choose {layers}-modules or fewer."
        )
    return Plan(
        budget, next(islice(most_even(layers, cache(costs.memory)), budget.count - 1, None))
    )


def check_cut_names(costs: Costs) -> None:
    cuts = [layer.name for layer in costs.architecture.layers[:-1]]
    for key in ("feature_epsilon", "feature_step_size", "head_decay"):
        for cut, _ in getattr(costs.settings, key).named:
            if cut not in cuts:
                raise FadeError(f"{key.replace('_', '-')}: the cut {unknown_choice(cut, cuts)}.")


def deal_budgets(settings: Settings) -> NDArray[np.int64]:
    """For each client, the place of its budget in `budgets`. Shares round to whole clients."""
    shares = np.array([share for share, _ in settings.budgets.shares])
    edges = np.round(np.cumsum(shares) / shares.sum() * settings.num_clients)
    ranks = rng(settings.seed, "budgets").permutation(settings.num_clients)
    return np.searchsorted(edges, ranks, side="right")
