"""One client's work in one round: from its images and the tensors sent, to a trained module."""

import threading
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice, takewhile

import torch

from fade_flower.data.batches import Batch, batches
from fade_flower.data.images import Images
from fade_flower.memory import trim_heap
from fade_flower.models.architecture import Architecture, Part, Span, Tensors, assemble, names_of
from fade_flower.seeds import rng
from fade_flower.settings import Settings
from fade_flower.training.prefix import through_prefix
from fade_flower.training.recipe import Recipe
from fade_flower.training.reference import plain_update
from fade_flower.training.tactics import Tactics
from fade_flower.training.update import fast_update


@dataclass(frozen=True)
class Job:
    """What the server asks of one client."""

    client: int
    server_round: int
    module: Span
    output_shape: tuple[int, ...]
    recipe: Recipe
    tactics: Tactics
    budget: str
    """As the user wrote it, for messages."""

    def prefix_parts(self, architecture: Architecture) -> tuple[Part, ...]:
        return architecture.layers[: self.module.start]

    def parts(self, architecture: Architecture) -> tuple[Part, ...]:
        """All that the client receives."""
        return self.prefix_parts(architecture) + self.trained_parts(architecture)

    def trained_parts(self, architecture: Architecture) -> tuple[Part, ...]:
        return architecture.module(self.module, self.output_shape)


@dataclass(frozen=True)
class Trained:
    tensors: Tensors
    """The module and its head."""
    samples: int
    loss: float


@dataclass(frozen=True)
class Trainer:
    settings: Settings
    architecture: Architecture
    device: torch.device

    def train(self, job: Job, shard: Images, tensors: Tensors, stop: threading.Event) -> Trained:
        """Empties `tensors` as it goes, to free them; their values are only read."""
        settings, architecture = self.settings, self.architecture
        randomness = rng(settings.seed, "batches", job.server_round, job.client)
        drawn = batches(
            shard, settings.batch_size, randomness, augment=settings.augments, device=self.device
        )
        images = takewhile(lambda _: not stop.is_set(), islice(drawn, settings.local_steps))

        prefix = job.prefix_parts(architecture)
        features: Iterable[Batch] = through_prefix(
            prefix, {n: tensors.pop(n) for n in names_of(prefix)}, images, job.tactics, self.device
        )
        if job.tactics.features_first:
            features = list(features)

        parts = job.trained_parts(architecture)
        module = assemble(
            parts, {name: tensors.pop(name).to(self.device, copy=True) for name in names_of(parts)}
        )
        trim_heap()
        if settings.fast_path:
            loss = fast_update(module, features, job.recipe, job.tactics)
        else:
            loss = plain_update(module, features, job.recipe)
        return Trained({n: t.cpu() for n, t in module.state_dict().items()}, len(shard), loss)
