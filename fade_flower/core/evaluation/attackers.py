"""Attacks other than PGD: the published AutoAttack, and a search that needs no gradients."""

import logging
import math
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec

import torch
from torch import Tensor, nn

from fade_flower.core.evaluation.accuracy import (
    STEPS,
    Attacker,
    Pgd,
    attack_of,
    is_right,
    margins,
    verdicts_of,
)
from fade_flower.core.evaluation.batches import Batches
from fade_flower.core.evaluation.cascade import Cascade
from fade_flower.core.evaluation.sizing import BATCH
from fade_flower.core.options.client import ClientOptions
from fade_flower.errors import missing_extra

# Targeted APGD's loss compares the four highest logits.
CLASSES_FOR_TARGETED_APGD = 4
# AutoAttack keeps some dozens of copies of the images that it is given: this many numbers each.
NUMBERS_FOR_AUTOATTACK = 2**21


def require_autoattack() -> None:
    if find_spec("pyautoattack") is None:
        raise missing_extra("AutoAttack", "autoattack")


def autoattack_parts(classes: int) -> list[str]:
    targeted = ["apgd-t"] if classes >= CLASSES_FOR_TARGETED_APGD else []
    return ["apgd-ce", *targeted, "fab-t", "square"]


class _Contiguous(nn.Module):
    """Gives a model's input a contiguous gradient.

    AutoAttack calls `view` on gradients, which fails on those laid out channels-last.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixels: Tensor) -> Tensor:
        pixels = pixels.view_as(pixels)
        if pixels.requires_grad:
            pixels.register_hook(torch.Tensor.contiguous)  # type: ignore[no-untyped-call]
        logits: Tensor = self.model(pixels)
        return logits


class _InChunks(nn.Module):
    """Runs `size` images at a time. The backward pass makes each piece's activations again."""

    def __init__(self, model: nn.Module, size: int) -> None:
        super().__init__()
        self.model, self.size = model, size

    def forward(self, pixels: Tensor) -> Tensor:
        chunks = torch.split(pixels, self.size)
        if len(chunks) > 1 and pixels.requires_grad and torch.is_grad_enabled():
            from torch.utils.checkpoint import checkpoint  # In torch 2.7, this imports SymPy.

            return torch.cat([checkpoint(self.model, each, use_reentrant=False) for each in chunks])
        return torch.cat([self.model(each) for each in chunks])


@dataclass(frozen=True)
class AutoAttack:
    """Runs the standard AutoAttack (Croce and Hein, 2020), with no more targets than classes."""

    radius: float
    classes: int
    norm: str = "linf"

    def __call__(self, model: nn.Module, batches: Batches, seed: int) -> Tensor:
        """Attack the images, and return their verdicts.

        AutoAttack draws for all its images at once, so their number follows from their size alone.
        """
        at_once = max(1, NUMBERS_FOR_AUTOATTACK // math.prod(batches.samples.store.shape[1:]))
        attack = partial(self._verdicts, _InChunks(model, batches.size), seed)
        return replace(batches, size=at_once).map(attack)

    def _verdicts(self, model: nn.Module, seed: int, pixels: Tensor, labels: Tensor) -> Tensor:
        import pyautoattack

        if self.radius == 0:
            return verdicts_of(is_right(model, pixels, labels))
        logging.getLogger("auto-attack").setLevel(logging.ERROR)
        attack = pyautoattack.AutoAttack(
            _Contiguous(model).eval(),
            norm=self.norm.capitalize(),
            eps=self.radius,
            seed=seed % 2**32,
            device=pixels.device,
        )
        attack.attacks_to_run = autoattack_parts(self.classes)
        targets = min(9, self.classes - 1)
        attack.apgd_targeted.n_target_classes = attack.fab.n_target_classes = targets
        adversarial, _ = attack.run_standard_evaluation(pixels, labels, batch_size=len(labels))
        return verdicts_of(is_right(model, adversarial, labels))


@dataclass(frozen=True)
class RandomSearch:
    """Sets a random square to a corner of the ball, and keeps it if the margin grows.

    A short form of the Square Attack (Andriushchenko et al., 2020).
    """

    radius: float
    queries: int = 300

    def __call__(self, model: nn.Module, batches: Batches, seed: int) -> Tensor:
        count, found = len(batches), []
        places = torch.split(torch.arange(count), batches.size)
        for (pixels, labels), own in zip(batches, places, strict=True):
            found.append(self._search(model, pixels, labels, seed, own, count).cpu())
        return torch.cat(found)

    @torch.no_grad()
    def _search(
        self, model: nn.Module, pixels: Tensor, labels: Tensor, seed: int, own: Tensor, count: int
    ) -> Tensor:
        """Search around one batch, and return its verdicts.

        This draws for all `count` images, and uses the rows that are this batch's `own`.
        """
        generator = torch.Generator().manual_seed(seed)
        _, channels, height, width = pixels.shape

        def corner(columns: int) -> Tensor:
            signs = 2 * torch.randint(2, (count, channels, 1, columns), generator=generator) - 1
            return (pixels + self.radius * signs[own].to(pixels)).clamp(0, 1)

        point = corner(width)
        best = margins(model(point), labels)
        for query in range(self.queries):
            side = max(1, round(min(height, width) * 0.5 * (1 - query / self.queries) ** 2))
            top, left = (
                int(torch.randint(size - side + 1, (), generator=generator))
                for size in (height, width)
            )
            square = ..., slice(top, top + side), slice(left, left + side)
            trial = point.clone()
            trial[square] = corner(1)[square]
            margin = margins(model(trial), labels)
            gains = margin > best
            point[gains], best[gains] = trial[gains], margin[gains]
        return verdicts_of(is_right(model, point, labels))


@dataclass(frozen=True)
class AttackChoice:
    """Names an attack on the whole model, in a form that can travel."""

    name: str
    """`cascade`, `pgd`, `search`, or the task's strong attack."""
    radius: float
    steps: int = STEPS
    restarts: int = 1

    def block(self, usual: int) -> int:
        """Return the images in a block of its test. AutoAttack is costly to start for each."""
        return BATCH if self.name == "autoattack" else usual

    def attacker(self, classes: int, options: ClientOptions) -> Attacker:
        options = options.model_copy(update={"epsilon": self.radius})
        if self.name == "pgd":
            return Pgd(attack_of(options, self.steps), self.restarts)
        if self.name == "cascade":
            return Cascade(attack_of(options))
        if self.name == "search":
            return RandomSearch(self.radius)
        require_autoattack()
        return AutoAttack(self.radius, classes, options.threat)
