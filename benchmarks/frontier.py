"""What each way to train in little memory costs in accuracy, time and traffic.

    python benchmarks/frontier.py accuracy FLOWERS [--only streamed lora]
    python benchmarks/frontier.py costs [--only ViT-B "ResNet.*streamed"]
    python benchmarks/frontier.py show

Each result is appended to a file, and a call measures only the rows that the file lacks. It ends by
printing the tables and drawing the figure. `docs/memory.md` explains the method.
"""

import argparse
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

import fade_flower
from fade_flower.app.data.loading import load_data
from fade_flower.app.runs.folder import RunFolder
from fade_flower.app.runs.trained import read_spec
from fade_flower.core.data.samples import Samples
from fade_flower.core.evaluation.accuracy import attack_of, evaluate
from memory import read_rows
from support.frontier_costs import MODELS, Line, step_costs
from support.frontier_figure import KINDS, draw, tables

ROOT = Path(__file__).resolve().parent.parent
FEDERATION: Line = {
    "model": "timm:vit_tiny_patch16_224.augreg_in21k_ft_in1k",
    "dataset": "folder",
    "image-size": 64,
    "epsilon": "4/255",
    "num-clients": 20,
    "clients-per-round": 3,
    "split": "dirichlet",
    "dirichlet-alpha": 1,
    "recipe": "one-step",
    "logit-adjustment": 1,
    "device": "cpu",
}
# The script scores the kept rounds itself, and validates with a cheaper attack than a run does.
UNSCORED: Line = {"evaluate-every": 0, "evaluate-samples": 1, "test-samples": 1, "report": False}
METHODS: dict[str, Line] = {
    "streamed": {"strategy": "fade-auto", "budgets": "24MiB"},
    "lora": {"strategy": "fade-auto", "budgets": "full", "trainable": "lora"},
    "fade-exact": {"strategy": "fade-exact", "budgets": "3-modules"},
    "fade-plus": {"strategy": "fade-plus", "budgets": "3-modules"},
    "fade": {"strategy": "fade", "budgets": "3-modules"},
}
ROUNDS, SHORT_ROUNDS, POINTS, SEEDS = 75, 25, 5, 3
RATE, LORA_RATE, MOST_RATES = 0.0003, 0.003, 4
VALIDATION_STEPS, TEST_STEPS = 5, 20


@dataclass(frozen=True)
class Results:
    file: Path

    def kept(self, key: Line, find: Callable[[], Line]) -> Line:
        """Return the stored line with this key, after finding and storing it if there is none."""
        for line in read_rows(self.file):
            if key.items() <= line.items():
                return line
        line = key | (found := find())
        with self.file.open("a") as file:
            file.write(f"{json.dumps(line)}\n" if found else "")
        print(line if found else f"{key} FAILED, for the reason above", flush=True)
        return line


def scored(images: Path, runs: Path, key: Line) -> Line:
    """Train, unless that is done. A search scores only the last round, and no test image."""
    rounds, is_search = key["rounds"], key["part"] == "search"
    folder = RunFolder(runs / "{method}-{rounds}-{rate:g}-{seed}".format(**key))
    if not folder.summary.exists() or folder.read_summary()["status"] != "finished":
        own = {"data-dir": str(images), "num-server-rounds": rounds, "keep-every": rounds // POINTS}
        own |= {"server-learning-rate": key["rate"], "seed": key["seed"]}
        given = FEDERATION | UNSCORED | METHODS[key["method"]] | own
        fade_flower.run(given, out=folder.path, resume=True, runtime="local")
    settings, metrics = folder.read_settings(), folder.read_metrics()
    data = load_data(settings, read_spec(folder))

    def point(last: int, samples: Samples, steps: int) -> Line:
        model = fade_flower.load_model(folder.path, round=last)
        score = evaluate(model, samples, attack_of(settings, steps), torch.device("cpu"))
        found = {kind: round(vars(score)[kind] / score.samples, 4) for kind in KINDS}
        for cost in ("flops", "bytes_down", "bytes_up"):
            found[cost] = sum(line[cost] for line in metrics[:last]) // settings.num_clients
        return {"round": last, "images": score.samples} | found

    if is_search:
        return point(rounds, data.validation, VALIDATION_STEPS)
    lasts = range(settings.keep_every, rounds + 1, settings.keep_every)
    return {
        "planned": max(max(line["memory_bytes"]) for line in metrics),
        "validation": [point(last, data.validation, VALIDATION_STEPS) for last in lasts],
        "test": point(rounds, data.test, TEST_STEPS),
    }


def best_rate(score: Callable[[float], float], usual: float) -> float:
    """Double or halve the recipe's rate until the best lies between two worse ones."""
    rates = [usual, 2 * usual]
    while (best := max(rates, key=score)) in (rates[0], rates[-1]) and len(rates) < MOST_RATES:
        rates = sorted([*rates, best / 2 if best == rates[0] else best * 2])
    return best


def accuracy(results: Results, images: Path, runs: Path, methods: list[str]) -> None:
    def run(part: str, method: str, rate: float, seed: int = 0, rounds: int = ROUNDS) -> Line:
        key = {"part": part, "method": method, "rounds": rounds, "rate": rate, "seed": seed}
        return results.kept(key, partial(scored, images, runs, key))

    def score(method: str, rounds: int, rate: float) -> float:
        return float(sum(run("search", method, rate, rounds=rounds)[kind] for kind in KINDS))

    rows = [(method, ROUNDS) for method in methods]
    rows += [("streamed", SHORT_ROUNDS)] * ("streamed" in methods)  # With FADE's arithmetic.
    for method, rounds in rows:
        rate = best_rate(partial(score, method, rounds), LORA_RATE if method == "lora" else RATE)
        for seed in range(SEEDS):
            run("accuracy", method, rate, seed, rounds)


def costs(results: Results, only: list[str]) -> None:
    for model, way in ((model, way) for model, (_, ways) in MODELS.items() for way in ways):
        if any(re.search(pattern, f"{model} {way}", re.IGNORECASE) for pattern in only):
            key = {"part": "costs", "model": model, "way": way}
            results.kept(key, partial(step_costs, model, way))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["accuracy", "costs", "show"])
    parser.add_argument("images", type=Path, nargs="?", default=Path("flowers"), metavar="FLOWERS")
    parser.add_argument("--only", nargs="+", default=[""], help="rows that match an expression")
    parser.add_argument("--runs", type=Path, default=Path("runs/frontier"))
    parser.add_argument("--results", type=Path, default=ROOT / "benchmarks/results/frontier.jsonl")
    parser.add_argument("--figure", type=Path, default=ROOT / "docs/frontier.png")
    arguments = parser.parse_args()
    results = Results(arguments.results)
    if arguments.part == "accuracy":
        methods = [m for m in METHODS if any(re.search(each, m) for each in arguments.only)]
        accuracy(results, arguments.images.resolve(), arguments.runs, methods)
    elif arguments.part == "costs":
        costs(results, arguments.only)
    print(tables(read_rows(results.file)))
    draw(read_rows(results.file), arguments.figure)


if __name__ == "__main__":
    main()
