"""FedMKD's probe, attention beside a plain mean, and its encoder as FADE's start.

    python benchmarks/fedmkd.py OUT

A second call carries on.
"""

import sys
from pathlib import Path

import numpy as np

from fade_flower.app.comparison.scoring import validation_of
from fade_flower.app.comparison.table import Spread
from fade_flower.app.data.published import load_published
from fade_flower.app.runs.folder import RunFolder
from finishing import finished, print_table

SEEDS, LABELS, RATES = range(3), 200, (0.00875, 0.0175, 0.035, 0.07, 0.14)
SKEWED = {"split": "skew", "num-server-rounds": 8}
ENCODERS: dict[str, dict[str, object]] = {
    "as shipped": {},
    "skewed, attention": SKEWED,
    "skewed, mean": SKEWED | {"strategy-options": "server_epochs = 2, teachers = 'mean'"},
}
FEW = {"dataset": "folder", "epsilon": 0.15, "budgets": "2-modules", "split": "iid"}
FEW |= {"recipe": "textbook"}
FEW |= {"num-clients": 5, "clients-per-round": 5, "num-server-rounds": 20, "local-steps": 3}
FEW |= {"batch-size": 32, "attack-steps": 3, "evaluate-every": 0, "bfloat16-attack": False}


def spreads(runs: list[RunFolder], *keys: str) -> list[str]:
    return [str(Spread.of([run.read_summary()[key] for run in runs])) for key in keys]


def write_few_labels(file: Path) -> None:
    """Of the shipped sample: a few training images, 500 others to tune on, and its test set."""
    sample = load_published("fashion-mnist-sample", "")
    order = np.random.default_rng(0).permutation(len(sample.train))
    assert sample.test
    sets = {"train": sample.train[order[:LABELS]], "val": sample.train[order[-500:]]}
    arrays: dict[str, np.ndarray] = {}
    for role, images in (sets | {"test": sample.test}).items():
        arrays |= {f"x_{role}": images.store[images.rows], f"y_{role}": images.labels}
    np.savez(file, allow_pickle=False, **arrays)


def few_labels(out: Path, name: str, starts: list[str]) -> list[str]:
    def run(seed: int, rate: float) -> RunFolder:
        own = {"data-dir": out / "few.npz", "start-weights": starts[seed], "learning-rate": rate}
        return finished(out / f"{name}-{rate}-{seed}", "fade-plus", FEW, own, {"seed": seed})

    def validation(rate: float) -> float:
        return sum(validation_of(run(0, rate)))

    rate = max(RATES, key=validation)
    runs = [run(seed, rate) for seed in SEEDS]
    return [name, str(rate), *spreads(runs, "clean_accuracy", "pgd_accuracy")]


def main(out: Path) -> None:
    encoders = {
        name: [
            finished(out / f"{at}-{n}", "fedmkd", row, {"seed": n, "evaluate-every": 0})
            for n in SEEDS
        ]
        for at, (name, row) in enumerate(ENCODERS.items())
    }
    keys = "untrained_probe_accuracy", "probe_accuracy"
    rows = [[name, *spreads(runs, *keys)] for name, runs in encoders.items()]
    print_table(["", "before training %", "probe %"], rows)
    write_few_labels(out / "few.npz")
    starts = {"random": [""] * len(SEEDS), "FedMKD": [str(r.path) for r in encoders["as shipped"]]}
    rows = [few_labels(out, name, each) for name, each in starts.items()]
    print_table(["start", "learning-rate", "clean %", "PGD-20 %"], rows)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
