"""A client trains every weight, as joint training does, and holds one layer's gradient at a time.

`streaming/` has the training itself. Here is what it takes of memory and of the disk.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial, reduce
from typing import TYPE_CHECKING

from torch import nn

from fade_flower.core.data.batches import Batch
from fade_flower.core.disks import DiskUse
from fade_flower.core.models.architecture import Span, Tensors, blanks_of
from fade_flower.core.training.memory_plan import MemoryPlan, Streaming
from fade_flower.core.training.methods import is_of_method
from fade_flower.core.training.norms import piece_count
from fade_flower.core.training.streaming.paged import Pager
from fade_flower.core.training.streaming.scratch import Scratch
from fade_flower.core.training.streaming.update import StreamedUpdate
from fade_flower.core.training.ways.way import EXACT, Local, Stages, Way

if TYPE_CHECKING:
    from fade_flower.core.options.choices import Choice
    from fade_flower.core.partition.costs import Costs
    from fade_flower.core.partition.plans import Plan, Room
    from fade_flower.core.partition.profile import Call
    from fade_flower.core.partition.tracing import Pass
    from fade_flower.core.training.job import Job

# Of the largest matrix, while a step is computed and encoded, beside the optimiser's state.
COPIES_IN_A_STEP = 5
# Of the batch, while the next is drawn: the last, the items that are read, and those stacked.
COPIES_IN_DRAWING = 3


class Streamed(Way):
    is_like_whole = False

    @property
    def for_one_module(self) -> Way:
        return EXACT

    # Planning

    def suits(self, costs: Costs) -> bool:
        """Return False for an objective with a second derivative, which a streamed layer lacks."""
        return costs.options.traits.is_classifier and not costs.usual_step.is_second_order

    def plan(self, room: Room) -> Plan | None:
        """Return a plan that fits the room, or None.

        Memory goes first to what saves arithmetic, and then half of it to what saves writes.
        """
        room = room.under(self)
        costs, whole, batch = room.costs, room.costs.whole, room.costs.options.batch_size
        if not self.suits(costs):
            return None

        def fits(plan: MemoryPlan) -> bool:
            return costs.memory(whole, plan) <= room.size

        if not fits(least := self.least_plan(room)):
            return None
        plan = next(filter(fits, (replace(least, recomputed=n) for n in range(whole.stop))))
        plan = replace(plan, recomputes_attack=plan.recomputed > 0)
        plan = _with_most("passing", _passing(costs), plan, fits)
        spare = room.size - costs.memory(whole, plan)
        plan = _streaming(plan, resident=min(spare // 2, _lasting(costs, plan).space))
        for size in _sizes(batch):
            if fits(larger := replace(plan, chunks=-(-batch // size))):
                plan = larger
            else:
                break
        for size in (size for size in _sizes(batch) if size > room.savings.least_batch):
            if fits(larger := _streaming(plan, piece=size)):
                plan = larger
            else:
                break
        return room.plan({whole: plan})

    def least_plan(self, room: Room) -> MemoryPlan:
        batch, last = room.costs.options.batch_size, room.costs.whole.stop - 1
        streaming = Streaming(min(batch, room.savings.least_batch))
        plan = MemoryPlan(batch, frozen_weights="disk", streaming=streaming)
        plans = (replace(plan, recomputed=count, recomputes_attack=True) for count in (0, last))
        return min(plans, key=partial(room.costs.under(self).memory, room.costs.whole))

    def least(self, room: Room) -> Plan:
        return room.under(self).plan({room.costs.whole: self.least_plan(room)})

    # Costs

    def of_call(self, costs: Costs, span: Span, call: Call, plan: MemoryPlan) -> Pass:
        if not (plan.streaming and call.trains):
            return super().of_call(costs, span, call, plan)
        passes, layers = costs.passes, costs.architecture.layers
        piece = _piece(costs, call.batch, plan.streaming.piece)
        first, found = 0 if call.to_inputs else _first_trained(costs), []
        for at, layer in enumerate(layers):
            if at < first:
                own = passes.forward(range(at, at + 1), piece, plan)
            else:
                own = passes.alone(at, piece, plan, to_inputs=call.to_inputs or at > first)
                own = own.beside(layer.trainable_matrix_bytes)
            found.append(replace(own, kept=0, flops=own.flops * call.batch // piece))
        joined = reduce(lambda one, other: one.then(other), found)
        return joined.beside(plan.streaming.passing + call.to_inputs * passes.bytes(0, call.batch))

    def memory(self, costs: Costs, stages: Stages, objective: Choice | None) -> int:
        [(span, plan)] = stages.items()
        if not plan.streaming:
            return super().memory(costs, stages, objective)
        layers, batch = costs.architecture.layers, costs.passes.bytes(0, costs.options.batch_size)
        # Biases and norms stay in memory: as they came, as they are trained, and with their state.
        copies = costs.optimiser_copies + _method_copies(costs)
        vectors = int((3 + copies) * sum(layer.bytes - layer.matrix_bytes for layer in layers))
        step, buffers = costs.step(span, plan, objective, gradients=0)
        largest = max(layer.largest for layer in layers if layer.trainable)
        moving = int((COPIES_IN_A_STEP + copies) * largest) + batch
        pixels = 0 if costs.options.traits.is_padded else batch // 4  # They wait in 8 bits.
        peak = pixels + buffers + max(batch + step, moving, COPIES_IN_DRAWING * batch)
        peak = vectors + plan.streaming.resident + max(peak, costs.measuring(span.stop, plan))
        peak = costs.with_streamed_transforms(max(peak, costs.arriving(span.stop)))
        return costs.with_margin(costs.with_gpu(peak, vectors + largest), 2 * len(layers))

    def scratch(self, costs: Costs, plan: MemoryPlan, steps: int) -> DiskUse:
        if not plan.streaming:
            return DiskUse()
        calls, batch = _training_calls(costs), costs.options.batch_size
        piece = _piece(costs, batch, plan.streaming.piece)
        # A piece stays in memory whole or not at all, and beside the one that it comes from.
        sizes = [costs.passes.bytes(at, piece) for at in range(costs.whole.stop)]
        room = plan.streaming.passing - 2 * max(sizes[1:], default=0)
        maps = [max(0, size - max(0, room)) for size in _maps(costs)]
        lasting = _lasting(costs, plan, steps)
        resident = max(0, plan.streaming.resident - max(*sizes, *_largest(costs)))
        if plan.streaming.resident >= lasting.space:
            lasting = DiskUse()
        if plan.streaming.passing >= _passing(costs):
            maps = []
        return DiskUse(
            space=max(0, lasting.space - resident) + sum(set(maps)),
            written=max(0, lasting.written - resident) + steps * calls * sum(maps),
        )

    # Training

    def train(self, job: Job, tensors: Tensors, local: Local) -> tuple[Tensors, float]:
        if not job.memory_plan.streaming:  # A simulation skips it, since the result is the same.
            return super().train(job, tensors, local)
        pager, parts = (
            Pager(Scratch(local.folder, job.memory_plan.streaming)),
            job.parts(local.architecture),
        )
        blanks = blanks_of(parts)
        for name in (name for part in parts for name in part.matrices & part.trainable):
            tensors[name] = pager.borrowed(tensors[name], blanks[name].dtype, local.device)
        for name in (name for name in tensors if is_of_method(name) and tensors[name].ndim > 1):
            dtype = blanks[name.rpartition("/")[2]].dtype
            tensors[name] = pager.borrowed(tensors[name], dtype, local.device)

        def engine(module: nn.Sequential, batches: Iterable[Batch], job: Job) -> float:
            return StreamedUpdate(module, job.recipe, job.memory_plan, pager).run(batches)

        return local.fit(job, tensors, engine)


def _streaming(plan: MemoryPlan, **changes: int) -> MemoryPlan:
    assert plan.streaming
    return replace(plan, streaming=replace(plan.streaming, **changes))


def _with_most(
    field: str, most: int, plan: MemoryPlan, fits: Callable[[MemoryPlan], bool]
) -> MemoryPlan:
    sizes = (most * share // 16 for share in range(16, -1, -1))
    return next(filter(fits, (_streaming(plan, **{field: size}) for size in sizes)))


def _sizes(batch: int) -> list[int]:
    return [*(2**power for power in range(1, (batch - 1).bit_length())), batch]


def _piece(costs: Costs, batch: int, size: int) -> int:
    """Return how many samples the largest piece has."""
    count = piece_count(batch, size) if costs.architecture.has_batch_norm else -(-batch // size)
    return -(-batch // count)


def _first_trained(costs: Costs) -> int:
    return next(at for at, layer in enumerate(costs.architecture.layers) if layer.trainable)


def _maps(costs: Costs, first: int = 1) -> list[int]:
    """Return the bytes of a batch between each two layers."""
    places = range(max(1, first), costs.whole.stop)
    return [costs.passes.bytes(at, costs.options.batch_size) for at in places]


def _passing(costs: Costs) -> int:
    """Return the memory with which no gradient of features is written."""
    return max(_maps(costs), default=0)


def _largest(costs: Costs) -> list[int]:
    return [layer.largest_matrix for layer in costs.architecture.layers]


def _method_copies(costs: Costs) -> float:
    return len(costs.needs.shared + costs.needs.kept) + costs.needs.copies if costs.needs else 0


def _training_calls(costs: Costs) -> int:
    return sum(count for call, count in costs.usual_step.calls.items() if call.trains)


def _lasting(costs: Costs, plan: MemoryPlan, steps: int = 0) -> DiskUse:
    """Return what the layers' inputs, the gradients and all steps but the last put aside."""
    steps, calls = steps or costs.options.local_steps.most, _training_calls(costs)
    matrices = sum(layer.trainable_matrix_bytes for layer in costs.architecture.layers)
    to_inputs = any(call.trains and call.to_inputs for call in costs.usual_step.calls)
    inputs = sum(_maps(costs, 0 if to_inputs else _first_trained(costs)))
    # A method may move the weights within a step, and quantised ones are written unpacked.
    shifted = int(matrices * (costs.needs.copies if costs.needs else 0))
    unpacked = matrices * bool(costs.options.sharing.quantised_bits)
    step = calls * (inputs + matrices) + shifted
    state = int((1 + costs.optimiser_copies + _method_copies(costs)) * matrices)
    # A step's results are written before what they are made from is let go.
    space = unpacked + step + min(2, steps - 1) * state
    return DiskUse(space, unpacked + steps * step + (steps - 1) * state)
