"""Slices of every layer's channels: HeteroFL (Diao et al., 2021) and FedRolex (Alam et al., 2022).

A client trains the widest slice that fits its budget, adversarially. Each weight is averaged over
the clients that held it.
"""

from bisect import bisect_left
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache

import torch
from flwr.app import Array, ArrayRecord
from torch import Tensor

from fade_flower.core.hardware import Gpu
from fade_flower.core.models.architecture import Tensors
from fade_flower.core.models.narrowing import SHARES, WHOLE, Width, window
from fade_flower.core.options.budgets import Budget, size_text
from fade_flower.core.partition.plans import Plan, Room
from fade_flower.core.training.job import Job
from fade_flower.core.training.memory_plan import MemoryPlan
from fade_flower.core.updates.aggregation import Updates
from fade_flower.errors import FadeError
from fade_flower.federation.experiment import Experiment
from fade_flower.federation.strategies.modular import ModularStrategy
from fade_flower.federation.wire.arrays import decode, encode


class FedRolex(ModularStrategy):
    """Each client trains a slice of the channels, which moves on by one in each round."""

    norm_sharings = ("measured",)

    def prepare(self, experiment: Experiment) -> None:
        super().prepare(experiment)
        if (needs := experiment.costs.needs) and needs.has_tensors:
            raise FadeError(
                f"objective: {self.settings.objective} has tensors for whole weights, but "
                f"{self.settings.strategy} trains slices of them. Choose another strategy."
            )
        self.require("aggregation", "mean", because="each weight has clients of its own")

    def attach(self, experiment: Experiment) -> None:
        super().attach(experiment)
        self.widest, self._fit = 1.0, cache(self._widest_fit)
        self.shares = [self.slice_for(plan)[0].share for plan in experiment.plans_in_use]

    def offset(self, server_round: int) -> int:
        return server_round - 1

    def slice_for(self, plan: Plan) -> tuple[Width, MemoryPlan]:
        return self._fit(plan.budget, plan.budget_bytes, plan.sized_for, self.widest)

    def _widest_fit(
        self, budget: Budget, size: int, gpu: Gpu | None, widest: float
    ) -> tuple[Width, MemoryPlan]:
        def fit(width: Width) -> MemoryPlan | None:
            costs = self.experiment.costs_at(width).on(gpu)
            return Room(budget, size, costs).fitting(costs.whole)

        widths = [Width(share, widest) for share in SHARES if share <= widest]
        place = 0 if fit(widths[0]) else bisect_left(widths, True, key=lambda w: bool(fit(w)))
        if place < len(widths) and (memory_plan := fit(widths[place])):
            return widths[place], memory_plan
        raise FadeError(
            f"budgets: not even a sixteenth of each layer fits {budget} ({size_text(size)}). "
            "Raise it, or lower batch-size."
        )

    def assign(self, server_round: int, client: int) -> Job:
        return self.possible_jobs(server_round, client, self.plan_of(client))[0]

    def possible_jobs(self, server_round: int, client: int, plan: Plan) -> list[Job]:
        whole = self.experiment.costs.whole
        width, memory_plan = self.slice_for(plan)
        job = self.experiment.job(server_round, client, plan, whole, memory_plan, width)
        return [replace(job, group=str(width.share))]

    def windows(self, width: Width, server_round: int) -> Iterator[tuple[str, tuple[Tensor, ...]]]:
        """Yield where each tensor of a slice lies in the whole model's."""
        architecture = self.experiment.architecture
        narrow = architecture.narrowed(width)
        for whole, part in zip(architecture.layers, narrow.layers, strict=True):
            for name, blank in part.blanks.items():
                cells, offset = narrow.cells.get(name, 1), self.offset(server_round)
                yield name, window(whole.blanks[name].shape, blank.shape, cells, offset)

    def outgoing(self, arrays: ArrayRecord, jobs: list[Job]) -> Mapping[str, Array]:
        current, sent = decode(arrays), dict(arrays)
        for job in {job.width: job for job in jobs if job.width != WHOLE}.values():
            places = self.windows(job.width, job.server_round)
            sent |= encode({job.sent_as(name): current[name][at] for name, at in places})
        return sent

    def combine(self, server_round: int, current: Tensors, updates: Updates) -> Tensors:
        names = {name for sums in updates.groups.values() for name in sums}
        totals = {name: torch.zeros_like(current[name], dtype=torch.float64) for name in names}
        weights = {name: torch.zeros_like(total) for name, total in totals.items()}
        widths = {job.group: job.width for job, _ in self.outcome.done}
        for group, sums in sorted(updates.groups.items()):
            for name, at in self.windows(widths[group], server_round):
                if name in sums:
                    totals[name][at] += sums[name].total()
                    weights[name][at] += sums[name].weight
        self._held = {name: weight > 0 for name, weight in weights.items()}
        means = {n: (total / weights[n]).to(current[n]) for n, total in sorted(totals.items())}
        return self._where_held(means, current)

    def step(self, server_round: int, current: Tensors, updates: Updates) -> Tensors:
        """Take the server's step, in which momentum moves no weight that nobody held."""
        self._held = {}
        return self._where_held(super().step(server_round, current, updates), current)

    def _where_held(self, changed: Tensors, current: Tensors) -> Tensors:
        held = self._held
        return changed | {n: torch.where(held[n], changed[n], current[n]) for n in held}

    def describe(self, plan: Plan) -> str:
        return f"{self.slice_for(plan)[0].share:.0%} of each layer's channels"


class HeteroFL(FedRolex):
    """Each client trains the first channels, so the model is as wide as its largest client."""

    def attach(self, experiment: Experiment) -> None:
        super().attach(experiment)
        self.widest = max(self.shares)

    def offset(self, server_round: int) -> int:
        return 0

    def step(self, server_round: int, current: Tensors, updates: Updates) -> Tensors:
        """Take the server's step, and switch off the channels that no client ever trains."""
        changed = super().step(server_round, current, updates)
        for name, at in self.windows(Width(self.widest, self.widest), server_round):
            if name in changed:
                kept, changed[name] = changed[name][at], torch.zeros_like(changed[name])
                changed[name][at] = kept
        return changed
