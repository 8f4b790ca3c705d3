"""The default test: PGD, and then ever longer attacks on the images that they have nearly fooled.

As in the MM attack (Gao et al., 2022), each later attack raises the margin of one wrong class over
the right one. As in A3 (Liu et al., 2022), the steps go to the images that are closest to failing.
"""

import math
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

from fade_flower.core.evaluation.accuracy import FOOLED_LATER, ROBUST, Pgd, is_right_by
from fade_flower.core.evaluation.batches import Batches, SeededAttack
from fade_flower.core.training.attacks import AttackSpec, ball_around, input_gradient, lengths

MOST_TARGETS = 9
# The steps of each stage, and how near a target must be to get them: the margin that is left, as a
# multiple of what attacks have taken from it so far. They were tuned on validation images.
STAGES = ((3, math.inf), (10, 2.0), (30, 0.5), (100, 0.15))
MOMENTUM = 0.5


@dataclass(frozen=True)
class Cascade:
    """Runs the attacks one after another.

    An image is robust if it survives every attack, and gets no more once one has fooled it.
    """

    attack: AttackSpec
    """The PGD that comes first. The later attacks keep to its ball."""

    def __call__(self, model: nn.Module, batches: Batches, seed: int) -> Tensor:
        verdicts = Pgd(self.attack)(model, batches, seed)
        left = verdicts[:, ROBUST].nonzero()[:, 0]
        if self.attack.radius and len(left):
            fooled = left[self._fooled(model, batches[left], seed)]
            verdicts[fooled, ROBUST], verdicts[fooled, FOOLED_LATER] = False, True
        return verdicts

    def _fooled(self, model: nn.Module, batches: Batches, seed: int) -> Tensor:
        margins = batches.map(partial(_margins_of_wrong_classes, model))
        clean, targets = margins.topk(min(MOST_TARGETS, margins.shape[1] - 1))
        best = clean.clone()
        for stage, (steps, nearness) in enumerate(STAGES, start=1):
            is_near = (-best <= nearness * (best - clean)) | (nearness == math.inf)
            images, ranks = (is_near & ~best.isposinf().any(dim=1, keepdim=True)).nonzero().T
            if not len(images):
                break
            attack = SeededAttack(replace(self.attack, steps=steps), seed + stage)
            pairs = zip(
                batches[images], torch.split(targets[images, ranks], batches.size), strict=True
            )
            found = [_highest_margin(attack, model, *batch, own) for batch, own in pairs]
            best[images, ranks] = best[images, ranks].maximum(torch.cat(found))
        return best.isposinf().any(dim=1)


@torch.no_grad()
def _margins_of_wrong_classes(model: nn.Module, inputs: Tensor, labels: Tensor) -> Tensor:
    logits: Tensor = model(inputs)
    return (logits - logits.gather(1, labels[:, None])).scatter_(1, labels[:, None], -math.inf)


@torch.no_grad()
def _highest_margin(
    seeded: SeededAttack, model: nn.Module, inputs: Tensor, labels: Tensor, targets: Tensor
) -> Tensor:
    """Return each target's highest margin along an ascent, or infinity if the model was wrong."""
    attack, targets, highest = seeded.attack, targets.to(labels), []

    def margin(logits: Tensor, labels: Tensor) -> Tensor:
        found = (logits.gather(1, targets[:, None]) - logits.gather(1, labels[:, None]))[:, 0]
        highest.append(found.detach().masked_fill(~is_right_by(logits, labels), math.inf))
        return found

    ball = ball_around(inputs, attack.radius, attack, seeded.noise(inputs))
    point, velocity = ball.start(), torch.zeros_like(inputs)
    for step in range(attack.steps):
        gradient = input_gradient(model, point, labels, margin)
        velocity.mul_(MOMENTUM).addcdiv_(gradient, lengths(gradient).clamp_(min=1e-30))
        del gradient
        size = attack.radius * (1 + math.cos(math.pi * step / attack.steps))
        ball.project(point.add_(ball.direction(velocity), alpha=size))
    margin(model(point), labels)
    return torch.stack(highest).amax(dim=0).cpu()
