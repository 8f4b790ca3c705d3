"""The loss of one batch. On a module with a head, the logits are the head's.

A new loss is listed in `OBJECTIVES`, both here and in `core/options/topics.py`. So are attacks and
optimisers, in their own files' tables. A `Method` is listed in `METHODS` there.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Protocol

import torch
import torch.nn.functional as F
from pydantic import Field
from pydantic.dataclasses import dataclass
from torch import Tensor

from fade_flower.core.options.choices import Choice
from fade_flower.core.options.topics import METHODS
from fade_flower.core.training.attacks import Loss, summed_cross_entropy


class Trainee(Protocol):
    """This is the module that a client trains, as an objective sees it.

    For a `Method`, `weights` maps the name of each weight that the client trains to that weight.
    """

    def __call__(self, inputs: Tensor) -> Tensor:
        """Return logits in training mode, through which the weights get their gradient."""

    def predict(self, inputs: Tensor) -> Tensor:
        """Return logits in eval mode, without a gradient."""

    def attack(self, inputs: Tensor, targets: Tensor, loss: Loss = summed_cross_entropy) -> Tensor:
        """Return nearby inputs at which the run's attack has raised `loss(logits, targets)`."""

    def ascend(self, inputs: Tensor, labels: Tensor) -> tuple[Tensor, float]:
        """Attack the cross-entropy in training mode, where each pass also trains.

        Returns the attacked inputs, and the factor for your own last loss. With it, the factors
        of all passes add up to 1.
        """

    @property
    def weights(self) -> Mapping[str, Tensor]: ...

    def gradients(self, loss: Callable[[], Tensor]) -> dict[str, Tensor]:
        """Return the gradient of `loss()` for each of the `weights`, without training on it.

        BatchNorm's statistics stay as they are. The result counts as one of a method's `copies`.
        """

    def shifted(self, shifts: Mapping[str, Tensor], loss: Callable[[], Tensor]) -> Tensor:
        """Train on the gradient that `loss()` has while these are added to the `weights`.

        The weights are then moved back. It returns the loss's value, which your `loss` may return.
        """


class Objective(ABC):
    """This is the base of a training loss. Its constructor is given the `objective-options`."""

    @abstractmethod
    def loss(self, model: Trainee, inputs: Tensor, labels: Tensor) -> Tensor:
        """Return one number to minimise. The inputs are pixels, or a module's input features."""


class Clean(Objective):
    def loss(self, model: Trainee, inputs: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(model(inputs), labels)


class Adversarial(Objective):
    """The loss is cross-entropy on attacked inputs (Madry et al., 2018)."""

    def loss(self, model: Trainee, inputs: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(model(model.attack(inputs, labels)), labels)


class FreeLb(Objective):
    """FreeLB (Zhu et al., 2020) takes the mean cross-entropy over the attack's whole path."""

    def loss(self, model: Trainee, inputs: Tensor, labels: Tensor) -> Tensor:
        attacked, weight = model.ascend(inputs, labels)
        last = F.cross_entropy(model(attacked), labels)
        return last.detach().lerp(last, weight)  # Its value is what the run reports.


def divergences(attacked: Tensor, clean: Tensor) -> Tensor:
    """Return KL(clean || attacked) for each sample, from the logits."""
    log_p, log_q = clean.log_softmax(dim=1), attacked.log_softmax(dim=1)
    return F.kl_div(log_q, log_p, reduction="none", log_target=True).sum(dim=1)


@dataclass
class Trades(Objective):
    """This is TRADES (Zhang et al., 2019, arXiv:1901.08573), whose attack raises the divergence.

    The authors start the attack next to the clean input, and we at a random point in the ball.
    """

    beta: float = Field(6, ge=0, allow_inf_nan=False)

    def loss(self, model: Trainee, inputs: Tensor, labels: Tensor) -> Tensor:
        adversarial = model.attack(inputs, model.predict(inputs), divergences)
        clean, attacked = model(inputs), model(adversarial)
        return F.cross_entropy(clean, labels) + self.beta * divergences(attacked, clean).mean()


@dataclass
class Mart(Objective):
    """This is MART (Wang et al., 2020), whose lambda is `beta` here, as in its authors' code.

    The authors start the attack next to the clean input, and we at a random point in the ball.
    """

    beta: float = Field(5, ge=0, allow_inf_nan=False)

    def loss(self, model: Trainee, inputs: Tensor, labels: Tensor) -> Tensor:
        adversarial, truth = model.attack(inputs, labels), labels[:, None]
        clean, attacked = model(inputs), model(adversarial)
        rival = attacked.scatter(1, truth, -torch.inf).argmax(dim=1, keepdim=True)
        # -log(1 - p) of the likeliest wrong class, in a form that stays finite.
        margin = attacked.logsumexp(dim=1) - attacked.scatter(1, rival, -torch.inf).logsumexp(dim=1)
        doubt = 1 - clean.softmax(dim=1).gather(1, truth)[:, 0]
        penalty = margin + self.beta * divergences(attacked, clean) * doubt
        return F.cross_entropy(attacked, labels) + penalty.mean()


OBJECTIVES: dict[str, type[Objective]] = {
    "adversarial": Adversarial,
    "trades": Trades,
    "mart": Mart,
    "freelb": FreeLb,
}


def objective_for(choice: Choice) -> Objective:
    choice = choice._replace(name=METHODS.get(choice.name, choice.name))
    return choice.build("objective", OBJECTIVES, Objective)  # type: ignore[type-abstract]
