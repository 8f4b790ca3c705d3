"""The step of the weights. Its state has fixed addresses, so that a CUDA graph can replay it.

torch's optimiser classes import its compiler, which would cost a device seconds for each message.
"""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from fade_flower.core.models.heads import classifier_in
from fade_flower.core.options.choices import Choice
from fade_flower.core.training.attacks import Number, add_scaled
from fade_flower.core.training.recipe import RoundRecipe

LEAST_SIZE = 0.02


def size_of(weights: Tensor) -> Tensor:
    """Return the root mean square, with a floor so that a tensor of zeros can move."""
    size: Tensor = torch.linalg.vector_norm(weights) / weights.numel() ** 0.5
    return size.clamp(LEAST_SIZE)


class Optimiser(ABC):
    def __init__(self, module: nn.Sequential, recipe: RoundRecipe) -> None:
        """Make the state for the module's trainable weights.

        Unless `head_decay` is None, the module's last child is its head.
        """
        self.recipe = recipe
        self.head = set() if recipe.head_decay is None else set(module[-1].parameters())
        linear = classifier_in(module[-1]) if recipe.classifier_rate != 1 else None
        self.classifier = set(linear.parameters()) if linear else set()
        self.state = {p: self._new_state(p) for p in module.parameters() if p.requires_grad}
        self.anchors = {p: p.detach().clone() for p in self.state if recipe.proximal_mu}

    @torch.no_grad()
    def restart(self) -> None:
        """Reset the state for another client, whose weights are now in the module."""
        for tensor in (tensor for state in self.state.values() for tensor in state):
            tensor.zero_()
        for weights, anchor in self.anchors.items():
            anchor.copy_(weights)

    @torch.no_grad()
    def step(self, rate: Number) -> None:
        """Move the weights along their gradients, and free those."""
        gradients = {weights: weights.grad for weights in self.state if weights.grad is not None}
        if self.recipe.gradient_clip and gradients:
            nn.utils.clip_grad_norm_(list(gradients), self.recipe.gradient_clip)
        for weights, gradient in gradients.items():
            factor = self.recipe.classifier_rate if weights in self.classifier else 1
            self._move(weights, gradient, rate if factor == 1 else factor * rate)
            weights.grad = None

    def _add_penalties(self, total: Tensor, weights: nn.Parameter, decay: float) -> Tensor:
        """Add the gradients of the proximal term, and of lambda * ||head||^2 or this decay."""
        pull = self.recipe.proximal_mu
        decay = 2 * (self.recipe.head_decay or 0) if weights in self.head else decay
        total.add_(weights, alpha=decay + pull)
        return total.sub_(self.anchors[weights], alpha=pull) if pull else total

    @abstractmethod
    def _new_state(self, weights: Tensor) -> list[Tensor]: ...

    @abstractmethod
    def _move(self, weights: nn.Parameter, gradient: Tensor, rate: Number) -> None: ...


class Sgd(Optimiser):
    """Takes steps of SGD with momentum.

    It is spelt out, since torch's `sgd` adds in another order, which would change each run's bits.
    """

    def _new_state(self, weights: Tensor) -> list[Tensor]:
        return [torch.zeros_like(weights)] if self.recipe.momentum else []

    def _move(self, weights: nn.Parameter, gradient: Tensor, rate: Number) -> None:
        for velocity in self.state[weights]:
            gradient = velocity.mul_(self.recipe.momentum).add_(gradient)
        add_scaled(weights, self._add_penalties(gradient, weights, self.recipe.weight_decay), -rate)


class AdamW(Optimiser):
    def _new_state(self, weights: Tensor) -> list[Tensor]:
        steps = weights.new_zeros((), dtype=torch.float32)
        return [torch.zeros_like(weights), torch.zeros_like(weights), steps]

    def _move(self, weights: nn.Parameter, gradient: Tensor, rate: Number) -> None:
        recipe, (mean, square, steps) = self.recipe, self.state[weights]
        gradient = self._add_penalties(gradient, weights, 0)
        adamw(
            [weights],
            [gradient],
            [mean],
            [square],
            [],
            [steps],
            fused=True,
            amsgrad=False,
            beta1=recipe.momentum,
            beta2=0.999,
            lr=rate,
            weight_decay=0 if weights in self.head else recipe.weight_decay,
            eps=1e-8,
            maximize=False,
        )


class RelativeAdamW(AdamW):
    """Makes a tensor's rate a share of its root mean square, as in Adafactor (2018).

    Published weights differ tenfold in scale, so no plain rate suits them all.
    """

    def _move(self, weights: nn.Parameter, gradient: Tensor, rate: Number) -> None:
        super()._move(weights, gradient, rate * size_of(weights))


class Optimizer(ABC):
    """This is the base of an optimiser of your own. A new one is made for each client and round."""

    def new_state(self, weights: Tensor) -> list[Tensor]:
        """Return the tensors that it keeps for one weight, as zeros. The default is none."""
        return []

    @abstractmethod
    def move(self, weights: Tensor, gradient: Tensor, state: list[Tensor], rate: Number) -> None:
        """Change `weights` and `state` in place. The gradient is clipped, and has the decay."""


class _Own(Optimiser):
    def __init__(self, module: nn.Sequential, recipe: RoundRecipe) -> None:
        self.own = Choice(recipe.optimiser).build("optimizer", {}, Optimizer)  # type: ignore[type-abstract]
        super().__init__(module, recipe)

    def _new_state(self, weights: Tensor) -> list[Tensor]:
        return self.own.new_state(weights)

    def _move(self, weights: nn.Parameter, gradient: Tensor, rate: Number) -> None:
        gradient = self._add_penalties(gradient, weights, self.recipe.weight_decay)
        self.own.move(weights, gradient, self.state[weights], rate)


OPTIMISERS: dict[str, type[Optimiser]] = {
    "sgd": Sgd,
    "adamw": AdamW,
    "relative-adamw": RelativeAdamW,
}


def optimiser_for(module: nn.Sequential, recipe: RoundRecipe) -> Optimiser:
    return OPTIMISERS.get(recipe.optimiser, _Own)(module, recipe)
