"""Attacks on pixels and on features: the ball that each norm allows, and the search within it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from pydantic import Field
from pydantic.dataclasses import dataclass as checked_dataclass
from torch import Tensor, nn

from fade_flower.core.options.choices import Choice

Loss = Callable[[Tensor, Tensor], Tensor]
"""A loss takes logits and targets, and gives a number for each sample, or their sum."""
Gradient = Callable[[Tensor], Tensor]
Bounds = tuple[float, float]
Number = float | Tensor
"""A recorded step keeps a float for ever, but reads a tensor anew each time."""

PIXELS, UNBOUNDED = (0.0, 1.0), (-math.inf, math.inf)
PGD = Choice("pgd")


@dataclass(frozen=True)
class AttackSpec:
    radius: float
    step_size: float
    steps: int
    bounds: Bounds = PIXELS
    """The range of valid inputs: pixels by default, `(0, inf)` after a ReLU."""
    norm: str = "linf"
    method: Choice = PGD
    padded: bool = False
    """Inputs are sequences, and a place that is all zeros is padding, which stays so."""


def add_scaled(tensor: Tensor, addend: Tensor, factor: Number) -> Tensor:
    if isinstance(factor, Tensor):
        return tensor.addcmul_(addend, factor)
    return tensor.add_(addend, alpha=factor)


def lengths(batch: Tensor, order: float = 2) -> Tensor:
    """Return each sample's norm, in a shape that multiplies the batch."""
    norms: Tensor = torch.linalg.vector_norm(batch, order, tuple(range(1, batch.ndim)), True)
    return norms


def is_padding(sequences: Tensor) -> Tensor:
    return (sequences == 0).all(dim=-1, keepdim=True)


class Ball(ABC):
    """Holds the valid inputs within `radius` of each sample of `centre`, in the threat's norm."""

    _padding: Tensor | None = None

    def __init__(self, centre: Tensor, radius: Number, bounds: Bounds, *noise: Tensor) -> None:
        self.centre, self.radius, self._bounds, self._noise = centre, radius, bounds, list(noise)

    def start(self) -> Tensor:
        """Return a point drawn uniformly from the ball, and clipped to the valid inputs."""
        return self.project(self._drawn_offset().add_(self.centre))

    def moved(self, reach: float) -> "Ball":
        """Return a ball of the same radius, around a valid input drawn within `reach` radii."""
        centre = self._drawn_offset().mul_(reach).add_(self.centre).clamp_(*self._bounds)
        moved = type(self)(centre, self.radius, self._bounds)
        moved._padding = self._padding
        return moved

    def _drawn_offset(self) -> Tensor:
        noise = self._noise.pop() if self._noise else torch.rand_like(self.centre)
        return self._offset(
            noise if self._padding is None else noise.masked_fill_(self._padding, 0.5)
        )

    def direction(self, gradient: Tensor) -> Tensor:
        """Return the step of length 1 that goes furthest along this gradient."""
        return self._direction(gradient.clone())

    @abstractmethod
    def project(self, point: Tensor) -> Tensor:
        """Move the point into the ball, in place, and return it."""

    @abstractmethod
    def _direction(self, gradient: Tensor) -> Tensor:
        """Turn the gradient into the direction of steepest ascent, in place."""

    @abstractmethod
    def _offset(self, noise: Tensor) -> Tensor:
        """Turn noise that is uniform in [0, 1) into an offset from the centre, in place."""


class LinfBall(Ball):
    def __init__(self, centre: Tensor, radius: Number, bounds: Bounds, *noise: Tensor) -> None:
        super().__init__(centre, radius, bounds, *noise)
        self._low, self._high = (centre - radius).clamp_(*bounds), (centre + radius).clamp_(*bounds)

    def _direction(self, gradient: Tensor) -> Tensor:
        return gradient.sign_()

    def project(self, point: Tensor) -> Tensor:
        return point.clamp_(self._low, self._high)

    def _offset(self, noise: Tensor) -> Tensor:
        return noise.sub_(0.5).mul_(2 * self.radius)


class L2Ball(Ball):
    def _direction(self, gradient: Tensor) -> Tensor:
        # Scaled first, since the squares of a confident model's gradient underflow.
        gradient.div_(lengths(gradient, math.inf).clamp_(min=torch.finfo(gradient.dtype).tiny))
        return gradient.div_(lengths(gradient).clamp_(min=1e-30))

    def project(self, point: Tensor) -> Tensor:
        shrink = (self.radius / lengths(point.sub_(self.centre)).clamp_(min=1e-30)).clamp_(max=1)
        return point.mul_(shrink).add_(self.centre).clamp_(*self._bounds)

    def _offset(self, noise: Tensor) -> Tensor:
        # A normal vector has a uniform direction, and the quantile of its length is uniform too.
        normal = noise.clamp_(min=2**-25).mul_(2).sub_(1).erfinv_().mul_(math.sqrt(2))
        length = lengths(normal).clamp_(min=1e-30)
        size: Number = math.prod(noise.shape[1:])
        if self._padding is not None:
            size = size - noise.shape[-1] * self._padding.sum(dim=1, keepdim=True)
        quantile = torch.special.gammainc(torch.zeros_like(length) + size / 2, length.square() / 2)
        return normal.mul_(self.radius * quantile ** (1 / size) / length)


BALLS: dict[str, type[Ball]] = {"linf": LinfBall, "l2": L2Ball}


def ball_around(centre: Tensor, radius: Number, attack: AttackSpec, noise: Tensor) -> Ball:
    ball = BALLS[attack.norm](centre, radius, attack.bounds, noise)
    ball._padding = is_padding(centre) if attack.padded else None
    return ball


class Attack(ABC):
    """This is the base of an attack for training. Its constructor is given the `attack-options`."""

    @abstractmethod
    def perturb(self, ball: Ball, gradient: Gradient, steps: int, step_size: Number) -> Tensor:
        """Return a point of the ball with a high loss. `gradient(point)` is the loss's gradient."""


def _ascend(point: Tensor, ball: Ball, gradient: Gradient, steps: int, step_size: Number) -> Tensor:
    for _ in range(steps):
        ball.project(add_scaled(point, ball._direction(gradient(point)), step_size))
    return point


class ProjectedGradient(Attack):
    """Attacks with PGD (Madry et al., 2018)."""

    def perturb(self, ball: Ball, gradient: Gradient, steps: int, step_size: Number) -> Tensor:
        return _ascend(ball.start(), ball, gradient, steps, step_size)


@checked_dataclass
class NoisyFgsm(Attack):
    """N-FGSM (de Jorge et al., 2022, arXiv:2202.01181) adds noise, and then steps by the radius.

    The result may lie outside the ball. More steps, which are ours, are PGD around the noisy input.
    """

    noise: float = Field(2, ge=0, le=10)
    """The noise is measured in radii."""

    def perturb(self, ball: Ball, gradient: Gradient, steps: int, step_size: Number) -> Tensor:
        ball = ball.moved(self.noise)
        return _ascend(ball.centre.clone(), ball, gradient, steps, step_size)


ATTACKS: dict[str, type[Attack]] = {"pgd": ProjectedGradient, "n-fgsm": NoisyFgsm}


def attack_for(choice: Choice) -> Attack:
    return choice.build("attack", ATTACKS, Attack)  # type: ignore[type-abstract]


def summed_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    # A sum, so that a sample's gradient does not depend on how many are attacked with it.
    return F.cross_entropy(logits, labels, reduction="sum")


@contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    """Put the model in eval mode with no gradients for its weights, and then restore every flag."""
    training = [module for module in model.modules() if module.training]
    learning = [parameter for parameter in model.parameters() if parameter.requires_grad]

    def switch(on: bool) -> None:
        for module in training:
            module.training = on
        for parameter in learning:
            parameter.requires_grad_(on)

    switch(False)
    try:
        yield
    finally:
        switch(True)


def in_chunks(batch: Tensor, chunks: int) -> tuple[Tensor, ...]:
    return torch.tensor_split(batch, min(chunks, len(batch)))


def input_gradient(model: nn.Module, inputs: Tensor, labels: Tensor, loss: Loss) -> Tensor:
    with torch.enable_grad():
        inputs = inputs.detach().requires_grad_()
        return torch.autograd.grad(loss(model(inputs), labels).sum(), inputs)[0]


def noise_like(inputs: Tensor, seed: int | torch.Generator) -> Tensor:
    """Return noise that is uniform in [0, 1), shaped like the inputs.

    It is drawn in the default layout, so that a seed means the same in any.
    """
    generator = generator_for(inputs, seed) if isinstance(seed, int) else seed
    noise = torch.rand(inputs.shape, generator=generator, device=inputs.device)
    return torch.empty_like(inputs).copy_(noise)


def generator_for(inputs: Tensor, seed: int) -> torch.Generator:
    return torch.Generator("cpu" if inputs.is_meta else inputs.device).manual_seed(seed)


def pgd(
    model: nn.Module,
    inputs: Tensor,
    labels: Tensor,
    attack: AttackSpec,
    *,
    seed: int | Tensor,
    chunks: int = 1,
    loss: Loss = summed_cross_entropy,
) -> Tensor:
    """Return adversarial inputs, which are the same in any `chunks`.

    For `seed`, give a number or its noise.
    """
    if attack.radius == 0:
        return inputs
    noise = seed if isinstance(seed, Tensor) else noise_like(inputs, seed)
    with eval_mode(model):
        split = (in_chunks(tensor, chunks) for tensor in (noise, inputs, labels))
        for own, clean, truth in zip(*split, strict=True):
            ball = ball_around(clean, attack.radius, attack, own)
            gradient = partial(input_gradient, model, labels=truth, loss=loss)
            ProjectedGradient().perturb(ball, gradient, attack.steps, attack.step_size)
            del ball
    return noise
