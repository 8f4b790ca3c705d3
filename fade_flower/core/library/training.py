"""One client's round, on a user's own model."""

from threading import Event
from typing import Any
from weakref import WeakKeyDictionary

import torch

from fade_flower.core import memory
from fade_flower.core.data.datasets import DatasetSamples
from fade_flower.core.library.layers import Layers
from fade_flower.core.library.planning import TrainingPlan, check_layers
from fade_flower.core.models.architecture import names_of
from fade_flower.core.seeds import draw_seed, rng, seeded_torch
from fade_flower.core.training.job import Job
from fade_flower.core.training.local import Trainer
from fade_flower.core.training.methods import Method, combined, is_of_method
from fade_flower.core.training.objectives import objective_for
from fade_flower.core.updates.sums import not_finite
from fade_flower.errors import FadeError

_labelled = WeakKeyDictionary[TrainingPlan, DatasetSamples]()
"""Each plan's latest dataset, if it needs all the labels."""


def train(layers: Layers, dataset: Any, plan: TrainingPlan, *, round: int | None = None) -> float:
    """Train the model itself for one round of `local_steps`, and return the mean loss.

    - `layers` is what `cut` gave. If the round fails, its model is left as it was.
    - `dataset` is any map-style Dataset of `(image, label)`, with pixels in [0, 1]. Only the items
      of the round's batches are read, and they are read anew each time.
    - `plan` is what `plan` gave for these layers.
    - `round` chooses the batches, the module and the place in the schedule. By default it counts on
      from 1, so give it to carry on in a new process.
    """
    check_layers(layers)
    if not (isinstance(plan, TrainingPlan) and plan.layers is layers):
        raise FadeError("plan: give what plan(layers, ...) returns for these very layers.")
    number = layers.rounds + 1 if round is None else round
    if not isinstance(number, int) or number < 1:
        raise FadeError(f"round: rounds count from 1, so it cannot be {round!r}.")
    job, architecture, samples = plan.job(number), layers.architecture, _samples(dataset, plan)
    _add_heads(layers, job, plan.recipe.seed)
    own = layers.model.state_dict() | layers.state
    tensors = {name: own[name] for name in names_of(job.parts(architecture))}
    tensors |= {name: tensor for name, tensor in own.items() if is_of_method(name)}
    limit = memory.held_to(job.limit, plan.device, message=0)
    with plan.engines.chosen(with_room=plan.has_room) as engine, limit, torch.enable_grad():
        trainer = Trainer(plan.recipe, architecture, plan.device, engine, folder=plan.folder)
        trained = trainer.train(job, samples, tensors, Event())
    for name in not_finite(trained.tensors):
        raise FadeError(f"Round {number} diverged: {name} is not finite. Lower learning_rate.")
    layers.state |= {name: _on_host(tensor) for name, tensor in trained.kept.items()}
    method = objective_for(job.recipe.objective)
    # A streamed tensor is computed from the model's as it is read, so the model moves last.
    for name, tensor in sorted(trained.tensors.items(), key=lambda each: not is_of_method(each[0])):
        if isinstance(method, Method) and is_of_method(name):  # This is the only client.
            old = own.get(name, torch.zeros(tensor.shape))
            layers.state[name] = combined(method, name, old, _on_host(tensor), 1)
        else:
            own[name].copy_(tensor)
    layers.rounds = number
    return trained.loss


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor)


def _samples(dataset: Any, plan: TrainingPlan) -> DatasetSamples:
    samples = DatasetSamples.of(dataset, plan.layers.architecture.spec)
    if not plan.recipe.logit_adjustment:
        return samples
    known = _labelled.get(plan)
    if known is None or known.dataset is not dataset or len(known) != len(samples):
        _labelled[plan] = samples.labelled()
    return _labelled[plan]


def _add_heads(layers: Layers, job: Job, seed: int) -> None:
    for each in job.stages or [job]:
        *_, last = each.trained_parts(layers.architecture)
        if last.is_head and not last.blanks.keys() <= layers.state.keys():
            with seeded_torch(draw_seed(rng(seed, "head", each.module.stop))):
                head = layers.architecture.build_head(each.module.stop, each.output_shape)
            layers.state |= head.state_dict()
