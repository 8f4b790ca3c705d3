"""What `compression` saves, and what it costs in accuracy. A second call carries on.

    python benchmarks/compression.py OUT [CONFIG] [KEY=VALUE ...]

Without a CONFIG, `fade-plus` trains from fresh weights on Fashion-MNIST.
"""

import sys
from pathlib import Path
from statistics import fmean

from fade_flower.app.comparison.table import Spread
from fade_flower.core.options.sources import read_pairs
from support.finishing import SMALL, finished, print_table

FRESH = "fade-plus", SMALL, {"budgets": "2-modules", "num-server-rounds": 100, "test-samples": 5000}
SEEDS = range(3)


def main(out: Path, words: list[str]) -> None:
    configs, rows = [word for word in words if "=" not in word] or FRESH, []
    given, whole = read_pairs(word for word in words if "=" in word), 0.0
    for name in ("none", "int8", "int4"):
        own = [{"compression": name, "seed": seed} for seed in SEEDS]
        folders = (finished(out / f"{name}-{each['seed']}", *configs, given, each) for each in own)
        runs = [folder.read_summary() for folder in folders]
        moved = fmean(run["energy"]["bytes_down"] + run["energy"]["bytes_up"] for run in runs)
        whole = whole or moved
        scores = (Spread.of([run[f"{k}_accuracy"] for run in runs]) for k in ("clean", "pgd"))
        rows.append([f"`{name}`", f"{moved / 1e6:,.0f}", f"{moved / whole:.1%}", *map(str, scores)])
    print_table(["compression", "MB", "of the whole", "clean %", "PGD-20 %"], rows)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
