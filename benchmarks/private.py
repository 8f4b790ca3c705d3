"""Accuracy at a few values of privacy's epsilon. A second call carries on.

    python benchmarks/private.py OUT [KEY=VALUE ...]

The first row has the same federation without clipping or noise, at the better of two rates. Noise
does not follow the seed, so the other rows repeat only within their spread.
"""

import sys
from pathlib import Path

from fade_flower.app.comparison.scoring import validation_of
from fade_flower.app.comparison.table import Spread
from fade_flower.app.runs.folder import RunFolder
from fade_flower.core.options.sources import read_pairs
from support.finishing import SMALL, finished, print_table

SHARED: dict[str, object] = {"num-clients": 5000, "clients-per-round": 200, "local-steps": 1}
SHARED |= {"num-server-rounds": 30, "budgets": "2-modules", "norm": "group"}
RATE, OTHER_RATE = 0.3, 0.1
EPSILONS, SEEDS = (8, 3, 1), range(2)


def run(out: Path, given: dict[str, object], epsilon: float, rate: float, seed: int) -> RunFolder:
    own = {"dp-epsilon": epsilon, "learning-rate": rate, "seed": seed}
    return finished(out / f"{epsilon}-{rate}-{seed}", "fade-plus", SMALL, SHARED, given, own)


def main(out: Path, given: dict[str, object]) -> None:
    best = max((RATE, OTHER_RATE), key=lambda rate: sum(validation_of(run(out, given, 0, rate, 0))))
    rows = []
    for epsilon, rate in ({0: best} | dict.fromkeys(EPSILONS, RATE)).items():
        found = [run(out, given, epsilon, rate, seed).read_summary() for seed in SEEDS]
        noise = found[0].get("privacy", {}).get("noise_multiplier", 0)
        spreads = (Spread.of([s[f"{k}_accuracy"] for s in found]) for k in ("clean", "pgd"))
        rows.append([str(epsilon or "no privacy"), str(rate), f"{noise:.2f}", *map(str, spreads)])
    print_table(["epsilon", "learning-rate", "noise", "clean %", "PGD-20 %"], rows)


if __name__ == "__main__":
    main(Path(sys.argv[1]), read_pairs(sys.argv[2:]))
