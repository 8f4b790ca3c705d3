"""AWP: Adversarial Weight Perturbation (Wu et al., 2020, arXiv:2004.05884).

Each step takes its gradient at nearby weights with a higher adversarial loss. Every matrix is moved
up that loss's gradient, by `gamma` times its own length.

Only the weights that the client trains are moved, and each micro-batch has a move of its own.
"""

import torch.nn.functional as F
from pydantic import Field
from pydantic.dataclasses import dataclass
from torch import Tensor

from fade_flower.parts import Method, Trainee

TINY = 1e-20


@dataclass
class Awp(Method):
    gamma: float = Field(0.005, ge=0, le=1)

    copies = 1

    def loss(self, model: Trainee, inputs: Tensor, labels: Tensor) -> Tensor:
        attacked = model.attack(inputs, labels)

        def loss() -> Tensor:
            return F.cross_entropy(model(attacked), labels)

        shifts = {name: each for name, each in model.gradients(loss).items() if each.ndim > 1}
        for name, shift in shifts.items():
            shift.mul_(self.gamma * model.weights[name].detach().norm() / (shift.norm() + TINY))
        return model.shifted(shifts, loss)
