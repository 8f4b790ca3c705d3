"""Allocation beside equal steps at full speed, on the fleet `mixed`. A second call carries on.

    python benchmarks/allocation.py OUT [KEY=VALUE ...]

The goal is the lowest robust accuracy with which any of the runs ends, so that all reach it.
"""

import sys
from pathlib import Path
from statistics import fmean, stdev

from fade_flower.app.runs.folder import RunFolder
from fade_flower.core.options.sources import read_pairs
from fade_flower.methods.energy.totals import Totals
from finishing import SMALL, finished, print_table

SHARED = {"fleet-file": "mixed", "budgets": "2-modules", "evaluate-every": 2}
ROWS: dict[str, dict[str, object]] = {
    **{f"{steps} steps at full speed": {"local-steps": steps} for steps in (3, 6, 15)},
    "`per-device`": {"allocation": "per-device"},
    "`per-device`, `int4`": {"allocation": "per-device", "compression": "int4"},
}
SEEDS, ROBUST = range(3), "validation_robust_accuracy"
HEADER = ["", "mean steps", "rounds", "seconds", "devices, J", "in all, J", "clean %", "PGD-20 %"]


def figures(folder: RunFolder, goal: float) -> list[float]:
    lines, totals, summary = folder.read_metrics(), Totals(), folder.read_summary()
    rounds = next(line["round"] for line in lines if line.get(ROBUST, 0) >= goal)
    for line in lines[:rounds]:  # Validation only tells when the goal is reached.
        totals.add({"energy": line["energy"] | {"validation": {}}})
    steps = fmean(count for line in lines for count in line["local_steps"])
    total, network = totals.account.total, totals.account.joules["communication"]
    accuracies = (100 * summary[f"{kind}_accuracy"] for kind in ("clean", "pgd"))
    return [steps, rounds, totals.simulated_seconds or 0, total - network, total, *accuracies]


def main(out: Path, given: dict[str, object]) -> None:
    runs = {
        name: [
            finished(
                out / f"{place}-{seed}", "fade-plus", SMALL, SHARED, row, given, {"seed": seed}
            )
            for seed in SEEDS
        ]
        for place, (name, row) in enumerate(ROWS.items())
    }
    goal = min(run.read_metrics()[-1][ROBUST] for seeds in runs.values() for run in seeds)
    print(f"To reach {goal:.1%} on validation data:\n")
    rows = []
    for name, seeds in runs.items():
        columns = zip(*(figures(run, goal) for run in seeds), strict=True)
        rows.append([name, *(f"{fmean(each):,.1f} ± {stdev(each):.1f}" for each in columns)])
    print_table(HEADER, rows)


if __name__ == "__main__":
    main(Path(sys.argv[1]), read_pairs(sys.argv[2:]))
