"""FADE's local update at its plainest (Tang et al., 2022, Algorithm 1).

Tests hold every fast path to this one.
"""

from collections.abc import Iterable
from statistics import fmean

import torch
import torch.nn.functional as F
from torch import nn

from fade_flower.data.batches import Batch
from fade_flower.seeds import seeded_torch
from fade_flower.training.pgd import pgd
from fade_flower.training.recipe import Recipe


def plain_update(module: nn.Sequential, batches: Iterable[Batch], recipe: Recipe) -> float:
    """Train a module, whose last child is its head, on features. Return the mean loss."""
    backbone = module if recipe.head_decay is None else module[:-1]
    head = [] if recipe.head_decay is None else list(module[-1].parameters())
    optimiser = torch.optim.SGD(
        backbone.parameters(),
        lr=recipe.learning_rate,
        momentum=recipe.momentum,
        weight_decay=recipe.weight_decay,
    )
    optimiser.add_param_group({"params": head, "weight_decay": 0})
    module.train()
    losses = []
    for inputs, labels, seed in batches:
        features = inputs.contiguous()
        adversarial = pgd(module, features, labels, recipe.attack, seed=seed)
        with seeded_torch(seed + 1, features.device):
            loss = F.cross_entropy(module(adversarial), labels)
        penalty = (recipe.head_decay or 0) * sum(weights.square().sum() for weights in head)
        optimiser.zero_grad()
        torch.autograd.backward(loss + penalty)
        optimiser.step()
        losses.append(loss.item())
    return fmean(losses)
