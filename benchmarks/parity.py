"""Compare the accuracy of the fast paths with the plain reference's. `make gpu` runs this.

    python benchmarks/parity.py runs/parity [--device cuda]

A second call carries on. A processor without bfloat16 emulates it, slowly.
"""

import argparse
import json
from itertools import product
from pathlib import Path
from statistics import mean, stdev
from typing import Any
from unittest.mock import patch

import fade_flower

SEEDS = range(3)
WORK = {
    "recipe": "textbook",
    "num-server-rounds": 40,
    "local-steps": 3,
    "attack-steps": 5,
    "evaluate-every": 0,
    "strategy": "fade",
}
PATHS: dict[str, dict[str, object]] = {
    "reference": {"fast-path": False},
    "float32": {"bfloat16-attack": False},
    "bfloat16 attack": {},
    "bfloat16": {"bfloat16-update": True},
    "compiled": {"compile": True, "bfloat16-update": True},
}


def summary_of(folder: Path, given: dict[str, object]) -> dict[str, Any]:
    with patch("fade_flower.federation.node.runtime.has_bfloat16", return_value=True):
        fade_flower.run(WORK, given, out=folder, resume=True, runtime="local", report=False)
    return dict(json.loads((folder / "summary.json").read_text()))


def spread(summaries: list[dict[str, Any]], key: str) -> str:
    percents = [100 * summary[key] for summary in summaries]
    return f"{mean(percents):.1f} ± {stdev(percents):.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    arguments = parser.parse_args()
    names = [name for name in PATHS if name != "compiled" or arguments.device == "cuda"]
    summaries: dict[str, list[dict[str, Any]]] = {name: [] for name in names}
    for name, seed in product(names, SEEDS):
        given = PATHS[name] | {"seed": seed, "device": arguments.device}
        summaries[name].append(summary_of(arguments.out / f"{name}-{seed}", given))
    print("\n| path | clean % | PGD-20 % |\n| --- | --- | --- |")
    for name, each in summaries.items():
        print(f"| {name} | {spread(each, 'clean_accuracy')} | {spread(each, 'pgd_accuracy')} |")


if __name__ == "__main__":
    main()
