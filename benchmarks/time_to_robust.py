"""How long it takes to train a robust model: a plain loop, our PGD-10, and the cheap attack.

    python benchmarks/time_to_robust.py [--data-dir FASHION_MNIST] [--device cuda]

Each run has the machine to itself, and is timed from its program's start to its end. AutoAttack
comes between them. Figures are appended to a file, so a second call carries on.
"""

import argparse
import json
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import tomli_w
import torch

from fade_flower.comparison.table import Spread
from fade_flower.launch.app_folder import merged
from finishing import print_table
from speed import PLAIN, environment_for

HERE = Path(__file__).parent
WORK: dict[str, object] = {
    "dataset": "fashion-mnist",
    "strategy": "fedavg",
    "budgets": "full",
    "local-steps": 6,
}
WORK |= {"logit-adjustment": 1, "server-momentum": 0.6, "num-server-rounds": 80}
# Only the guard needs validations, so only its run pays for them.
UNTESTED = {"evaluate-every": 0, "test-samples": 1, "report": False}
SAMPLES = 1000


class Row(NamedTuple):
    configs: tuple[Any, ...] = ()
    seeds: int = 3


ROWS = {
    "ours, `cheap-attack`": Row(({"evaluate-every": 10}, "cheap-attack")),
    "ours, PGD-10": Row(),
    "ours, PGD-10, 60 rounds": Row(({"num-server-rounds": 60},), seeds=1),
    PLAIN: Row(seeds=1),
}


class Benchmark(NamedTuple):
    results: Path
    out: Path
    given: dict[str, str]

    def lines(self, **wanted: object) -> list[dict[str, Any]]:
        found = map(json.loads, self.results.read_text().splitlines())
        return [line for line in found if wanted.items() <= line.items()]

    def add(self, line: dict[str, Any]) -> None:
        with self.results.open("a") as file:
            print(json.dumps(line), file=file)
        print(line, flush=True)

    def folder(self, name: str, seed: int) -> Path:
        return self.out / f"{''.join(filter(str.isalnum, name))}-{seed}"

    def python(self, folder: Path, *words: object, **more: str) -> bytes:
        environment = environment_for(folder, self.given["device"]) | more
        return subprocess.check_output([sys.executable, "-m", *map(str, words)], env=environment)

    def train(self, name: str, seed: int) -> None:
        shutil.rmtree(folder := self.folder(name, seed), ignore_errors=True)
        (run := folder / "run").mkdir(parents=True)
        work = merged(WORK, UNTESTED, *ROWS[name].configs, self.given, {"seed": seed})
        (config := folder / "work.toml").write_text(tomli_w.dumps(work))
        ours = "fade_flower", "run", config, "--out", run
        began = time.monotonic()
        self.python(folder, *(["rivals.plain_run"] if name == PLAIN else ours))
        self.add({"name": name, "seed": seed, "seconds": round(time.monotonic() - began, 1)})

    def test(self, name: str, seed: int) -> None:
        run = self.folder(name, seed) / "run"
        if name == PLAIN:  # Its weights go into a run folder, so that they are tested like ours.
            weights, short = run / "model.safetensors", ("--set", "num-server-rounds=1")
            config, run = run.with_name("work.toml"), run.with_name("holder")
            shutil.rmtree(run, ignore_errors=True)
            self.python(run, "fade_flower", "run", config, *short, "--out", run)
            shutil.copyfile(weights, run / weights.name)
        flags = "--attack", "autoattack", "--samples", SAMPLES, "--no-checks", "--json"
        found = json.loads(
            self.python(run, "fade_flower", "evaluate", run, *flags, OMP_NUM_THREADS="1")
        )
        accuracies = {kind: found[f"{kind}_accuracy"] for kind in ("clean", "robust")}
        self.add({"name": name, "seed": seed, **accuracies})

    def is_tested(self, name: str, seed: int) -> bool:
        return any("robust" in line for line in self.lines(name=name, seed=seed))

    def cells(self, name: str) -> list[str]:
        def of(key: str, row: str = name) -> list[float]:
            return list({n["seed"]: n[key] for n in self.lines(name=row) if key in n}.values())

        seconds = (
            f"{fmean(of('seconds')):.0f} ({min(of('seconds')):.0f} to {max(of('seconds')):.0f})"
        )
        ratio = f"{fmean(of('seconds', PLAIN)) / fmean(of('seconds')):.1f}"
        return [name, *(str(Spread.of(of(kind))) for kind in ("clean", "robust")), seconds, ratio]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=HERE / "results/time-to-robust.jsonl")
    parser.add_argument("--out", type=Path, default=Path("runs/time-to-robust"))
    parser.add_argument("--data-dir", default="")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    arguments = parser.parse_args()
    arguments.results.touch()
    given = {"data-dir": arguments.data_dir, "device": arguments.device}
    benchmark = Benchmark(arguments.results, arguments.out.resolve(), given)

    runs = [(name, seed) for seed in range(3) for name, row in ROWS.items() if seed < row.seeds]
    runs = [run for run in runs if not benchmark.is_tested(*run)]
    with ThreadPoolExecutor(cores := torch.get_num_threads()) as pool:
        for some in (runs[at : at + cores] for at in range(0, len(runs), cores)):
            for name, seed in some:
                benchmark.train(name, seed)
            list(pool.map(lambda run: benchmark.test(*run), some))
    header = ["", "clean %", "AutoAttack %", "seconds", "plain / this"]
    print_table(header, map(benchmark.cells, ROWS))


if __name__ == "__main__":
    main()
