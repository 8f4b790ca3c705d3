"""The server's step, which takes the change that a round brought for a negative gradient.

Each tensor has state of its own, which only the rounds that train that tensor move.

A new optimiser is named in `server_optimiser_for`, and in `SERVER_OPTIMIZERS` of
`federation/settings/choices.py`.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Set
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim.adam import adam

from fade_flower.core.models.architecture import Tensors
from fade_flower.core.training.optimisers import size_of

VELOCITY, MOMENTS, STEPS = STATE = "velocity/", "adam-moments/", "adam-steps/"
"""What the names of an optimiser's state begin with."""
SECOND_BETA, EPSILON = 0.99, 1e-8


@dataclass(frozen=True)
class ServerOptimiser(ABC):
    rate: float
    momentum: float

    @abstractmethod
    def step(
        self, current: Tensors, means: Tensors, state: Mapping[str, Tensor], share: float
    ) -> tuple[Tensors, Tensors]:
        """Return the tensors of `means` after the step, and their new state.

        `share` is the schedule's factor on the learning rate. No given tensor is changed.
        """


class Sgd(ServerOptimiser):
    """Takes the step of FedAvgM (Hsu et al., 2019).

    The clients' rate follows the schedule, so this one does not.
    """

    def step(
        self, current: Tensors, means: Tensors, state: Mapping[str, Tensor], share: float
    ) -> tuple[Tensors, Tensors]:
        if self.rate == 1 and not self.momentum:
            return means, {}
        velocities = {
            name: mean - current[name] + self.momentum * state.get(VELOCITY + name, 0)
            for name, mean in means.items()
        }
        moved = {n: current[n].add(each, alpha=self.rate) for n, each in velocities.items()}
        return moved, {VELOCITY + n: each for n, each in velocities.items() if self.momentum}


@dataclass(frozen=True)
class Adam(ServerOptimiser):
    """Takes the step of FedAdam (Reddi et al., 2021).

    Adam's bias is corrected by each tensor's own number of steps.

    Adam undoes any factor on a gradient, so the schedule and `classifier-rate` apply here.
    """

    classifiers: Set[str] = frozenset()
    classifier_rate: float = 1

    def factor(self, name: str, weights: Tensor) -> float:
        return self.classifier_rate if name in self.classifiers else 1

    def step(
        self, current: Tensors, means: Tensors, state: Mapping[str, Tensor], share: float
    ) -> tuple[Tensors, Tensors]:
        moved, new_state = Tensors(), Tensors()
        for name, mean in means.items():
            weights = current[name].clone(memory_format=torch.contiguous_format)
            if MOMENTS + name in state:
                moments, steps = state[MOMENTS + name].clone(), state[STEPS + name].clone()
            else:
                moments = weights.new_zeros(2, *weights.shape)
                steps = torch.zeros((), dtype=torch.float32)
            adam(
                *([weights], [(weights - mean).contiguous()], [moments[0]], [moments[1]], []),
                state_steps=[steps],
                fused=True,
                amsgrad=False,
                beta1=self.momentum,
                beta2=SECOND_BETA,
                lr=share * self.rate * self.factor(name, weights),
                weight_decay=0,
                eps=EPSILON,
                maximize=False,
            )
            moved[name], new_state[MOMENTS + name], new_state[STEPS + name] = (
                weights,
                moments,
                steps,
            )
        return moved, new_state


class RelativeAdam(Adam):
    """Makes a tensor's rate a share of its size, as the clients' `relative-adamw` does."""

    def factor(self, name: str, weights: Tensor) -> float:
        return super().factor(name, weights) * size_of(weights).item()


def server_optimiser_for(
    name: str, rate: float, momentum: float, classifiers: Set[str], classifier_rate: float
) -> ServerOptimiser:
    """Return the server's optimiser of this name.

    `classifiers` names the weights that give logits, in the model and in its heads.
    """
    if name == "sgd":
        return Sgd(rate, momentum)
    return (Adam if name == "adam" else RelativeAdam)(rate, momentum, classifiers, classifier_rate)
