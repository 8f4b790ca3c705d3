"""Signs that a model hides its gradients rather than being robust (Athalye et al., 2018)."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from fade_flower.core.evaluation.accuracy import STEPS, Score
from fade_flower.core.evaluation.attackers import AttackChoice

SAMPLES = 100
MORE_STEPS = 5
"""Times as many."""
# In shares of the images. Attacks from random starts differ by an image or two.
TOLERANCE = 0.05


@dataclass(frozen=True)
class Check:
    name: str
    passed: bool
    finding: str


def check_masking(
    score_under: Callable[[AttackChoice], Score],
    shape: tuple[int, ...],
    radius: float,
    steps: int = STEPS,
    norm: str = "linf",
) -> list[Check]:
    """Run the checks for masked gradients.

    `score_under` attacks the same `SAMPLES` images each time.
    """
    # How far an image moves when each of its pixels moves by 1.
    whole = math.sqrt(math.prod(shape)) if norm == "l2" else 1
    attacks = (radius, steps), (whole, MORE_STEPS * STEPS), (radius, MORE_STEPS * steps)
    scores = [score_under(AttackChoice("pgd", *attack)) for attack in attacks]
    # An image without a gradient has survived here: that is what we look for.
    usual, unbounded, longer = (score.robust + score.masked for score in scores)
    searched = score_under(AttackChoice("search", radius / whole)).robust
    samples = scores[0].samples
    slack = max(1, TOLERANCE * samples)
    against = f"of {samples} images, against {usual} under PGD-{steps}"
    return [
        Check(
            "huge radius",
            unbounded <= slack,
            f"{unbounded} of {samples} images survive radius {whole:.3g}",
        ),
        Check(
            "more steps",
            abs(longer - usual) <= slack,
            f"PGD-{MORE_STEPS * steps} leaves {longer} {against}",
        ),
        Check("black box", searched >= usual - slack, f"random search leaves {searched} {against}"),
    ]


def masking_warning(failed: list[Check], *, is_doubtful: bool) -> str:
    """Return what these checks mean for a figure, which `is_doubtful` if it rests on gradients."""
    verdict = (
        "The robust accuracy cannot be trusted, and is likely too high. Use AutoAttack"
        if is_doubtful
        else "PGD is no fair test of this model, so quote only AutoAttack's figure"
    )
    return f"{verdict}: {'; '.join(check.finding for check in failed)}."
