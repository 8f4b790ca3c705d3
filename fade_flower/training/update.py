"""The tuned local update. It gives what `reference.plain_update` gives, up to rounding."""

from collections.abc import Iterable
from contextlib import nullcontext
from statistics import fmean

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fade_flower.data.batches import Batch
from fade_flower.hardware import threads_limited_to
from fade_flower.seeds import seeded_torch
from fade_flower.training.additions import Frozen
from fade_flower.training.norms import norm_momentum
from fade_flower.training.pgd import Number, Stride, add_scaled, climb, noise_like
from fade_flower.training.recipe import Recipe
from fade_flower.training.rewrites import (
    Lowered,
    channels_last,
    folded,
    in_mixed_layout,
    takes_channels_last,
)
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
    def restart(self) -> None:
        """For another client, whose weights are now in the module."""
        for velocity in self.velocities.values():
            velocity.zero_()
        for weights, anchor in self.anchors.items():
            anchor.copy_(weights)

    @torch.no_grad()
    def step(self, learning_rate: Number) -> None:
        pull, downhill = self.recipe.proximal_mu, -learning_rate
        for weights, velocity in self.velocities.items():
            if weights.grad is not None:
                velocity.mul_(self.recipe.momentum).add_(weights.grad)
                velocity.add_(weights, alpha=self.decays[weights] + pull)
                if pull:
                    velocity.sub_(self.anchors[weights], alpha=pull)
                add_scaled(weights, velocity, downhill)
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
        # A prefix is read in place, from its message.
        for child in (child for child in model.children() if not isinstance(child, Frozen)):
            for weights in child.parameters():
                weights.data = channels_last(weights.data)
    return possible


def ready_to_attack(model: nn.Module) -> nn.Module:
    """The quickest form of a model whose weights no longer change."""
    _to_channels_last(model)
    return folded(model)


class Update:
    """The steps of a module, whose last child is its head."""

    def __init__(
        self,
        module: nn.Sequential,
        recipe: Recipe,
        tactics: Tactics,
        *,
        bfloat16: bool,
        mixed_layout: bool = False,
    ) -> None:
        self.module: nn.Module = module
        self.recipe, self.tactics, self.bfloat16 = recipe, tactics, bfloat16 or tactics.bfloat16
        self.relayout = _to_channels_last(module)
        self.decay = OutputDecay(recipe.output_decay)
        trainee: nn.Module = module
        if recipe.output_decay:
            trainee = nn.Sequential(module[:-1], self.decay, module[-1])
        if mixed_layout and not tactics.lean:
            self.module, trainee = in_mixed_layout(module), in_mixed_layout(trainee)
        self.optimiser = Sgd(module, recipe)
        self.trainee = (sliced(trainee) if tactics.lean else trainee).train()

    def laid_out(self, features: Tensor) -> Tensor:
        return channels_last(features) if self.relayout else features.contiguous()

    def target(self) -> nn.Module:
        """The module as it is now, for the attack."""
        dtype = torch.bfloat16 if self.bfloat16 else None
        model = self.module if self.tactics.lean else folded(self.module, dtype)
        return Lowered(model) if self.bfloat16 else model

    def attack(self, features: Tensor, labels: Tensor, noise: Tensor, stride: Stride) -> Tensor:
        attack, pieces = self.recipe.attack, self.tactics.pieces
        return climb(self.target(), features, labels, noise, attack, stride, pieces)

    def learn(
        self, clean: Tensor, attacked: Tensor, labels: Tensor, rate: Number, seed: int | None
    ) -> Tensor:
        """One step of SGD. Returns its loss. Only a module that draws nothing may lack a seed."""

        def add_gradient(inputs: Tensor, offset: int, share: float) -> Tensor:
            self.decay.mu = share * self.recipe.output_decay
            with nullcontext() if seed is None else seeded_torch(seed + offset, inputs.device):
                loss = F.cross_entropy(self.trainee(inputs), labels)
            # oneDNN may keep a copy of a weight's gradient for each thread. Budgets allow for two.
            with threads_limited_to(min(2, torch.get_num_threads())):
                torch.autograd.backward(share * loss)
            return loss.detach()

        if clean_share := self.recipe.clean_share:
            with norm_momentum(self.module, 0):
                add_gradient(clean, 2, clean_share)
        loss = add_gradient(attacked, 1, 1 - clean_share)
        self.optimiser.step(rate)
        return loss


def fast_update(
    module: nn.Sequential,
    batches: Iterable[Batch],
    recipe: Recipe,
    tactics: Tactics,
    *,
    bfloat16: bool = False,
    mixed_layout: bool = False,
) -> float:
    """Train a module, whose last child is its head, on features. Return the mean loss."""
    update = Update(module, recipe, tactics, bfloat16=bfloat16, mixed_layout=mixed_layout)
    stride = Stride(recipe.attack.radius, recipe.attack.step_size)

    def step(batch: Batch) -> float:
        attacked = features = update.laid_out(batch.inputs)
        if recipe.attack.radius:
            noise = noise_like(features, batch.seed)
            attacked = update.attack(features, batch.labels, noise, stride)
        rate = recipe.learning_rate
        return update.learn(features, attacked, batch.labels, rate, batch.seed).item()

    return fmean(map(step, batches))
