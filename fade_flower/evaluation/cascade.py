"""What FedProphet's server measures of a model whose later modules are not trained yet."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fade_flower.data.images import Images, as_tensor
from fade_flower.evaluation.accuracy import BATCH, Score, evaluate, standard_attack
from fade_flower.models.architecture import Part, Span, Tensors
from fade_flower.training.pgd import Attack, lengths, pgd
from fade_flower.training.prefix import frozen_model
from fade_flower.training.update import ready_to_attack

STEPS = 10


def cascade_score(
    parts: Sequence[Part], tensors: Tensors, images: Images, radius: float, device: torch.device
) -> Score:
    """Of the first layers and their head, attacked on the pixels."""
    model = ready_to_attack(frozen_model(parts, tensors, device, lean=False))
    return evaluate(model, images, standard_attack(radius, STEPS), device)


def displacement(
    layers: Sequence[Part],
    module: Span,
    tensors: Tensors,
    images: Images,
    attack: Attack,
    device: torch.device,
) -> float:
    """How far, in L2 and on average, this attack on a module's input can move its output."""
    prefix = frozen_model(layers[: module.start], tensors, device, lean=False)
    model = frozen_model(layers[module.start : module.stop], tensors, device, lean=False)
    total = 0.0
    for start in range(0, len(images), BATCH):
        features = prefix(as_tensor(images[start : start + BATCH].pixels(), device))
        clean = model(features)
        attacked = pgd(model, features, clean, attack, seed=start, loss=_squared_distance)
        total += float(lengths(model(attacked) - clean).sum())
    return total / len(images)


def _squared_distance(outputs: Tensor, clean: Tensor) -> Tensor:
    return (outputs - clean).square().sum()
