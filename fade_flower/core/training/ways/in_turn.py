"""The baseline FeDepth: a client trains all its modules, one after another, each against a head."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from itertools import starmap
from statistics import fmean
from typing import TYPE_CHECKING

from fade_flower.core.models.architecture import Architecture, Part, Span, Tensors, names_of
from fade_flower.core.training.memory_plan import PLAIN, MemoryPlan
from fade_flower.core.training.methods import is_of_method
from fade_flower.core.training.ways.way import Local, MakeJob, Stages, Way, WithHead

if TYPE_CHECKING:
    from fade_flower.core.options.choices import Choice
    from fade_flower.core.partition.costs import Costs
    from fade_flower.core.partition.plans import Plan, Room
    from fade_flower.core.training.job import Job


@dataclass(frozen=True)
class InTurn(WithHead):
    each: Way = field(kw_only=True)
    """How it trains each module."""
    trains_all = True

    @property
    def for_one_module(self) -> Way:
        return self.each

    def plan(self, room: Room) -> Plan | None:
        """Return a plan that fits the room, or None.

        Each module shares the budget with the model and the others' heads.
        """
        room, architecture = room.under(self), room.costs.architecture
        if sum(layer.bytes + layer.changing_bytes for layer in architecture.layers) > room.size:
            return None  # The model and the reply alone are too much, so no module need be traced.
        size = room.size
        while made := replace(room, size=size).in_modules():
            stages = self.stages(made, room.costs.whole, architecture)
            if (over := self.memory(room.costs, stages, None) - room.size) <= 0:
                return replace(made, budget_bytes=room.size)
            size -= over
        return None

    def stages(self, plan: Plan, module: Span, architecture: Architecture) -> Stages:
        return {span: each for span, each in plan.memory_plan.items() if architecture.trains(span)}

    def job(self, module: Span, stages: Stages, make: MakeJob) -> Job:
        jobs = tuple(make(self.each, *stage) for stage in stages.items())
        return replace(make(self, module, PLAIN), stages=jobs)

    def memory(self, costs: Costs, stages: Stages, objective: Choice | None) -> int:
        parts = {*costs.architecture.layers, *(p for span in stages for p in costs.parts(span))}
        model, uploads = sum(p.bytes for p in parts), sum(p.changing_bytes for p in parts)
        largest = max(part.largest for part in parts)

        def stepping(span: Span, memory_plan: MemoryPlan) -> int:
            """Return a stage's memory as a job of its own, which on a CPU reads other layers in
            place.
            """
            size = costs.module_memory(span, memory_plan, objective)
            if costs.options.attack_on == "pixels" and not costs.gpu:
                size -= sum(costs.weights(span, memory_plan).others)
            return size

        peak = model + max(*starmap(stepping, stages.items()), uploads + largest)
        if needs := costs.needs:  # What the other stages have made of its tensors waits too.
            whole = costs.gradient_bytes(costs.whole)
            peak += (2 * len(needs.shared) + len(needs.kept)) * whole
            shared = len(needs.shared) * whole
            model, uploads = model + shared, uploads + shared
        return costs.with_margin(costs.with_transforms(peak, model, uploads, largest), 0)

    def trained_parts(self, job: Job, architecture: Architecture) -> tuple[Part, ...]:
        jobs = job, *job.stages
        return tuple(
            dict.fromkeys(p for each in jobs for p in self.each.trained_parts(each, architecture))
        )

    def train(self, job: Job, tensors: Tensors, local: Local) -> tuple[Tensors, float]:
        """Train the stages in turn, each through the layers that those before it have trained."""
        losses = []
        for stage in job.stages:
            given = {name: tensors[name] for name in names_of(stage.parts(local.architecture))}
            given |= {name: tensor for name, tensor in tensors.items() if is_of_method(name)}
            trained, loss = self.each.train(stage, given, local)
            tensors |= trained
            losses.append(loss)
        names = [*names_of(job.parts(local.architecture)), *filter(is_of_method, tensors)]
        return {name: tensors.pop(name) for name in names}, fmean(losses)
