"""Accuracy on clean images, and under PGD on the pixels through the whole model."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fade_flower.core.data.samples import Samples, grouped
from fade_flower.core.evaluation.batches import Batches, SeededAttack, with_few_shapes
from fade_flower.core.evaluation.sizing import BATCH, shrinking
from fade_flower.core.options.client import ClientOptions
from fade_flower.core.options.topics import WITH_PGD
from fade_flower.core.seeds import draw_seed, rng
from fade_flower.core.training.attacks import (
    UNBOUNDED,
    AttackSpec,
    eval_mode,
    input_gradient,
    summed_cross_entropy,
)

STEPS = 20

Verdicts = NDArray[np.bool_]
"""A row for each image, with these columns, which `Score` explains."""
CLEAN, ROBUST, SATURATED, MASKED, FOOLED_LATER = COLUMNS = range(5)
Attacker = Callable[[nn.Module, Batches, int], Tensor]
"""An attacker takes a model, images that it gets right and a seed. No size of batch changes its
verdicts."""


class ModelUnderTest(NamedTuple):
    """Holds the model that is tested."""

    model: nn.Module
    for_clean: nn.Module | None = None
    """FedRBN's oracle knows which images are clean, and gives those to another model."""


def standard_attack(radius: float, steps: int = STEPS, *, norm: str = "linf") -> AttackSpec:
    """Return PGD with steps of a quarter of the radius, or as long as crossing the ball takes."""
    return AttackSpec(radius, step_size=radius * max(0.25, 2.5 / steps), steps=steps, norm=norm)


def attack_of(options: ClientOptions, steps: int = STEPS) -> AttackSpec:
    """Return the attack that a run is tested under."""
    attack = standard_attack(options.radius, steps, norm=options.threat)
    return replace(attack, bounds=UNBOUNDED, padded=True) if options.traits.is_padded else attack


@dataclass(frozen=True)
class Score:
    """Counts the images that a test got right."""

    samples: int = 0
    clean: int = 0
    robust: int = 0
    """Right both before and after the attack."""
    saturated: int = 0
    """Cross-entropy gave no gradient, so the margin was attacked instead."""
    masked: int = 0
    """The margin gave none either. These do not count as robust."""
    fooled_later: int = 0
    """These survived the cascade's PGD, but not one of its later attacks."""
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
            found.append(f"These figures lack the data of {self.absent_clients} of the clients.")
        if self.saturated:
            found.append(
                f"Gradients vanished for {self.saturated} of {self.samples} inputs. "
                "They were attacked again on the margin between the logits."
            )
        if self.masked:
            found.append(
                f"The model gives no gradient at all for {self.masked} inputs. PGD cannot test "
                "them, so they count as not robust, and robust accuracy cannot be trusted."
            )
        return found

    def report(self, attack: AttackSpec, name: str = "pgd") -> dict[str, Any]:
        """Return the figures of a test under the attack of this name. `attack` is the run's PGD."""
        has_pgd = name in WITH_PGD
        beside = {"pgd_accuracy": (self.robust + self.fooled_later) / self.samples}
        return {
            "clean_accuracy": self.clean / self.samples,
            "robust_accuracy": self.robust / self.samples,
            **(beside if has_pgd else {}),
            "clean_interval": wilson_interval(self.clean, self.samples),
            "robust_interval": wilson_interval(self.robust, self.samples),
            "samples": self.samples,
            "masked_samples": self.masked,
            "attack": f"pgd-{attack.steps}" if name == "pgd" else name,
            "threat": attack.norm,
            "epsilon": attack.radius,
            "attack_step_size": attack.step_size if has_pgd else None,
            "warnings": self.warnings(),
        }


ByGroup = dict[int, Score]
"""The key is the number of a class or of a client."""


class Scores(NamedTuple):
    total: Score
    by_class: ByGroup
    by_client: ByGroup

    def plus(self, other: "Scores") -> "Scores":
        groups = [self.by_class, other.by_class], [self.by_client, other.by_client]
        return Scores(self.total + other.total, *map(added, groups))


NO_SCORES = Scores(Score(), {}, {})


def added(parts: Iterable[ByGroup]) -> ByGroup:
    totals = defaultdict[int, Score](Score)
    for number, score in (item for part in parts for item in part.items()):
        totals[number] += score
    return dict(totals)


def rows_of(
    scores: Mapping[int, Score], key: str, names: Sequence[str] = ()
) -> list[dict[str, Any]]:
    """Return a summary's row for each score. Each has its name, or else its number, under `key`."""
    return [
        {
            key: names[number] if names else number,
            "samples": score.samples,
            "clean_accuracy": score.clean / score.samples,
            "robust_accuracy": score.robust / score.samples,
        }
        for number, score in sorted(scores.items())
        if score.samples
    ]


def scores_by(groups: NDArray[np.int64], verdicts: Verdicts) -> ByGroup:
    """Return the score of each group that has images."""
    places = enumerate(grouped(groups)) if len(groups) else ()
    return {number: Score.of(verdicts[rows]) for number, rows in places if len(rows)}


def wilson_interval(right: int, samples: int) -> list[float]:
    """Return where the accuracy on all such images lies, with 95% confidence."""
    z = NormalDist().inv_cdf(0.975)
    reach = z * math.sqrt(right * (samples - right) / samples + z**2 / 4)
    return [min(1, max(0, (right + z**2 / 2 + end) / (samples + z**2))) for end in (-reach, reach)]


def margins(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the best wrong logit less the right one. Unlike cross-entropy, it never saturates."""
    wrong = logits.scatter(1, labels[:, None], -torch.inf).amax(dim=1)
    return wrong - logits.gather(1, labels[:, None])[:, 0]


def summed_margin(logits: Tensor, labels: Tensor) -> Tensor:
    return margins(logits, labels).sum()


def is_right(model: nn.Module, inputs: Tensor, labels: Tensor) -> Tensor:
    return is_right_by(model(inputs), labels)


def is_right_by(logits: Tensor, labels: Tensor) -> Tensor:
    return (logits.argmax(dim=1) == labels) & logits.isfinite().all(dim=1)


def verdicts_of(robust: Tensor) -> Tensor:
    """Return the verdicts of images that were right before the attack."""
    verdicts = robust.new_zeros(len(robust), len(COLUMNS))
    verdicts[:, CLEAN], verdicts[:, ROBUST] = True, robust
    return verdicts


@dataclass(frozen=True)
class Pgd:
    """Attacks with PGD. An image is robust if it survives every restart."""

    attack: AttackSpec
    restarts: int = 1

    def __call__(self, model: nn.Module, batches: Batches, seed: int) -> Tensor:
        verdicts = verdicts_of(torch.ones(len(batches), dtype=torch.bool))
        for restart in range(self.restarts if self.attack.radius else 0):
            left = verdicts[:, ROBUST].nonzero()[:, 0]
            for loss, when_flat in ((summed_cross_entropy, SATURATED), (summed_margin, MASKED)):
                if not len(left):
                    break
                attack = SeededAttack(self.attack, seed + restart, loss)
                survived, has_slope = batches[left].map(partial(_outcomes, attack, model)).T
                verdicts[left, ROBUST] = survived & has_slope
                left = left[survived & ~has_slope]
                verdicts[left, when_flat] = True
        return verdicts


def _outcomes(attack: SeededAttack, model: nn.Module, pixels: Tensor, labels: Tensor) -> Tensor:
    """Return for each image whether it survives, and whether it then has a gradient."""
    point = attack(model, pixels, labels)
    has_slope = (input_gradient(model, point, labels, attack.loss).abs() > 0).flatten(1).any(1)
    return torch.stack([is_right(model, point, labels), has_slope], dim=1)


def judge(
    tested: ModelUnderTest,
    images: Samples,
    attacker: Attacker,
    device: torch.device,
    batch_size: int,
    first: int = 0,
) -> Verdicts:
    """Attack the images, and return a verdict for each.

    The attack's starts are the same for every model and seed of training, in any `batch_size`.

    Where the images are a block of a set, `first` is where it begins.
    """
    models = tested.model, tested.for_clean or tested.model
    verdicts = np.zeros((len(images), len(COLUMNS)), dtype=bool)

    def judge_block(start: int, size: int) -> None:
        model, for_clean = (with_few_shapes(each, size, device) for each in models)
        batches = Batches(images[start : start + BATCH], size, device)
        right = batches.map(partial(is_right, for_clean)).nonzero()[:, 0]
        if len(right):
            seed = draw_seed(rng(0, "evaluation", first + start))
            verdicts[start + right.numpy()] = attacker(model, batches[right], seed).numpy()

    with eval_mode(models[0]), eval_mode(models[1]):
        for start in range(0, len(images), BATCH):
            shrinking(partial(judge_block, start), min(batch_size, BATCH))
    return verdicts


def evaluate(
    model: nn.Module,
    images: Samples,
    attack: AttackSpec,
    device: torch.device,
    batch_size: int = BATCH,
) -> Score:
    return Score.of(judge(ModelUnderTest(model), images, Pgd(attack), device, batch_size))
