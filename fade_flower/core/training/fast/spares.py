"""Modules that one simulated client leaves for the next, each with its update ready to run.

Building both takes a fifth as long as a small model's step, and holds Python's lock throughout.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field

import torch
from torch import nn

from fade_flower.core.data.batches import Batch
from fade_flower.core.data.samples import Samples
from fade_flower.core.models.architecture import Architecture, Tensors
from fade_flower.core.training.additions import LabelShares
from fade_flower.core.training.attacks import ATTACKS
from fade_flower.core.training.fast.rewrites import takes_channels_last
from fade_flower.core.training.job import Job
from fade_flower.core.training.objectives import OBJECTIVES
from fade_flower.core.training.optimisers import OPTIMISERS
from fade_flower.core.training.update import Update

# Beside a larger model's step the gain is lost, and each spare would hold a copy of the model.
MOST_BYTES, MOST_KINDS = 4 * 2**20, 32


@dataclass
class Spare:
    update: Update
    tensors: Tensors
    """The module's own, by their names in the model."""
    shares: list[LabelShares]

    def train(self, job: Job, shard: Samples, tensors: Tensors, batches: Iterable[Batch]) -> float:
        """Train from these tensors as a new update would, and return the mean loss."""
        torch._foreach_copy_([*self.tensors.values()], [tensors.pop(n) for n in self.tensors])
        for each in self.shares:
            each.count(shard.labels)
        self.update.recipe = job.recipe
        self.update.optimiser.restart()
        return self.update.run(batches)


@dataclass
class Spares:
    update_for: Callable[[nn.Sequential, Job], Update]
    architecture: Architecture
    _idle: defaultdict[Hashable, list[Spare]] = field(default_factory=lambda: defaultdict(list))

    def __post_init__(self) -> None:
        layers = self.architecture.layers
        is_small = sum(layer.bytes for layer in layers) <= MOST_BYTES
        # A class of the user's may keep state of its own, which must not pass between clients.
        self._suits = is_small and all(takes_channels_last(layer.skeleton) for layer in layers)

    def suit(self, job: Job) -> bool:
        recipe, memory_plan = job.recipe, job.memory_plan
        is_shipped = recipe.objective.name in OBJECTIVES and recipe.attack.method.name in ATTACKS
        is_shipped = is_shipped and recipe.optimiser in OPTIMISERS
        return self._suits and is_shipped and memory_plan.frozen_weights == "memory"

    def take(self, job: Job) -> Spare | None:
        with suppress(IndexError):
            return self._idle[job.kind].pop()
        return None

    def leave(self, job: Job, spare: Spare) -> None:
        if len(self._idle) > MOST_KINDS:  # As with options that differ in every round.
            self._idle.clear()
        self._idle[job.kind].append(spare)
