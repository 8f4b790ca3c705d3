"""How long it takes to train a robust model: with our recipe, and in a plain loop under PGD-10.

    python benchmarks/time_to_robust.py [--data-dir FASHION_MNIST] [--device cuda] [--only ours]

The other simulators are also given our recipe, which is `time_to_robust.toml`. That needs
`pip install ".[benchmark]"`. Each run has the machine to itself, and is timed from its program's
start to its end. The tests come after. Figures are appended to a file, so a second call carries on.
"""

import argparse
import json
import re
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

from fade_flower.app.comparison.table import Spread
from fade_flower.app.launch.app_folder import Config, merged
from speed import PLAIN, contenders, environment_for
from support.finishing import print_table

HERE = Path(__file__).parent
OURS = HERE / "time_to_robust.toml"
TEXTBOOK = {"dataset": "fashion-mnist", "strategy": "fedavg", "recipe": "textbook"}
TEXTBOOK |= {"logit-adjustment": "1", "server-momentum": "0.6"}
TEXTBOOK |= {"num-server-rounds": "80", "local-steps": "6"}
SAMPLES, BASELINE = 1000, "plain loop, PGD-10"


class Row(NamedTuple):
    program: str
    """A pattern for names in `speed.py`. The last that matches trains the most clients at once."""
    config: Config = OURS
    seeds: int = 1
    attacks: tuple[str, ...] = ("cascade",)


ROWS = {
    BASELINE: Row(PLAIN, TEXTBOOK, seeds=3, attacks=("cascade", "autoattack")),
    "plain loop, our recipe": Row(PLAIN),
    "stock Flower, our recipe": Row("stock Flower.*"),
    "pfl-research, our recipe": Row("pfl-research.* at once"),
    "ours": Row("ours", seeds=3, attacks=("cascade", "autoattack")),
}


class Benchmark(NamedTuple):
    results: Path
    out: Path
    given: dict[str, str]

    def found(self, name: str, key: str) -> dict[int, float]:
        """Return the figures that are known, by seed."""
        lines = map(json.loads, self.results.read_text().splitlines())
        return {n["seed"]: n[key] for n in lines if n["name"] == name and key in n}

    def add(self, line: dict[str, Any]) -> None:
        with self.results.open("a") as file:
            print(json.dumps(line), file=file)
        print(line, flush=True)

    def folder(self, name: str, seed: int) -> Path:
        return self.out / f"{''.join(filter(str.isalnum, name))}-{seed}"

    def python(self, folder: Path, *words: object, **more: str) -> bytes:
        environment = environment_for(folder, self.given["device"]) | more
        return subprocess.check_output([sys.executable, *map(str, words)], env=environment)

    def train(self, name: str, seed: int) -> None:
        shutil.rmtree(folder := self.folder(name, seed), ignore_errors=True)
        (folder / "run").mkdir(parents=True)
        work = merged(ROWS[name].config, self.given, {"seed": seed})
        (folder / "work.toml").write_text(tomli_w.dumps(work))
        programs = contenders(folder, self.given["device"]).items()
        *_, words = (words for each, words in programs if re.fullmatch(ROWS[name].program, each))
        began = time.monotonic()
        self.python(folder, *words)
        self.add({"name": name, "seed": seed, "seconds": round(time.monotonic() - began, 1)})

    def test(self, name: str, seed: int) -> None:
        folder = self.folder(name, seed)
        run, fade = folder / "run", ("-m", "fade_flower")
        if name != "ours":  # Its weights go into a run folder, so that they are tested like ours.
            shutil.rmtree(holder := folder / "holder", ignore_errors=True)
            short = "--set", "num-server-rounds=1", "--set", "test-samples=1", "--out", holder
            self.python(folder, *fade, "run", folder / "work.toml", *short, OMP_NUM_THREADS="1")
            shutil.copyfile(run / "model.safetensors", holder / "model.safetensors")
            run = holder
        for attack in (each for each in ROWS[name].attacks if seed not in self.found(name, each)):
            flags = "--attack", attack, "--samples", SAMPLES, "--no-checks", "--json"
            report = self.python(folder, *fade, "evaluate", run, *flags, OMP_NUM_THREADS="1")
            clean, robust = (json.loads(report)[f"{k}_accuracy"] for k in ("clean", "robust"))
            self.add({"name": name, "seed": seed, "clean": clean, attack: robust})

    def cells(self, name: str) -> list[str]:
        seconds, baseline = (self.found(each, "seconds").values() for each in (name, BASELINE))
        scores = ([*self.found(name, key).values()] for key in ("clean", "cascade", "autoattack"))
        return [
            *(name, str(len(seconds))),
            *(str(Spread.of(each)) if each else "" for each in scores),
            f"{fmean(seconds):.1f} ({min(seconds):.1f} to {max(seconds):.1f})",
            f"{fmean(baseline) / fmean(seconds):.1f}" if baseline else "",
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=HERE / "results/time-to-robust.jsonl")
    parser.add_argument("--out", type=Path, default=Path("runs/time-to-robust"))
    parser.add_argument("--data-dir", default="")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--only", default="", help="a pattern for the rows' names")
    arguments = parser.parse_args()
    arguments.results.touch()
    given = {"data-dir": arguments.data_dir, "device": arguments.device}
    benchmark = Benchmark(arguments.results, arguments.out.resolve(), given)

    rows = {name: row for name, row in ROWS.items() if re.search(arguments.only, name)}
    runs = [(name, seed) for seed in range(3) for name, row in rows.items() if seed < row.seeds]
    runs = [(n, seed) for n, seed in runs if seed not in benchmark.found(n, rows[n].attacks[-1])]
    for name, seed in runs:
        is_timed = seed in benchmark.found(name, "seconds")
        if not (is_timed and (benchmark.folder(name, seed) / "run/model.safetensors").exists()):
            benchmark.train(name, seed)
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        list(pool.map(lambda run: benchmark.test(*run), runs))
    header = ["", "seeds", "clean %", "cascade %", "AutoAttack %", "seconds", "speed-up"]
    print_table(header, map(benchmark.cells, rows))


if __name__ == "__main__":
    main()
