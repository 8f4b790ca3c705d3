"""The memory plans that a module may take, and which of them is the quickest."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import product

from fade_flower.core.models.architecture import Span
from fade_flower.core.partition.costs import Costs
from fade_flower.core.training.memory_plan import PLAIN, FrozenWeights, MemoryPlan

CHUNKS = (1, 2, 4, 8)
# The least pieces for BatchNorm, from the most accurate down. `docs/memory.md` measures them.
NORM_BATCHES = (8, 4, 2)
RECOMPUTED_SHARES = (0, 0.25, 0.5, 0.75, 1)

# Modelled, in the FLOPs that take as long: at 50 GFLOP/s, a disk that reads 1 GB/s.
FLOPS_TO_READ_A_BYTE = 8
FLOPS_TO_LOAD_A_BYTE = {"memory": 0, "half": 16, "disk": 50}
FLOPS_TO_WRITE_A_BYTE = 100
FLOPS_TO_CALL_A_LAYER = 10**7
SLOWER_IN_SLICES = 1.5


@dataclass(frozen=True)
class Savings:
    """Holds a set of memory plans, all of which are taken to train an equally good model."""

    least_batch: int = 0
    """The smallest micro-batch. 0: only an attack in pieces, and convolutions in slices."""

    def quickest_first(self, costs: Costs, span: Span) -> list[MemoryPlan]:
        if not self.least_batch:
            return _basic(costs)
        batches = [*_basic(costs), *self._micro_batches(costs)]
        plans = (
            replace(plan, recomputed=count, recomputes_attack=too, frozen_weights=place)
            for plan, count, place in product(batches, _counts(costs, span), _places(costs, span))
            for too in {False, count > 0}
        )
        return sorted(plans, key=_work_of(costs, span))

    def leanest(self, costs: Costs, span: Span) -> list[MemoryPlan]:
        """Return a few plans, of which one takes the least memory, or nearly so."""
        plans = [PLAIN, _basic(costs)[-1]]
        if self.least_batch:
            batches = [_basic(costs)[-1], *self._micro_batches(costs)[-1:]]
            counts, place = {0, _counts(costs, span)[-1]}, _places(costs, span)[-1]
            plans += [
                replace(plan, recomputed=count, recomputes_attack=count > 0, frozen_weights=place)
                for plan, count in product(batches, sorted(counts))
            ]
        return plans

    def least_plan(self, costs: Costs, span: Span) -> MemoryPlan:
        plans = (costs.best(span, plan) for plan in self.leanest(costs, span))
        return min(plans, key=lambda plan: costs.memory(span, plan))

    def least_memory(self, costs: Costs) -> Callable[[Span], int]:
        return cache(lambda span: costs.memory(span, self.least_plan(costs, span)))

    def fitting(self, costs: Costs, span: Span, size: int) -> MemoryPlan | None:
        """Return the quickest plan that keeps within this size, if any does."""
        if self.least_batch and self.least_memory(costs)(span) > size:
            return None
        plans = (costs.best(span, plan) for plan in self.quickest_first(costs, span))
        return next((plan for plan in plans if costs.memory(span, plan) <= size), None)

    def _micro_batches(self, costs: Costs) -> list[MemoryPlan]:
        """Return the plans with micro-batches, from the largest down."""
        batch = costs.options.batch_size
        sizes = [2**power for power in reversed(range((batch - 1).bit_length()))]
        return [
            MemoryPlan(chunks, micro_batch=size)
            for size in sizes
            for chunks in CHUNKS
            if self.least_batch <= size >= chunks
        ]


BASIC = Savings()


def savings_for(costs: Costs) -> list[Savings]:
    """Return the sets of savings, in the order in which a partition tries them."""
    options, couples = costs.options, costs.architecture.has_batch_norm
    if options.module_loss != "head":
        return [Savings(least) for least in (NORM_BATCHES if couples else [1])]
    # A published method keeps its batch whole wherever pieces might change its result.
    couples |= ":" in options.objective or options.objective == "awp"
    return [BASIC, Savings(options.batch_size if couples else 1)]


def _basic(costs: Costs) -> list[MemoryPlan]:
    # Pieces keep two samples or more: for one, torch switches to a hungrier convolution.
    counts = [count for count in CHUNKS if 2 * count <= costs.options.batch_size]
    # Slices have no second derivative.
    slicings = (False,) if costs.usual_step.is_second_order else (False, True)
    return [MemoryPlan(count, sliced) for sliced in slicings for count in counts]


def _counts(costs: Costs, span: Span) -> list[int]:
    """Return the numbers of recomputed layers to try.

    The last layer is never among them: it would run again at once, and so save nothing.
    """
    step, (first, stop) = costs.usual_step, costs.attacked(span)
    if step.is_second_order or any(call.trains and call.to_inputs for call in step.calls):
        return [0]  # Its objective takes gradients itself.
    lengths = {math.ceil(share * (stop - 1 - first)) for share in RECOMPUTED_SHARES}
    return [length and first + length for length in sorted(lengths)]


def _places(costs: Costs, span: Span) -> list[FrozenWeights]:
    """Return the places where frozen weights may lie."""
    options = costs.options
    if costs.way.trains_all or not (
        costs.weights(span, PLAIN).frozen and options.traits.is_classifier
    ):
        return ["memory"]
    # Rounding is a loss that only a strategy without a published method may choose.
    return ["memory", "disk"] if options.module_loss == "head" else ["memory", "half", "disk"]


def _work_of(costs: Costs, span: Span) -> Callable[[MemoryPlan], float]:
    flops = cache(partial(costs.flops, span))
    own, others, frozen = costs.weights(span, PLAIN)
    matrices = sum(layer.matrix_bytes for layer in costs.architecture.layers)
    layers, calls = costs.attacked(span).stop, costs.usual_step.calls.items()

    def work(plan: MemoryPlan) -> float:
        again = plan.recomputed / layers
        training = 3 if plan.streaming else 2 + again  # A streamed layer is read once for a batch.
        passes = sum(
            count
            * (training if call.trains else plan.chunks * (2 + again * plan.recomputes_attack))
            for call, count in calls
        )
        passes *= math.ceil(costs.options.batch_size / plan.micro_batch) if plan.micro_batch else 1
        each = FLOPS_TO_READ_A_BYTE * (own + sum(others)) + FLOPS_TO_CALL_A_LAYER * layers
        each += FLOPS_TO_LOAD_A_BYTE[plan.frozen_weights] * (matrices if plan.streaming else frozen)
        writing = FLOPS_TO_WRITE_A_BYTE * costs.way.scratch(costs, plan, 1).written
        slower = SLOWER_IN_SLICES if plan.sliced else 1
        return slower * (flops(plan.arithmetic) + passes * each) + writing

    return work


def work(costs: Costs, span: Span, memory_plan: MemoryPlan) -> float:
    """Return a step's modelled time, as the FLOPs that would take as long."""
    return _work_of(costs, span)(memory_plan)
