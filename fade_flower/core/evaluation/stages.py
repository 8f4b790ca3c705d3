"""What FedProphet's server measures of a model whose later modules are not trained yet."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from fade_flower.core.data.samples import Samples
from fade_flower.core.evaluation.accuracy import Score, attack_of, evaluate, standard_attack
from fade_flower.core.evaluation.batches import Batches, SeededAttack
from fade_flower.core.evaluation.sizing import BATCH, shrinking, whole
from fade_flower.core.models.architecture import Part, Span, Tensors
from fade_flower.core.options.client import ClientOptions
from fade_flower.core.training.attacks import AttackSpec, lengths
from fade_flower.core.training.fast.rewrites import ready_to_attack
from fade_flower.core.training.prefix import frozen_model

STEPS = 10


def stage_score(
    parts: Sequence[Part],
    tensors: Tensors,
    images: Samples,
    options: ClientOptions,
    device: torch.device,
    batch: int = BATCH,
) -> Score:
    """Score the first layers and their head, under an attack on the pixels."""
    model = whole(lambda: ready_to_attack(frozen_model(parts, tensors, device, sliced=False)))
    return evaluate(model, images, attack_of(options, STEPS), device, batch)


def displacement(
    layers: Sequence[Part],
    module: Span,
    tensors: Tensors,
    images: Samples,
    attack: AttackSpec,
    device: torch.device,
    batch: int = BATCH,
) -> float:
    """Return how far an attack within this one's ball moves a module's output, as a mean in L2.

    It is PGD-10, however cheap the attack in training.
    """
    attack = replace(attack, steps=STEPS, step_size=standard_attack(attack.radius, STEPS).step_size)
    prefix = frozen_model(layers[: module.start], tensors, device, sliced=False)
    model = frozen_model(layers[module.start : module.stop], tensors, device, sliced=False)

    def moved(attack: SeededAttack, pixels: Tensor, labels: Tensor) -> Tensor:
        features = prefix(pixels)
        clean = model(features)
        return lengths(model(attack(model, features, clean)) - clean)

    def total(start: int, size: int) -> float:
        seeded = SeededAttack(attack, start, _squared_distance)
        block = Batches(images[start : start + BATCH], size, device)
        return float(block.map(partial(moved, seeded)).sum())

    starts = range(0, len(images), BATCH)
    return sum(shrinking(partial(total, start), batch) for start in starts) / len(images)


def _squared_distance(outputs: Tensor, clean: Tensor) -> Tensor:
    return (outputs - clean).square().sum()
