"""Accuracy on clean images, and under PGD on the pixels through the whole model."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fade_flower.data.images import Images, as_tensor
from fade_flower.seeds import draw_seed, rng
from fade_flower.training.pgd import Attack, held_still, input_gradient, pgd, summed_cross_entropy

STEPS = 20
BATCH = 100

Verdicts = NDArray[np.bool_]
"""A row for each image, with these columns, which `Score` explains."""
CLEAN, ROBUST, SATURATED, MASKED = COLUMNS = range(4)
Attacker = Callable[[nn.Module, Tensor, Tensor, int], Tensor]
"""From a model, images that it gets right, their labels and a seed, to their verdicts."""


class Subject(NamedTuple):
    """What is tested."""

    model: nn.Module
    for_clean: nn.Module | None = None
    """FedRBN's oracle knows which images are clean, and gives those to another model."""


def standard_attack(radius: float, steps: int = STEPS) -> Attack:
    """Steps of a quarter of the radius, or longer if that could not cross the ball."""
    return Attack(radius, step_size=radius * max(0.25, 2.5 / steps), steps=steps)


@dataclass(frozen=True)
class Score:
    """Counts of images."""

    samples: int = 0
    clean: int = 0
    robust: int = 0
    """Right both before and after the attack."""
    saturated: int = 0
    """Cross-entropy gave no gradient, so the margin was attacked instead."""
    masked: int = 0
    """The margin gave none either. These do not count as robust."""
    absent_clients: int = 0
    """Where devices hold the images: those that gave no score."""

    @classmethod
    def of(cls, verdicts: Verdicts) -> "Score":
        return cls(len(verdicts), *map(int, verdicts.sum(axis=0)))

    def __add__(self, other: "Score") -> "Score":
        return Score(**{name: count + vars(other)[name] for name, count in vars(self).items()})

    def warnings(self) -> list[str]:
        found = []
        if self.absent_clients:
            found.append(f"These figures lack the images of {self.absent_clients} of the clients.")
        if self.saturated:
            found.append(
                f"Gradients vanished for {self.saturated} of {self.samples} images. "
                "They were attacked again on the margin between the logits."
            )
        if self.masked:
            found.append(
                f"The model gives no gradient at all for {self.masked} images. PGD cannot test "
                "them, so they count as not robust, and robust accuracy cannot be trusted."
            )
        return found

    def report(self, attack: Attack) -> dict[str, Any]:
        return {
            "clean_accuracy": self.clean / self.samples,
            "robust_accuracy": self.robust / self.samples,
            "clean_interval": wilson_interval(self.clean, self.samples),
            "robust_interval": wilson_interval(self.robust, self.samples),
            "samples": self.samples,
            "masked_samples": self.masked,
            "attack": f"pgd-{attack.steps}",
            "epsilon": attack.radius,
            "attack_step_size": attack.step_size,
            "warnings": self.warnings(),
        }


def wilson_interval(right: int, samples: int) -> list[float]:
    """Where the accuracy on all such images lies, with 95% confidence."""
    z = NormalDist().inv_cdf(0.975)
    reach = z * math.sqrt(right * (samples - right) / samples + z**2 / 4)
    return [min(1, max(0, (right + z**2 / 2 + end) / (samples + z**2))) for end in (-reach, reach)]


def margins(logits: Tensor, labels: Tensor) -> Tensor:
    """The best wrong logit less the right one. Unlike cross-entropy, it never saturates."""
    wrong = logits.scatter(1, labels[:, None], -torch.inf).amax(dim=1)
    return wrong - logits.gather(1, labels[:, None])[:, 0]


def summed_margin(logits: Tensor, labels: Tensor) -> Tensor:
    return margins(logits, labels).sum()


def is_right(model: nn.Module, inputs: Tensor, labels: Tensor) -> Tensor:
    logits: Tensor = model(inputs)
    return (logits.argmax(dim=1) == labels) & logits.isfinite().all(dim=1)


def verdicts_of(robust: Tensor) -> Tensor:
    """For images that were right before the attack."""
    return torch.stack([torch.ones_like(robust), robust, *[torch.zeros_like(robust)] * 2], dim=1)


@dataclass(frozen=True)
class Pgd:
    """An image is robust if it survives every restart."""

    attack: Attack
    restarts: int = 1

    def __call__(self, model: nn.Module, pixels: Tensor, labels: Tensor, seed: int) -> Tensor:
        verdicts = verdicts_of(torch.ones_like(labels, dtype=torch.bool))
        for restart in range(self.restarts if self.attack.radius else 0):
            left = verdicts[:, ROBUST].nonzero()[:, 0]
            for loss, when_flat in ((summed_cross_entropy, SATURATED), (summed_margin, MASKED)):
                if not len(left):
                    break
                truth = labels[left]
                point = pgd(model, pixels[left], truth, self.attack, seed=seed + restart, loss=loss)
                survived = is_right(model, point, truth)
                has_slope = (input_gradient(model, point, truth, loss).abs() > 0).flatten(1).any(1)
                verdicts[left, ROBUST] = survived & has_slope
                left = left[survived & ~has_slope]
                verdicts[left, when_flat] = True
        return verdicts


def judge(
    subject: Subject,
    images: Images,
    attacker: Attacker,
    device: torch.device,
    batch_size: int,
    first: int = 0,
) -> Verdicts:
    """The attack's starts are the same for every model, whatever seed it was trained with.

    Where the images are a slice of a set, `first` is where it begins.
    """
    model, for_clean = subject.model, subject.for_clean or subject.model
    verdicts = np.zeros((len(images), len(COLUMNS)), dtype=bool)
    with held_still(model), held_still(for_clean):
        for start in range(0, len(images), batch_size):
            batch, rows = images[start : start + batch_size], verdicts[start : start + batch_size]
            pixels, labels = (
                as_tensor(batch.pixels(), device),
                torch.tensor(batch.labels).to(device),
            )
            right = is_right(for_clean, pixels, labels)
            pixels, labels = pixels[right], labels[right]
            if len(labels):
                seed = draw_seed(rng(0, "evaluation", first + start))
                rows[right.cpu().numpy()] = attacker(model, pixels, labels, seed).cpu().numpy()
    return verdicts


def evaluate(
    model: nn.Module, images: Images, attack: Attack, device: torch.device, batch_size: int = BATCH
) -> Score:
    return Score.of(judge(Subject(model), images, Pgd(attack), device, batch_size))
