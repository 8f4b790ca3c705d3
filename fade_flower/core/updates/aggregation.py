"""How updates combine. Each rule has a client half and a server half, both pure functions.

A new `Rule` is named in `rule_for`, and in `AGGREGATIONS` of `federation/settings/choices.py`.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from fade_flower.core.models.architecture import Tensors
from fade_flower.core.options.client import LEAST_FOR_A_MEDIAN, Sharing
from fade_flower.core.training.local import Trained
from fade_flower.core.training.methods import SHARED
from fade_flower.core.updates.sums import Sum, Sums, add_into

# So few that weighted float32 values of unlike size still add up in float64 without rounding.
WEIGHT_BITS = 16
# Of all clients together, so that sorting takes no more memory for a larger cohort.
SORTED_AT_ONCE = 2**22


@dataclass(frozen=True)
class Work:
    """Holds what the server knows of one client's update, without seeing it."""

    trainable: frozenset[str]
    samples: float
    """This is the number of samples, or the weight that the strategy chose."""
    effective_steps: float
    """FedNova's a."""


@dataclass(frozen=True)
class Updates:
    """Holds all that a round brought."""

    groups: Mapping[str, Sums]
    work: list[Work]

    def merged(self) -> Sums:
        sums: Sums = {}
        for _, group in sorted(self.groups.items()):
            add_into(sums, group)
        return sums


def by_samples(trained: Trained) -> Sums:
    """Return the client's terms of the sums, weighted by its samples.

    A method's shared tensors count the same from each client.
    """
    return {
        name: Sum.of(tensor, 1 if name.startswith(SHARED) else trained.samples)
        for name, tensor in trained.tensors.items()
    }


def equally(trained: Trained) -> Sums:
    return {name: Sum.of(tensor, 1) for name, tensor in trained.tensors.items()}


def weighted_means(current: Tensors, updates: Updates) -> Tensors:
    """Return new values for the tensors that someone trained, in the types that they had."""
    return {name: total.mean(current[name].dtype) for name, total in updates.merged().items()}


def by_samples_over_steps(trained: Trained) -> Sums:
    fraction, exponent = math.frexp(trained.samples / trained.effective_steps)
    weight = math.ldexp(round(fraction * 2**WEIGHT_BITS), exponent - WEIGHT_BITS)
    own = (pair for pair in trained.tensors.items() if pair[0] in trained.trainable)
    return by_samples(trained) | {name: Sum.of(tensor, weight) for name, tensor in own}


def normalised_means(current: Tensors, updates: Updates) -> Tensors:
    """Apply FedNova (Wang et al., 2020) to each tensor: `w += (sum p a) * sum p * delta / a`.

    The second sum is `sum p / a` times the step to the mean that is weighted by `p / a`.
    """
    changed = {}
    for name, total in updates.merged().items():
        if work := [each for each in updates.work if name in each.trainable]:
            samples = sum(each.samples for each in work)
            effective_steps = sum(each.samples * each.effective_steps for each in work) / samples
            inverse = sum(each.samples / each.effective_steps for each in work) / samples
            moved = (
                current[name].double().lerp(total.mean(torch.float64), effective_steps * inverse)
            )
            changed[name] = moved.to(current[name].dtype)
        else:
            changed[name] = total.mean(current[name].dtype)
    return changed


def trimmed_means(current: Tensors, updates: Updates, *, share: float) -> Tensors:
    """Return each value's mean over the clients that trained it, less `share` of them at each end.

    Unweighted, since a faulty client may claim any number of samples (Yin et al., 2018).
    """
    singles = defaultdict[str, list[Sum]](list)
    for group in updates.groups.values():
        for name, single in group.items():
            singles[name].append(single)
    return {name: _in_slices(each, share, current[name].dtype) for name, each in singles.items()}


def _in_slices(singles: list[Sum], share: float, dtype: torch.dtype) -> Tensor:
    first = singles[0].values
    if (count := math.ceil(len(singles) * first.numel() / SORTED_AT_ONCE)) <= 1:
        return _trimmed(singles, share, dtype)
    rows = math.ceil(len(first) / count)
    slices = (
        [Sum(each.values[at : at + rows], each.scale, each.weight) for each in singles]
        for at in range(0, len(first), rows)
    )
    return torch.cat([_trimmed(own, share, dtype) for own in slices])


def _trimmed(singles: list[Sum], share: float, dtype: torch.dtype) -> Tensor:
    count = len(singles)
    cut = min(math.ceil(round(share * count, 9)), (count - 1) // 2)
    in_order = torch.stack([single.mean(dtype) for single in singles]).sort(dim=0).values
    middle = in_order[cut : count - cut]
    return Sum(middle.sum(dim=0, dtype=torch.float64), 1, len(middle)).mean(dtype)


@dataclass(frozen=True)
class Rule:
    contribute: Callable[[Trained], Sums]
    """A node calls this for one client's terms of the sums."""
    combine: Callable[[Tensors, Updates], Tensors]
    """The server calls this for the tensors that change."""
    needs_singles: bool = False
    robust_from: int = 0
    """From this many updates of a layer on, it sets a faulty one aside. With 0, it never does."""


def rule_for(sharing: Sharing) -> Rule:
    if sharing.aggregation == "mean":
        return Rule(equally if sharing.is_private else by_samples, weighted_means)
    if sharing.aggregation == "fednova":
        return Rule(by_samples_over_steps, normalised_means)
    share = 0.5 if sharing.aggregation == "median" else sharing.trim_share
    combine = partial(trimmed_means, share=share)
    return Rule(by_samples, combine, needs_singles=True, robust_from=LEAST_FOR_A_MEDIAN)
