"""Accuracy on clean images, and under PGD on the pixels through the whole model."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fade_flower.data.images import Images, as_tensor
from fade_flower.seeds import draw_seed, rng
from fade_flower.training.pgd import Attack, held_still, input_gradient, pgd, summed_cross_entropy

STEPS = 20
BATCH = 100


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

    def report(self, attack: Attack) -> dict[str, object]:
        return {
            "clean_accuracy": self.clean / self.samples,
            "robust_accuracy": self.robust / self.samples,
            "samples": self.samples,
            "attack": f"pgd-{attack.steps}",
            "epsilon": attack.radius,
            "attack_step_size": attack.step_size,
            "warnings": self.warnings(),
        }


def summed_margin(logits: Tensor, labels: Tensor) -> Tensor:
    """The best wrong logit less the right one. Unlike cross-entropy, it never saturates."""
    wrong = logits.scatter(1, labels[:, None], -torch.inf).amax(dim=1)
    return (wrong - logits.gather(1, labels[:, None])[:, 0]).sum()


def evaluate(
    model: nn.Module, images: Images, attack: Attack, device: torch.device, batch_size: int = BATCH
) -> Score:
    """The attack's starts are the same for every model, whatever seed it was trained with."""
    score = Score()
    with held_still(model):
        for start in range(0, len(images), batch_size):
            batch = images[start : start + batch_size]
            pixels, labels = (
                as_tensor(batch.pixels(), device),
                torch.tensor(batch.labels).to(device),
            )
            score += _score(model, pixels, labels, attack, draw_seed(rng(0, "evaluation", start)))
    return score


def _score(model: nn.Module, pixels: Tensor, labels: Tensor, attack: Attack, seed: int) -> Score:
    def is_right(inputs: Tensor, truth: Tensor) -> Tensor:
        logits: Tensor = model(inputs)
        return (logits.argmax(dim=1) == truth) & logits.isfinite().all(dim=1)

    samples = len(labels)
    right = is_right(pixels, labels)
    pixels, labels = pixels[right], labels[right]
    clean = len(labels)
    if clean == 0 or attack.radius == 0:
        return Score(samples, clean, robust=clean)

    robust, flat_counts = 0, [0, 0]
    for attempt, loss in enumerate([summed_cross_entropy, summed_margin]):
        adversarial = pgd(model, pixels, labels, attack, seed=seed, loss=loss)
        survived = is_right(adversarial, labels)
        has_slope = (
            (input_gradient(model, adversarial, labels, loss).abs() > 0).flatten(1).any(dim=1)
        )
        robust += int((survived & has_slope).sum())
        flat = survived & ~has_slope
        flat_counts[attempt] = int(flat.sum())
        if not flat.any():
            break
        pixels, labels = pixels[flat], labels[flat]
    return Score(samples, clean, robust, *flat_counts)
