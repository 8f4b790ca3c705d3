"""One client's work in one round: from its images and the tensors sent, to a trained module."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import takewhile
from pathlib import Path

import torch
from torch import nn

from fade_flower.core.data.batches import Batch, batches
from fade_flower.core.data.samples import Samples
from fade_flower.core.disks import scratch_folder
from fade_flower.core.memory import trim_heap
from fade_flower.core.models.architecture import Architecture, Part, Tensors, names_of
from fade_flower.core.options.client import ClientOptions
from fade_flower.core.seeds import rng
from fade_flower.core.training import norms
from fade_flower.core.training.additions import Frozen, LabelShares
from fade_flower.core.training.attacks import AttackSpec, pgd
from fade_flower.core.training.fast.spares import Spare, Spares
from fade_flower.core.training.fast.update import FastUpdate
from fade_flower.core.training.job import Job
from fade_flower.core.training.memory_plan import MemoryPlan
from fade_flower.core.training.methods import KEPT, Method, Running, WithMethod
from fade_flower.core.training.objectives import objective_for
from fade_flower.core.training.prefix import frozen_model, model_to_evaluate, through_prefix
from fade_flower.core.training.recomputing import recomputing
from fade_flower.core.training.stored import store_frozen
from fade_flower.core.training.update import Update
from fade_flower.core.training.ways.way import Engine, Local


def eager(module: nn.Sequential, batches: Iterable[Batch], job: Job, **speed: bool) -> float:
    """Train the module by the fast update, with no recorded graph, and return the mean loss."""
    return FastUpdate(module, job.recipe, job.memory_plan, **speed).run(batches)


def quickest(module: nn.Sequential, job: Job, *, device: torch.device, bfloat16: bool) -> Update:
    """Return the update for a client that is not held to its planned memory."""
    return FastUpdate(
        *(module, job.recipe, job.memory_plan),
        bfloat16=bfloat16,
        copies_frozen=True,
        quick_kernels=device.type == "cpu",
    )


def unbudgeted(device: torch.device, *, bfloat16: bool) -> Engine:
    """Return the engine that runs the `quickest` update."""
    update_for = partial(quickest, device=device, bfloat16=bfloat16)
    return lambda module, batches, job: update_for(module, job).run(batches)


@dataclass(frozen=True)
class _Redrawn:
    """Draws the same batches again for each pass, to save the memory that keeping them takes."""

    draw: Callable[[], Iterator[Batch]]

    def __iter__(self) -> Iterator[Batch]:
        return self.draw()


@dataclass(frozen=True)
class Trained:
    """Holds what a client's training has come to."""

    tensors: Tensors
    """What the client uploads of its module and head."""
    samples: int
    loss: float
    effective_steps: float = 1
    """FedNova's a."""
    trainable: frozenset[str] = frozenset()
    """The names of the weights, as against buffers."""
    kept: Tensors = field(default_factory=dict)
    """The weights that it does not upload."""


@dataclass(frozen=True)
class Trainer:
    """Trains the jobs of one model on one device."""

    options: ClientOptions
    architecture: Architecture
    device: torch.device
    engine: Engine = eager
    prefix_values: int = 0
    """The prefix takes batches together, up to so many values. 0: one at a time."""
    spares: Spares | None = None
    folder: Path = field(default_factory=scratch_folder)
    """Where a streamed job puts what does not fit in memory."""

    def train(self, job: Job, shard: Samples, tensors: Tensors, stop: threading.Event) -> Trained:
        """Train the job on the client's shard, and return what it uploads and keeps.

        This empties `tensors` as it goes, to free them. Their values are only read.
        """
        sharing, parts = self.options.sharing.norms, job.parts(self.architecture)
        trainable = job.trainable(self.architecture)
        store_frozen(tensors, parts, trainable, job.memory_plan, self.device)
        clean: Tensors = {}
        donates = self.options.sharing.has_dual_norms and job.recipe.attack.radius > 0
        if sharing != "mean":
            pixels = next(self.batches(shard, "norms", job.server_round, job.client)).inputs
            clean = norms.measure(parts, tensors, pixels, sliced=job.memory_plan.sliced)
            del pixels
            tensors |= norms.borrowed(tensors, clean) if donates else clean

        steps = job.local_steps(self.options, len(shard))

        def fit(stage: Job, own: Tensors, engine: Engine) -> tuple[Tensors, float]:
            trainer = self if engine is self.engine else replace(self, engine=engine, spares=None)
            return trainer.fit(stage, shard, own, steps, stop)

        local = Local(self.architecture, self.device, self.folder, self.engine, fit)
        trained, loss = job.way.train(job, tensors, local)
        if donates:
            trained |= norms.donation(trained, clean)
        uploads = {name: trained.pop(name) for name in job.uploads(self.architecture, sharing)}
        kept = {
            name: tensor
            for name, tensor in trained.items()
            if name in trainable or name.startswith(KEPT)
        }
        return Trained(
            uploads, len(shard), loss, job.recipe.effective_steps(steps), trainable, kept
        )

    def test_statistics(
        self, client: int, shard: Samples, tensors: Tensors, memory_plan: MemoryPlan
    ) -> tuple[Tensors, Tensors]:
        """Return a client's statistics for all of BatchNorm, on clean and attacked images."""
        layers, radius = self.architecture.layers, self.options.training_radius
        batch = next(self.batches(shard, "test norms", client))
        clean = norms.measure(layers, tensors, batch.inputs, sliced=memory_plan.sliced)
        if self.options.sharing.has_dual_norms:
            return clean, clean | norms.borrowed(tensors, clean)
        # Training saw only attacked images. One step of the attack shifts the statistics enough.
        model = model_to_evaluate(layers, tensors | clean, self.device, sliced=memory_plan.sliced)
        attack = AttackSpec(radius, 1.25 * radius, steps=1, norm=self.options.threat)
        pixels = pgd(model, *batch[:2], attack, seed=batch.seed, chunks=memory_plan.chunks)
        return clean, norms.measure(layers, tensors, pixels, sliced=memory_plan.sliced)

    def batches(self, shard: Samples, purpose: str, *numbers: int, **how: int) -> Iterator[Batch]:
        size, augment = self.options.batch_size, self.options.augments
        randomness = rng(self.options.seed, purpose, *numbers)
        return batches(shard, size, randomness, augment=augment, device=self.device, **how)

    def fit(
        self, job: Job, shard: Samples, tensors: Tensors, steps: int, stop: threading.Event
    ) -> tuple[Tensors, float]:
        """Take these steps, and return the module's tensors and the mean loss."""
        options, architecture, memory_plan = self.options, self.architecture, job.memory_plan

        def draw() -> Iterator[Batch]:
            how = {"steps": steps, "micro_batch": memory_plan.micro_batch}
            drawn = self.batches(shard, "batches", job.server_round, job.client, **how)
            return takewhile(lambda _: not stop.is_set(), drawn)

        inputs: Iterable[Batch] = _Redrawn(draw)
        prefix, before = job.way.frozen_prefix(job, architecture), []
        given = {name: tensors.pop(name) for name in names_of(prefix)}
        if prefix and options.attack_on == "pixels":
            body = frozen_model(prefix, given, self.device, sliced=False)
            body = nn.Sequential(*recomputing(body, memory_plan))
            before = [Frozen(body, memory_plan.chunks)]
        else:
            arguments = prefix, given, inputs, memory_plan, self.device, self.prefix_values
            inputs = _Redrawn(partial(through_prefix, *arguments))
            del arguments
        del given
        if memory_plan.features_first:
            inputs = list(inputs)

        parts, trained = job.parts(architecture)[len(prefix) :], job.trained_parts(architecture)
        if self.spares and not before and self.spares.suit(job):
            spare = self.spares.take(job) or self._spare(job, shard, parts, tensors)
            loss = spare.train(job, shard, tensors, inputs)
            state = {name: spare.tensors[name].clone() for name in names_of(trained)}
            self.spares.leave(job, spare)
            return state, loss

        own = self._working_copies(job, parts, tensors)
        trainee = self._trainee(job, shard, before, own)
        running = self._running(job, own, tensors, steps)
        if running:
            trainee = WithMethod(*trainee)
            trainee.running = running
        trim_heap()
        if options.fast_path:
            loss = self.engine(trainee, inputs, job)
        else:
            loss = Update(trainee, job.recipe, MemoryPlan()).run(inputs)
        state = _tensors_in(own)
        state = {name: state[name] for name in names_of(trained)}
        return state | (running.end() if running else {}), loss

    def _running(
        self, job: Job, modules: list[nn.Module], tensors: Tensors, steps: int
    ) -> Running | None:
        if not (job.needs and isinstance(method := objective_for(job.recipe.objective), Method)):
            return None
        named = (pair for module in modules for pair in module.named_parameters())
        weights: Tensors = {name: each for name, each in named if each.requires_grad}
        return Running(method, weights, tensors, steps, job.recipe.learning_rate, job.server_round)

    def _trainee(
        self, job: Job, shard: Samples, before: Sequence[nn.Module], own: list[nn.Module]
    ) -> nn.Sequential:
        first = len(job.way.frozen_prefix(job, self.architecture))
        *layers, last = recomputing(own, job.memory_plan, first)
        if tau := self.options.logit_adjustment:
            shares = LabelShares(shard.labels, len(self.architecture.spec.classes), tau)
            last = nn.Sequential(last, shares.to(self.device))
        return nn.Sequential(*before, *layers, last)

    def _spare(self, job: Job, shard: Samples, parts: Sequence[Part], tensors: Tensors) -> Spare:
        assert self.spares
        own = self._working_copies(job, parts, {n: tensors[n].clone() for n in names_of(parts)})
        trainee = self._trainee(job, shard, (), own)
        shares = [each for each in trainee.modules() if isinstance(each, LabelShares)]
        return Spare(self.spares.update_for(trainee, job), _tensors_in(own), shares)

    def _working_copies(self, job: Job, parts: Sequence[Part], tensors: Tensors) -> list[nn.Module]:
        """Return the parts as modules, with copies of the tensors that change.

        Weights that it does not train are read where they lie.
        """
        trainable = job.trainable(self.architecture)
        changing = trainable.union(*(part.buffers for part in parts))
        held = {n: tensors.pop(n).to(self.device, copy=n in changing) for n in names_of(parts)}
        copies: list[nn.Module] = [part.holding(held) for part in parts]
        for name, weights in (pair for each in copies for pair in each.named_parameters()):
            weights.requires_grad_(name in trainable)
        return copies


def _tensors_in(modules: Iterable[nn.Module]) -> Tensors:
    return {name: tensor for each in modules for name, tensor in each.state_dict().items()}
