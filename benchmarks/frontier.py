"""Accuracy against a client's memory and time, for each way to train in little memory.

    python benchmarks/frontier.py FLOWERS [--size full] [--only exact joint]

Accuracy is that of a pretrained ResNet-18 on the images in FLOWERS. Memory and time are those of
ResNet-50 and ViT-B/16 at 224 pixels. Each result is appended to a file, so a second call carries
on. `docs/frontier.md` explains the method.
"""

import argparse
import json
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import fade_flower
from fade_flower.app.runs.assessment import Assessment, Request
from fade_flower.app.runs.folder import RunFolder
from fade_flower.core.models.narrowing import WHOLE, Width
from fade_flower.core.partition.cuts import most_even
from fade_flower.core.partition.savings import Savings
from fade_flower.core.training.memory_plan import PLAIN
from fade_flower.core.training.ways import EXACT_IN_TURN, HEADS_IN_TURN
from fade_flower.federation.wire.messages import TrainRequest
from frontier_figure import KINDS, Line, draw, table
from frontier_methods import METHODS, OWN, Method
from memory import experiment_for, measure, read_rows

ROOT = Path(__file__).resolve().parent.parent
FLOWERS = ROOT / "experiments/pretrained/flowers.toml"
# Every method gets the label shares that ours has. The test waits until a rate has been chosen.
COMMON = {"logit-adjustment": 1, "test-samples": 1, "report": False}
SIZES: dict[str, dict[str, object]] = {
    "small": {"image-size": 32, "num-server-rounds": 32, "attack-steps": 2, "device": "cpu"},
    "full": {"image-size": 224, "num-server-rounds": 200},
}
FULL_RATES, FULL_SEEDS = (1 / 4, 1 / 2, 1, 2), 3
# As wide as HeteroFL's ResNet-18 is in the runs for accuracy.
NARROW = Width(0.625, 0.625)


@dataclass(frozen=True)
class Frontier:
    images: Path
    size: str
    runs: Path
    results: Path

    def kept(self, key: Line, find: Callable[[], Line]) -> Line:
        for line in read_rows(self.results):
            if key.items() <= line.items():
                return line
        line = key | find()
        with self.results.open("a") as file:
            print(json.dumps(line), file=file)
        print(line, flush=True)
        return line

    def trained(self, name: str, rate: float, seed: int) -> RunFolder:
        folder = RunFolder(self.runs / f"{name}-{rate:g}-{seed}")
        if not folder.summary.exists() or folder.read_summary()["status"] != "finished":
            own = {"data-dir": str(self.images), "learning-rate": rate, "seed": seed}
            given = SIZES[self.size] | COMMON | METHODS[name].settings | own
            fade_flower.run(FLOWERS, given, out=folder.path, resume=True, runtime="local")
        return folder

    def validation(self, name: str, rate: float) -> float:
        def find() -> Line:
            line = self.trained(name, rate, 0).read_metrics()[-1]
            return {kind: line[f"validation_{kind}_accuracy"] for kind in KINDS}

        line = self.kept({"method": name, "on": "validation", "rate": rate, "seed": 0}, find)
        return float(sum(line[kind] for kind in KINDS))

    def test(self, name: str, rate: float, seed: int) -> Line:
        folder = self.trained(name, rate, seed)
        settings = folder.read_settings().model_copy(update={"test_samples": 0})
        report = Assessment(folder, settings).report(Request("pgd", checks=False))
        return {kind: report[f"{kind}_accuracy"] for kind in KINDS} | {"images": report["samples"]}

    def accuracy(self, name: str, method: Method) -> None:
        rates, seeds = method.rates, method.seeds
        if self.size == "full":
            rates, seeds = tuple(share * method.rates[0] for share in FULL_RATES), FULL_SEEDS
        best = max(rates, key=partial(self.validation, name))
        for seed in range(seeds):
            key = {"method": name, "on": "test", "rate": best, "seed": seed}
            self.kept(key, partial(self.test, name, best, seed))

    def costs(self, name: str, method: Method) -> None:
        device = str(SIZES[self.size].get("device", "auto"))
        for model in method.large:
            self.kept({"method": name, "on": model}, partial(least_costs, method, model, device))


def least_costs(method: Method, model: str, device: str) -> Line:
    """Of the hungriest module of the leanest cut. Two micro-batches stand for a whole step."""
    given = method.settings | method.large[model] | {"device": device, "local-steps": 1}
    if str(given["strategy"]).startswith(OWN):
        given |= {"strategy": "fade-exact", "strategy-options": ""}
    given |= {"attack-steps": 2, "epsilon": "4/255"}
    with tempfile.TemporaryDirectory() as scratch:
        experiment = experiment_for(model, Path(scratch), given, [3, 224, 224])
        settings, architecture, [plan] = (
            experiment.settings,
            experiment.architecture,
            experiment.plans,
        )
        least = method.norm_batch if architecture.has_batch_norm else 1
        width, whole = NARROW if settings.strategy == "heterofl" else WHOLE, experiment.costs.whole
        costs, last = experiment.costs_at(width), settings.num_server_rounds
        in_turn = HEADS_IN_TURN if costs.way.has_heads else EXACT_IN_TURN
        costs = costs.under(in_turn) if method.in_turn else costs
        savings, count = Savings(least), len(plan.modules) if width == WHOLE else 1
        cuts = most_even(whole.stop, savings.least_memory(costs))
        jobs = [
            experiment.job(last, 0, plan, module, savings.least_plan(costs, module), width)
            for module in filter(architecture.trains, next(islice(cuts, count - 1, None)))
        ]
        job = max(jobs, key=experiment.memory_of)
        if method.in_turn:
            job = replace(
                experiment.job(last, 0, plan, whole, PLAIN),
                stages=tuple(jobs),
                way_name=in_turn.name,
            )
        short = settings.model_copy(update={"batch_size": 2 * least})
        request: dict[str, Any] = {"spec": architecture.spec, "blueprint": architecture.blueprint}
        header, planned = (
            TrainRequest(settings=short, jobs=[job], **request),
            experiment.memory_of(job),
        )
        if (measured := measure(experiment, header, planned, Path(scratch), once=True)) is None:
            raise SystemExit(f"{method.label} failed on {model}, for the reason above.")
    seconds = measured["seconds"] * settings.batch_size / short.batch_size
    return {"planned": planned, "process": measured["cold_process"], "seconds": round(seconds, 1)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, metavar="FLOWERS")
    parser.add_argument("--size", choices=SIZES, default="small")
    parser.add_argument("--only", nargs="*", choices=METHODS, default=list(METHODS))
    parser.add_argument("--part", choices=["accuracy", "costs"], help="default: both")
    parser.add_argument("--out", type=Path, default=Path("runs/frontier"))
    parser.add_argument("--results", type=Path, help="default: results.jsonl beside the runs")
    arguments = parser.parse_args()
    (runs := arguments.out / arguments.size).mkdir(parents=True, exist_ok=True)
    results = arguments.results or runs / "results.jsonl"
    frontier = Frontier(arguments.images.resolve(), arguments.size, runs, results)
    for part in [arguments.part] if arguments.part else ["accuracy", "costs"]:
        for name in arguments.only:
            getattr(frontier, part)(name, METHODS[name])
    print(table(read_rows(results)))
    draw(read_rows(results), runs / "frontier.png")
    print(f"\nWrote {runs / 'frontier.png'}")


if __name__ == "__main__":
    main()
