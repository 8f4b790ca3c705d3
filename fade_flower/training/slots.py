"""The recorded steps that a node keeps from round to round, and what it does without one."""

from collections.abc import Hashable, Iterable
from dataclasses import replace
from itertools import chain

from torch import nn

from fade_flower.data.batches import Batch
from fade_flower.memory import is_out_of_memory
from fade_flower.training.job import Job
from fade_flower.training.local import eager
from fade_flower.training.replay import NotRecordable, Record, Slot


def kind_of(job: Job) -> Hashable:
    """Jobs of one kind can replay one recording, given batches of one size."""
    attack = replace(job.recipe.attack, radius=float(job.recipe.attack.radius > 0), step_size=0)
    return job.module, job.width, job.tactics, replace(job.recipe, attack=attack, learning_rate=0)


class Slots:
    """An engine for `Trainer`. Its callers take turns: none runs while another records."""

    def __init__(
        self, record: Record, *, most: int, bfloat16: bool, compiler: str | None, batch_size: int
    ) -> None:
        """Only batches of `batch_size` repay the compiler. A small shard has a size of its own."""
        self.batch_size = batch_size
        self.record, self.most, self.bfloat16, self.compiler = record, most, bfloat16, compiler
        self.idle: list[tuple[Hashable, Slot]] = []
        """The one that was used longest ago comes first."""
        self.busy = 0
        self.refused: set[Hashable] = set()
        self.notes: set[str] = set()
        """For the server's log."""

    def __call__(self, module: nn.Sequential, batches: Iterable[Batch], job: Job) -> float:
        batches = iter(batches)
        first = next(batches)
        batches = chain([first], batches)
        key = kind_of(job), first.inputs.shape
        slot = self._take(key) or self._make(module, first, job)
        if slot is None:
            return eager(module, batches, job, bfloat16=self.bfloat16)
        self.busy += 1
        try:
            loss = slot.train(module, batches, job.recipe)
        finally:
            self.busy -= 1
        self.idle.append((key, slot))
        return loss

    def _take(self, key: Hashable) -> Slot | None:
        places = (place for place, (kind, _) in enumerate(self.idle) if kind == key)
        return None if (place := next(places, None)) is None else self.idle.pop(place)[1]

    def _make(self, module: nn.Sequential, batch: Batch, job: Job) -> Slot | None:
        if kind_of(job) in self.refused:
            return None
        while self.idle and len(self.idle) + self.busy >= self.most:
            del self.idle[0]
        try:
            slot = Slot(module, batch, job.recipe, job.tactics, bfloat16=self.bfloat16)
            slot.rehearse()
            self._record(slot, is_common=len(batch.labels) == self.batch_size)
        except Exception as error:  # A user's model can fail in any way. The plain path will too.
            if is_out_of_memory(error):
                self.idle.clear()
                self.most = max(1, self.busy)
            else:
                self.refused.add(kind_of(job))
            reason = error if isinstance(error, NotRecordable) else _first_line(error)
            self.notes.add(f"A module trains without a CUDA graph, and so more slowly: {reason}")
            return None
        return slot

    def _record(self, slot: Slot, *, is_common: bool) -> None:
        if self.compiler and is_common:
            try:
                slot.record(self.record, compiler=self.compiler)
                return
            except Exception as error:  # Such as a machine without a C compiler.
                self.compiler = None
                self.notes.add(f"Going on without torch.compile: {_first_line(error)}")
        slot.record(self.record, compiler=None)


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".strip().splitlines()[0]
