"""A way to train within a budget: how it is planned, what it costs, and how a client runs it.

A device imports no planner, so a way plans through the `Room` and the `Costs` that it is handed.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Literal, NamedTuple

import torch
from torch import nn

from fade_flower.core.data.batches import Batch
from fade_flower.core.disks import DiskUse
from fade_flower.core.models.architecture import Architecture, Part, Span, Tensors

if TYPE_CHECKING:
    from fade_flower.core.options.choices import Choice
    from fade_flower.core.options.client import ClientOptions
    from fade_flower.core.partition.costs import Costs
    from fade_flower.core.partition.cuts import Partition
    from fade_flower.core.partition.plans import Plan, Room
    from fade_flower.core.partition.profile import Call
    from fade_flower.core.partition.tracing import Pass
    from fade_flower.core.training.job import Job
    from fade_flower.core.training.memory_plan import MemoryPlan

WayName = Literal["whole", "streamed", "fade-exact", "fade-plus", "fedepth"]
Stages = Mapping[Span, "MemoryPlan"]
"""What a job trains, one after another."""
MakeJob = Callable[["Way", Span, "MemoryPlan"], "Job"]
Engine = Callable[[nn.Sequential, Iterable[Batch], "Job"], float]
"""Trains a module on features, and returns the mean loss. It may go through them again."""


class Local(NamedTuple):
    """Holds what a client has to train with."""

    architecture: Architecture
    device: torch.device
    folder: Path
    """What does not fit in memory goes here."""
    engine: Engine
    fit: Callable[[Job, Tensors, Engine], tuple[Tensors, float]]
    """Takes the local steps of one module, and returns its tensors and the mean loss."""


def may_use_heads(options: ClientOptions) -> bool:
    """Return whether modules may train against heads.

    Sums that are noised or masked are laid out for one kind of module.
    """
    return options.module_loss == "head" or (
        options.chooses_loss and not options.sharing.sends_changes
    )


@dataclass(frozen=True)
class Way:
    """A way says how a client trains within a budget.

    In this base class, it trains one module in a round, by the whole model's loss.
    """

    name: WayName
    trains: str
    """What a client trains in a round, in words."""
    subject: str = ""
    """What a sentence calls it, if not by its name."""
    trains_all: ClassVar[bool] = False
    """A job trains every module, and holds the whole model in memory."""
    is_like_whole: ClassVar[bool] = True
    """With one module, it comes to training the whole model as usual."""

    @property
    def has_heads(self) -> bool:
        return False

    @property
    def for_one_module(self) -> Way:
        return self

    # Planning

    def is_allowed(self, options: ClientOptions) -> bool:
        return True

    def plan(self, room: Room) -> Plan | None:
        """Return the plan with the fewest modules that fit, if any do."""
        return room.under(self).in_modules()

    def cuts(self, even: Iterable[Partition]) -> Iterable[Partition]:
        """Return the cuts that it could train, of the most even ones into 1, 2, ... modules."""
        return islice(even, 1, None)

    def least(self, room: Room) -> Plan:
        """Return the plan that takes the least memory, whether or not that fits."""
        return room.under(self).leanest(self.cuts)

    def stages(self, plan: Plan, module: Span, architecture: Architecture) -> Stages:
        return {module: plan.memory_plan[module]}

    def job(self, module: Span, stages: Stages, make: MakeJob) -> Job:
        return make(self, module, stages[module])

    # Costs

    def memory(self, costs: Costs, stages: Stages, objective: Choice | None) -> int:
        """Return a job's peak bytes, from the message's arrival to the reply."""
        [(span, memory_plan)] = stages.items()
        return costs.module_memory(span, memory_plan, objective)

    def of_call(self, costs: Costs, span: Span, call: Call, plan: MemoryPlan) -> Pass:
        """Return what one pass of a batch through the module takes."""
        return costs.passes.of_call(span, call, plan)

    def scratch(self, costs: Costs, plan: MemoryPlan, steps: int) -> DiskUse:
        """Return what these local steps take of the disk, beside the messages."""
        return DiskUse()

    # Training

    def frozen_prefix(self, job: Job, architecture: Architecture) -> tuple[Part, ...]:
        """Return the layers that run in evaluation mode. In joint training there are none."""
        return ()

    def trained_parts(self, job: Job, architecture: Architecture) -> tuple[Part, ...]:
        return architecture.layers[job.module.start : job.module.stop]

    def train(self, job: Job, tensors: Tensors, local: Local) -> tuple[Tensors, float]:
        return local.fit(job, tensors, local.engine)


EXACT = Way("fade-exact", "one module, by the whole model's loss")


class WithHead(Way):
    """In FADE's own way, a head stands in for the layers after the module."""

    @property
    def has_heads(self) -> bool:
        return True

    def is_allowed(self, options: ClientOptions) -> bool:
        return may_use_heads(options)

    def frozen_prefix(self, job: Job, architecture: Architecture) -> tuple[Part, ...]:
        return job.prefix_parts(architecture)

    def trained_parts(self, job: Job, architecture: Architecture) -> tuple[Part, ...]:
        return architecture.module(job.module, job.output_shape)


class Whole(Way):
    """In this way the model is one module, which needs no head."""

    def plan(self, room: Room) -> Plan | None:
        return room.as_whole()

    def cuts(self, even: Iterable[Partition]) -> Iterable[Partition]:
        return islice(even, 1)
