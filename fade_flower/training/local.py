"""One client's work in one round: from its images and the tensors sent, to a trained module."""

import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice, takewhile

import torch

from fade_flower.data.batches import Batch, batches
from fade_flower.data.images import Images
from fade_flower.models.architecture import Architecture, Part, Span, Tensors, assemble, names_of
from fade_flower.seeds import rng
from fade_flower.settings import Settings
from fade_flower.training.recipe import Recipe
from fade_flower.training.reference import plain_update
from fade_flower.training.update import fast_update


@dataclass(frozen=True)
class Job:
    """What the server asks of one client."""

    client: int
    server_round: int
    module: Span
    output_shape: tuple[int, ...]
    recipe: Recipe
    budget: str
    """As the user wrote it, for messages."""

    def prefix_parts(self, architecture: Architecture) -> tuple[Part, ...]:
        return architecture.layers[: self.module.start]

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
        """`tensors` may be shared with other clients, and are only read. `stop` cuts it short."""
        settings = self.settings
        drawn = batches(
            shard,
            settings.batch_size,
            rng(settings.seed, "batches", job.server_round, job.client),
            augment=settings.dataset.startswith("cifar"),
            device=self.device,
        )
        images = takewhile(lambda _: not stop.is_set(), islice(drawn, settings.local_steps))
        features = self._through_prefix(job, tensors, images)

        parts = job.trained_parts(self.architecture)
        own = {name: tensors[name].to(self.device, copy=True) for name in names_of(parts)}
        module = assemble(parts, own)
        loss = (fast_update if settings.fast_path else plain_update)(module, features, job.recipe)
        return Trained({n: t.cpu() for n, t in module.state_dict().items()}, len(shard), loss)

    def _through_prefix(
        self, job: Job, tensors: Tensors, images: Iterable[Batch]
    ) -> Iterator[Batch]:
        prefix = assemble(job.prefix_parts(self.architecture), tensors)
        prefix.to(self.device).eval().requires_grad_(False)
        return (batch._replace(inputs=prefix(batch.inputs)) for batch in images)
