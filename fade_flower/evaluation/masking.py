"""Signs that a model hides its gradients rather than being robust (Athalye et al., 2018)."""

import math
from dataclasses import dataclass

from fade_flower.evaluation.accuracy import ROBUST, STEPS, Attacker, Pgd, Score, standard_attack
from fade_flower.evaluation.attackers import RandomSearch
from fade_flower.evaluation.eval_set import EvalSet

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
    eval_set: EvalSet, radius: float, steps: int = STEPS, norm: str = "linf"
) -> list[Check]:
    eval_set = eval_set.sample(SAMPLES)
    samples = len(eval_set.images)
    # How far an image moves when each of its pixels moves by 1.
    whole = math.sqrt(math.prod(eval_set.images.store.shape[1:])) if norm == "l2" else 1
    slack = max(1, TOLERANCE * samples)

    def survivors(attacker: Attacker) -> int:
        """An image without a gradient has survived here: that is what we look for."""
        score = Score.of(eval_set.judge(attacker))
        return score.robust + score.masked

    usual = survivors(Pgd(standard_attack(radius, steps, norm=norm)))
    unbounded = survivors(Pgd(standard_attack(whole, MORE_STEPS * STEPS, norm=norm)))
    longer = survivors(Pgd(standard_attack(radius, MORE_STEPS * steps, norm=norm)))
    searched = int(eval_set.judge(RandomSearch(radius / whole))[:, ROBUST].sum())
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
