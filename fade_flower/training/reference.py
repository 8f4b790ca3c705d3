"""FADE's local update at its plainest (Tang et al., 2022, Algorithm 1).

Tests hold every fast path to this one.
"""

from collections.abc import Iterable
from statistics import fmean

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fade_flower.data.batches import Batch
from fade_flower.seeds import seeded_torch
from fade_flower.training.norms import norm_momentum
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
    anchors = {weights: weights.detach().clone() for weights in module.parameters()}
    module.train()

    def objective(inputs: Tensor, labels: Tensor, seed: int) -> tuple[Tensor, float]:
        with seeded_torch(seed, inputs.device):
            outputs = backbone(inputs)
            loss = F.cross_entropy(module[-1](outputs) if head else outputs, labels)
        return loss + recipe.output_decay / 2 * outputs.square().sum() / len(labels), loss.item()

    losses = []
    for inputs, labels, seed in batches:
        features = inputs.contiguous()
        adversarial = pgd(module, features, labels, recipe.attack, seed=seed)
        optimiser.zero_grad()
        if recipe.clean_share:
            with norm_momentum(module, 0):
                clean, _ = objective(features, labels, seed + 2)
            torch.autograd.backward(recipe.clean_share * clean)
        attacked, loss = objective(adversarial, labels, seed + 1)
        penalty = (recipe.head_decay or 0) * sum(weights.square().sum() for weights in head)
        drift = sum((weights - anchor).square().sum() for weights, anchor in anchors.items())
        total = (1 - recipe.clean_share) * attacked + penalty + recipe.proximal_mu / 2 * drift
        torch.autograd.backward(total)
        optimiser.step()
        losses.append(loss)
    return fmean(losses)
