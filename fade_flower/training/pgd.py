"""Projected gradient descent (Madry et al., 2018), for pixels and features."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Loss = Callable[[Tensor, Tensor], Tensor]
Bounds = tuple[float, float]
Number = float | Tensor
"""A recorded step keeps a float for ever, but reads a tensor anew each time."""

PIXELS, UNBOUNDED = (0.0, 1.0), (-math.inf, math.inf)


@dataclass(frozen=True)
class Attack:
    radius: float
    step_size: float
    steps: int
    bounds: Bounds = PIXELS
    """The range of valid inputs: pixels by default, `(0, inf)` after a ReLU."""
    norm: Literal["linf", "l2"] = "linf"


class Stride(NamedTuple):
    radius: Number
    step_size: Number


def add_scaled(tensor: Tensor, addend: Tensor, factor: Number) -> None:
    if isinstance(factor, Tensor):
        tensor.addcmul_(addend, factor)
    else:
        tensor.add_(addend, alpha=factor)


def lengths(batch: Tensor) -> Tensor:
    """Each sample's L2 norm, in a shape that multiplies the batch."""
    norms: Tensor = torch.linalg.vector_norm(batch, dim=tuple(range(1, batch.ndim)), keepdim=True)
    return norms


class _Box:
    """The L-inf ball."""

    def __init__(self, centre: Tensor, radius: Number, bounds: Bounds) -> None:
        self.low = (centre - radius).clamp_(*bounds)
        self.high = (centre + radius).clamp_(*bounds)

    def direction(self, gradient: Tensor) -> Tensor:
        return gradient.sign_()

    def project(self, point: Tensor) -> None:
        point.clamp_(self.low, self.high)


class _Sphere:
    """The L2 ball."""

    def __init__(self, centre: Tensor, radius: Number, bounds: Bounds) -> None:
        self.centre, self.radius, self.bounds = centre, radius, bounds

    def direction(self, gradient: Tensor) -> Tensor:
        return gradient.div_(lengths(gradient).clamp_(min=1e-30))

    def project(self, point: Tensor) -> None:
        shrink = (self.radius / lengths(point.sub_(self.centre))).clamp_(max=1)
        point.mul_(shrink).add_(self.centre).clamp_(*self.bounds)


def summed_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    # A sum, so that a sample's gradient does not depend on how many are attacked with it.
    return F.cross_entropy(logits, labels, reduction="sum")


@contextmanager
def held_still(model: nn.Module) -> Iterator[None]:
    """Eval mode and no gradients for the weights; afterwards every flag is as it was."""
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


def in_pieces(batch: Tensor, pieces: int) -> tuple[Tensor, ...]:
    return torch.tensor_split(batch, min(pieces, len(batch)))


def input_gradient(model: nn.Module, inputs: Tensor, labels: Tensor, loss: Loss) -> Tensor:
    with torch.enable_grad():
        inputs = inputs.detach().requires_grad_()
        return torch.autograd.grad(loss(model(inputs), labels), inputs)[0]


def pgd(
    model: nn.Module,
    inputs: Tensor,
    labels: Tensor,
    attack: Attack,
    *,
    seed: int,
    pieces: int = 1,
    loss: Loss = summed_cross_entropy,
) -> Tensor:
    """Adversarial inputs, from a random start. In `pieces`, they are the same."""
    if attack.radius == 0:
        return inputs
    stride = Stride(attack.radius, attack.step_size)
    return climb(model, inputs, labels, noise_like(inputs, seed), attack, stride, pieces, loss)


def noise_like(inputs: Tensor, seed: int) -> Tensor:
    """Uniform in [0, 1). Drawn in the default layout, so that a seed means the same in any."""
    generator = torch.Generator(inputs.device).manual_seed(seed)
    noise = torch.rand(inputs.shape, generator=generator, device=inputs.device)
    return torch.empty_like(inputs).copy_(noise)


def climb(
    model: nn.Module,
    inputs: Tensor,
    labels: Tensor,
    noise: Tensor,
    attack: Attack,
    stride: Stride,
    pieces: int = 1,
    loss: Loss = summed_cross_entropy,
) -> Tensor:
    """Turn `noise` into adversarial inputs, in place. `stride` stands in for the attack's own."""
    adversarial = noise.sub_(0.5).mul_(2 * stride.radius).add_(inputs)
    split = (in_pieces(tensor, pieces) for tensor in (adversarial, inputs, labels))
    with held_still(model):
        for point, clean, truth in zip(*split, strict=True):
            ball = (_Box if attack.norm == "linf" else _Sphere)(clean, stride.radius, attack.bounds)
            ball.project(point)
            for _ in range(attack.steps):
                direction = ball.direction(input_gradient(model, point, truth, loss))
                add_scaled(point, direction, stride.step_size)
                del direction
                ball.project(point)
            del ball
    return adversarial
