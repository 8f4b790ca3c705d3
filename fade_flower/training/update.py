"""The tuned local update. It gives what `reference.plain_update` gives, up to rounding."""

from collections.abc import Iterable
from statistics import fmean

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fade_flower.data.batches import Batch
from fade_flower.hardware import threads_limited_to
from fade_flower.seeds import seeded_torch
from fade_flower.training.norms import norm_momentum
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
        self.anchors = {p: p.detach().clone() for p in self.decays if recipe.proximal_mu}

    @torch.no_grad()
    def step(self) -> None:
        pull = self.recipe.proximal_mu
        for weights, velocity in self.velocities.items():
            if weights.grad is not None:
                velocity.mul_(self.recipe.momentum).add_(weights.grad)
                velocity.add_(weights, alpha=self.decays[weights] + pull)
                if pull:
                    velocity.sub_(self.anchors[weights], alpha=pull)
                weights.sub_(velocity, alpha=self.recipe.learning_rate)
                weights.grad = None


class OutputDecay(nn.Module):
    """Passes features on, and adds the gradient of the batch's mean of `mu/2 * ||features||^2`."""

    def __init__(self, mu: float) -> None:
        super().__init__()
        self.mu = mu

    def forward(self, features: Tensor) -> Tensor:
        # The hook lives as long as the graph, so it lets go of the values when it has used them.
        values, alpha = [features.detach()], self.mu / len(features)
        features.register_hook(lambda gradient: gradient.add(values.pop(), alpha=alpha))  # type: ignore[no-untyped-call]
        return features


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
    trainee: nn.Module = module
    decay = OutputDecay(recipe.output_decay)
    if recipe.output_decay:
        trainee = nn.Sequential(module[:-1], decay, module[-1])
    trainee = (sliced(trainee) if tactics.lean else trainee).train()

    def add_gradient(inputs: Tensor, labels: Tensor, seed: int, share: float) -> float:
        decay.mu = share * recipe.output_decay
        with seeded_torch(seed, inputs.device):
            loss = F.cross_entropy(trainee(inputs), labels)
        # oneDNN may keep a copy of a weight's gradient for each thread, and budgets allow for two.
        with threads_limited_to(min(2, torch.get_num_threads())):
            torch.autograd.backward(share * loss)
        return loss.item()

    def step(batch: Batch) -> float:
        features, labels, seed = batch
        features = channels_last(features) if relayout else features.contiguous()
        target = module if tactics.lean or not recipe.attack.radius else folded(module)
        adversarial = pgd(target, features, labels, recipe.attack, seed=seed, pieces=tactics.pieces)
        del target
        if recipe.clean_share:
            with norm_momentum(module, 0):
                add_gradient(features, labels, seed + 2, recipe.clean_share)
        loss = add_gradient(adversarial, labels, seed + 1, 1 - recipe.clean_share)
        optimiser.step()
        return loss

    return fmean(map(step, batches))
