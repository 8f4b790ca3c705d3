"""A bound on how far one update can move the model, which honest updates do not reach.

Each layer and head of an update is measured by the L2 length of its change, and held against the
length that is usual for it. An update that is anywhere over `update-bound` times as long is
shortened. No other is touched, and nothing is kept between rounds.

Only devices are bounded, and never simulated clients. In 36 short honest runs the longest update
was 6.6 times the usual length, which is why the default bound is 20.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from functools import cached_property
from statistics import median_low
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from fade_flower.core.models.architecture import Part, Tensors
from fade_flower.core.training.job import Job
from fade_flower.core.training.methods import SHARED
from fade_flower.core.training.optimisers import LEAST_SIZE
from fade_flower.core.updates.sums import Sum, Sums, is_variance

Kind = Literal["weights", "statistics", "counters", "values"]
Key = tuple[str, Kind]
"""A part's name, and which of its tensors. Each kind has units of its own."""

BOUNDED = "bounded_clients"
"""Under this key, a round's metrics list the clients whose updates were shortened."""

# What a step is taken to do where the other clients show less. These are generous: the L2 length
# of a layer's gradient, the share of their size by which statistics move, and a counter's rise.
GRADIENT, STATISTICS_SHARE, COUNTS = 5, 0.03, 100
# A client that is alone on a layer has nobody to vouch for a steep gradient.
LEEWAY_ALONE = 100


@dataclass(frozen=True)
class Single:
    """Holds one client's update, as the server has opened it."""

    job: Job
    steps: int
    parts: Sequence[Part]
    sums: Sums
    starts: Tensors
    """What the client was sent."""
    changes: Set[str] = frozenset()
    """The tensors that came as their change from the start."""

    @cached_property
    def effective_steps(self) -> float:
        return max(1, self.job.recipe.effective_steps(self.steps))


class Excess(NamedTuple):
    """Says where an update is furthest from the usual length, and how many times as long it is."""

    times: float
    part: str
    kind: Kind


class _Measure(NamedTuple):
    length: float
    size: float
    """The length of the tensors themselves. Unless others go further, no change is usual beyond."""
    values: int


class _Typical(NamedTuple):
    """Holds the lower medians over the clients that trained a part, which one cannot raise."""

    clients: int
    length: float
    length_a_step: float


def bound(singles: Sequence[Single], limit: float, robust_from: int = 0) -> dict[int, Excess]:
    """Shorten the updates that pass the limit, in their `sums`. Return each client's excess.

    A part with `robust_from` updates or more is left to the rule, which sets outliers aside and
    would find a shortened one harder to tell.
    """
    measures = [{key: _measure(each, key, names) for key, names in _keys(each)} for each in singles]
    seen = defaultdict[Key, list[tuple[float, int]]](list)
    for single, own in zip(singles, measures, strict=True):
        for key, measure in own.items():
            seen[key].append((measure.length, single.steps))
    typical = {
        key: _Typical(
            len(pairs), median_low(a for a, _ in pairs), median_low(a / n for a, n in pairs)
        )
        for key, pairs in seen.items()
        if not 0 < robust_from <= len(pairs)
    }
    excesses = {}
    for single, own in zip(singles, measures, strict=True):
        judged = {key: measure for key, measure in own.items() if key in typical}
        each = (
            Excess(m.length / _usual(single, k[1], m, typical[k]), *k) for k, m in judged.items()
        )
        excesses[single.job.client] = excess = max(each, default=Excess(0, "", "weights"))
        if excess.times > limit:
            _shorten(single, judged, typical)
    return excesses


def _keys(single: Single) -> Iterator[tuple[Key, list[str]]]:
    for part in single.parts:
        names = defaultdict[Kind, list[str]](list)
        for name in (name for name in part.blanks if name in single.sums):
            if name.startswith(SHARED):
                names["values"].append(name)
            elif part.blanks[name].is_floating_point():
                names["weights" if name in part.trainable else "statistics"].append(name)
            else:
                names["counters"].append(name)
        yield from (((part.name, kind), own) for kind, own in names.items())


def _ends(single: Single, name: str) -> tuple[Tensor, Tensor]:
    """Return a tensor's start and its change. A variance counts by its root, as a mean does."""
    start, sent = single.starts[name].double(), single.sums[name]
    end = sent.total().div_(sent.weight)
    if name in single.changes:
        end.add_(start)
    if is_variance(name):
        start, end = start.clamp(min=0).sqrt(), end.clamp(min=0).sqrt()
    return start, end.sub_(start)


def _measure(single: Single, key: Key, names: list[str]) -> _Measure:
    lengths = [[float(each.norm()) for each in _ends(single, name)] for name in names]
    size, length = (math.hypot(*each) for each in zip(*lengths, strict=True))
    values = max(1, sum(single.starts[name].numel() for name in names))
    # Weights may start at zero, and statistics near it.
    least = LEAST_SIZE if key[1] == "weights" else 1
    return _Measure(length, max(size, least * math.sqrt(values), 1), values)


def _reach(single: Single, kind: Kind, measure: _Measure, leeway: float) -> float:
    """Return how far the job's steps may be expected to go, without a look at any update."""
    job, recipe, steps = single.job, single.job.recipe, single.steps
    if kind == "values":  # A method's own, whose scale only the other clients show.
        return leeway
    if kind == "counters":
        return measure.size + COUNTS * steps * math.sqrt(measure.values)
    if job.calibrates or job.has_own_model:  # Its tensors are not steps from those that were sent.
        return measure.size
    if kind == "statistics":
        return measure.size * min(1, leeway * STATISTICS_SHARE * steps)
    if recipe.optimiser == "sgd":
        gradient = min(leeway * GRADIENT, recipe.gradient_clip or math.inf)
        decay = max(recipe.weight_decay, 2 * (recipe.head_decay or 0)) * measure.size
        far = (gradient + decay) * single.effective_steps
    else:  # A step of Adam moves each value by about the rate.
        is_relative = recipe.optimiser == "relative-adamw"
        far = steps * (measure.size if is_relative else math.sqrt(measure.values))
    return min(measure.size, far * recipe.learning_rate * max(1, recipe.classifier_rate))


def _usual(single: Single, kind: Kind, measure: _Measure, typical: _Typical) -> float:
    # Under so small a length, float32's rounding of the weights would count as a change.
    rounding = measure.size * torch.finfo(torch.float32).eps
    if typical.clients == 1:
        return max(rounding, _reach(single, kind, measure, LEEWAY_ALONE))
    for_its_steps = min(measure.size, typical.length_a_step * single.steps)
    return max(rounding, typical.length, for_its_steps, _reach(single, kind, measure, 1))


def _shorten(
    single: Single, measures: Mapping[Key, _Measure], typical: Mapping[Key, _Typical]
) -> None:
    """Cut each part down to the typical length, since at the limit it would still do harm."""
    for key, names in _keys(single):
        if (measure := measures.get(key)) is None:
            continue
        alone = typical[key].clients == 1
        wanted = _reach(single, key[1], measure, 1 / GRADIENT) if alone else typical[key].length
        for name in names if measure.length > wanted else ():
            start, change = _ends(single, name)
            end = change.mul_(wanted / measure.length).add_(start)
            if is_variance(name):
                end.square_()
            if name in single.changes:
                end.sub_(single.starts[name])
            shorter = Sum.of(end, 1).mean(single.starts[name].dtype)
            single.sums[name] = Sum.of(shorter, single.sums[name].weight)
