"""The tuned local update. It gives what `reference.plain_update` gives, up to rounding."""

from collections.abc import Iterable
from statistics import fmean

import torch
import torch.nn.functional as F
from torch import nn

from fade_flower.data.batches import Batch
from fade_flower.hardware import threads_limited_to
from fade_flower.seeds import seeded_torch
from fade_flower.training.pgd import pgd
from fade_flower.training.recipe import Recipe
from fade_flower.training.rewrites import channels_last, folded, takes_channels_last
from fade_flower.training.slices import sliced
from fade_flower.training.tactics import Tactics


class Sgd:
    """SGD with momentum, in place. `torch.optim` copies each gradient, and imports a compiler."""

    def __init__(self, module: nn.Sequential, recipe: Recipe) -> None:
        self.recipe = recipe
        self.decays = {p: recipe.weight_decay for p in module.parameters() if p.requires_grad}
        if recipe.head_decay is not None:
            # The gradient of lambda * ||head||^2.
            self.decays |= dict.fromkeys(module[-1].parameters(), 2 * recipe.head_decay)
        self.velocities = {weights: torch.zeros_like(weights) for weights in self.decays}

    @torch.no_grad()
    def step(self) -> None:
        for weights, velocity in self.velocities.items():
            if weights.grad is not None:
                velocity.mul_(self.recipe.momentum).add_(weights.grad)
                velocity.add_(weights, alpha=self.decays[weights])
                weights.sub_(velocity, alpha=self.recipe.learning_rate)
                weights.grad = None


def _to_channels_last(model: nn.Module) -> bool:
    if possible := takes_channels_last(model):
        for weights in model.parameters():
            weights.data = channels_last(weights.data)
    return possible


def ready_to_attack(model: nn.Module) -> nn.Module:
    """The quickest form of a model whose weights no longer change."""
    _to_channels_last(model)
    return folded(model)


def fast_update(
    module: nn.Sequential, batches: Iterable[Batch], recipe: Recipe, tactics: Tactics
) -> float:
    """Train a module, whose last child is its head, on features. Return the mean loss."""
    relayout = _to_channels_last(module)
    optimiser = Sgd(module, recipe)
    trainee = sliced(module) if tactics.lean else module
    trainee.train()

    def step(batch: Batch) -> float:
        features, labels, seed = batch
        features = channels_last(features) if relayout else features.contiguous()
        target = module if tactics.lean else folded(module)
        adversarial = pgd(target, features, labels, recipe.attack, seed=seed, pieces=tactics.pieces)
        del target
        with seeded_torch(seed + 1, features.device):
            loss = F.cross_entropy(trainee(adversarial), labels)
        # oneDNN may keep a copy of a weight's gradient for each thread, and budgets allow for two.
        with threads_limited_to(min(2, torch.get_num_threads())):
            torch.autograd.backward(loss)
        optimiser.step()
        return loss.item()

    return fmean(map(step, batches))
