"""Compare the cascade and PGD-20 with AutoAttack. `docs/evaluation.md` has the table.

python benchmarks/cascade.py OUT [--fashion-mnist FOLDER] [--cifar10 FOLDER]

CIFAR-10's folder holds `train/<class>/` and `test/<class>/`. A second call carries on.
"""

import argparse
import json
import time
from pathlib import Path
from statistics import fmean

from fade_flower.app.runs.assessment import Assessment
from fade_flower.app.runs.folder import RunFolder
from fade_flower.core.evaluation.attackers import AttackChoice
from support.finishing import finished, print_table

ATTACKS = ("pgd", "cascade", "autoattack")
WORK: dict[str, object] = {
    "dataset": "fashion-mnist",
    "budgets": "2-modules",
    "num-server-rounds": 40,
    "local-steps": 6,
    "batch-size": 32,
    "attack-steps": 2,
    "gradient-clip": 1,
    "learning-rate": 0.2,
    "evaluate-every": 0,
    "evaluate-samples": 2,
    "test-samples": 2,
}
L2: dict[str, object] = {"threat": "l2"}
MODELS: dict[str, dict[str, object]] = {
    "fade-auto": {"strategy": "fade-auto"},
    "fade": {"strategy": "fade", "attack-steps": 5},
    "fade-plus": {"strategy": "fade-plus"},
    "fedavg": {"strategy": "fedavg"},
    "heterofl": {"strategy": "heterofl"},
    "fedprophet": {"strategy": "fedprophet", "attack-steps": 5},
    "fade-auto, L2": {"strategy": "fade-auto"} | L2,
    "fade, L2": {"strategy": "fade", "attack-steps": 5} | L2,
}
ON_CIFAR: dict[str, dict[str, object]] = {
    "fade-auto, CIFAR-10": {"strategy": "fade-auto"},
    "fedavg, CIFAR-10, L2": {"strategy": "fedavg"} | L2,
}


def tested(run: RunFolder, attack: str, samples: int) -> dict[str, float]:
    """Return the accuracies in per cent, and the attack's CPU seconds."""
    if not (file := run.path / f"timed-{attack}-{samples}.json").exists():
        settings = run.read_settings().model_copy(update={"test_samples": samples})
        assessment, began = Assessment(run, settings), time.process_time()
        score = assessment.scores(AttackChoice(attack, settings.radius), samples).total
        shares = {name: 100 * getattr(score, name) / samples for name in ("clean", "robust")}
        file.write_text(json.dumps(shares | {"seconds": time.process_time() - began}))
    return dict(json.loads(file.read_text()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--fashion-mnist", default="", help="a copy, in place of a download")
    parser.add_argument("--cifar10", type=Path)
    parser.add_argument("--samples", type=int, default=500)
    arguments = parser.parse_args()
    models = {name: own | {"data-dir": arguments.fashion_mnist} for name, own in MODELS.items()}
    if arguments.cifar10:
        data = {"dataset": "folder", "data-dir": str(arguments.cifar10), "augment": True}
        models |= {name: own | data for name, own in ON_CIFAR.items()}
    runs = {
        name: finished(arguments.out / name.replace(", ", "-"), WORK, own)
        for name, own in models.items()
    }
    rows = {}
    for name, run in runs.items():
        found = [tested(run, attack, arguments.samples) for attack in ATTACKS]
        figures = (each[key] for key in ("robust", "seconds") for each in found)
        rows[name] = [found[0]["clean"], *figures]
    rows["mean"] = [fmean(column) for column in zip(*rows.values(), strict=True)]
    header = ["model", "clean %", *(f"{a} {unit}" for unit in ("%", "s") for a in ATTACKS)]
    print_table(header, ([name, *(f"{n:.1f}" for n in row)] for name, row in rows.items()))


if __name__ == "__main__":
    main()
