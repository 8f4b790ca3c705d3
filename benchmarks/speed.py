"""Time the same training in several simulators, which take turns.

    python benchmarks/speed.py results.jsonl [--device cuda] [--models cnn7] [--only pfl]

Needs Linux, and `pip install ".[benchmark]"`. Results are appended to the file, so a second call
carries on. `docs/results.md` explains the method.
"""

import argparse
import json
import os
import re
import socket
import sys
import tempfile
from itertools import pairwise, product
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import tomli_w
import torch

from fade_flower.app.launch.runtimes import STAY_LOCAL
from fade_flower.core.hardware import has_bfloat16
from support.stopwatch import time_rounds

CLIENTS, BATCH, GIB = 100, 50, 2**30
SHAPES = {"cnn7": (28, 28, 1)} | dict.fromkeys(("vgg11", "resnet18", "vit-small"), (32, 32, 3))
# Clients a round, and steps of each. On a GPU, an epoch of a shard of 500 images.
SIZES = {
    "cpu": {"cnn7": (6, 3), "vgg11": (4, 2), "resnet18": (2, 1), "vit-small": (2, 2)},
    "cuda": dict.fromkeys(SHAPES, (30, 10)),
}
# Rounds to warm up, and rounds to time.
ROUNDS = {"cpu": (1, 2), "cuda": (3, 5)}
PLAIN, IN_ONE_PROCESS = "plain loop", "ours"


def write_work(folder: Path, model: str, device: str) -> None:
    """Random images, since no engine's time depends on their content."""
    cohort, steps = SIZES[device][model]
    count = CLIENTS * (steps * BATCH + 10) * 10 // 9
    pixels = np.random.default_rng(0).integers(256, size=(count, *SHAPES[model]), dtype=np.uint8)
    labels = np.arange(count) % 10
    np.savez(folder / "images.npz", x=pixels, y=labels, x_test=~pixels[:10], y_test=labels[:10])
    work = {
        "model": model,
        "device": device,
        "strategy": "fedavg",
        "budgets": "full",
        "dataset": "folder",
        "data-dir": str(folder / "images.npz"),
        "split": "iid",
        "num-clients": CLIENTS,
        "clients-per-round": cohort,
        "num-server-rounds": 500,
        "local-steps": steps,
        "batch-size": BATCH,
        "attack-steps": 10,
        "learning-rate": 0.01,
        "recipe": "textbook",
        "bfloat16-update": True,
        "epsilon-ramp": 0,
        "evaluate-every": 0,
    }
    (folder / "work.toml").write_text(tomli_w.dumps(work))


def contenders(folder: Path, device: str) -> dict[str, list[str]]:
    """The arguments of Python for each."""

    def ours(*pairs: str, runtime: str = "local") -> list[str]:
        words = ["-m", "fade_flower", "run", str(folder / "work.toml"), "--runtime", runtime]
        words += ["--out", str(folder / "run")]
        return words + [word for pair in pairs for word in ("--set", pair)]

    def pfl(processes: int, *words: str) -> list[str]:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            place = ["--master-addr=127.0.0.1", f"--master-port={probe.getsockname()[1]}"]
        several = ["-m", "torch.distributed.run", f"--nproc-per-node={processes}", *place]
        return [*several * (processes > 1), "-m", "rivals.with_pfl", *words]

    on_cpu = device == "cpu"
    widths = sorted({1, torch.get_num_threads()}) if on_cpu else [1, 2, 4, 8]
    # NCCL, which pfl uses on GPUs, refuses two processes on one card.
    most = widths[-1] if on_cpu else 1
    mixed = {f"pfl-research, {most} at once, bfloat16": pfl(most, "bfloat16")}
    switches = ["bfloat16-attack=false", "bfloat16-update=false", "clients-at-once=1"]
    switches += [] if on_cpu else ["compile=false", "cuda-graphs=false"]
    return {
        PLAIN: ["-m", "rivals.plain"],
        **{f"stock Flower, {n} at once": ["-m", "rivals.stock_flower", str(n)] for n in widths},
        **{f"pfl-research, {n} at once": pfl(n) for n in sorted({1, most})},
        **(mixed if has_bfloat16(torch.device(device)) else {}),
        IN_ONE_PROCESS: ours(),
        "ours, on Ray": ours(runtime="ray"),
        **{f"ours, `{pair}`": ours(pair) for pair in switches},
        "ceiling": ["-m", "rivals.ceiling"],
        **{f"FADE, {n} modules": ours("strategy=fade", f"budgets={n}-modules") for n in (2, 3)},
        "ours, next to no training": ours("epsilon=0", "local-steps=1", "batch-size=2"),
    }


def environment_for(folder: Path, device: str) -> dict[str, str]:
    places = [str(Path(__file__).resolve().parent), os.environ.get("PYTHONPATH")]
    return {
        **os.environ,
        **STAY_LOCAL,
        "WORK_FOLDER": str(folder),
        "PYTHONPATH": os.pathsep.join(filter(None, places)),
        "PFL_PYTORCH_DEVICE": device,
        "GLOO_SOCKET_IFNAME": "lo",
    }


def measure(
    name: str, model: str, device: str, rounds: tuple[int, int] | None = None
) -> dict[str, Any]:
    warm_up, timed = rounds or ROUNDS[device]
    if "no training" in name:  # Short rounds, on which Flower's polling weighs unevenly.
        timed = 10
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_work(folder, model, device)
        (folder / "run").mkdir()
        environment = environment_for(folder, device) | {"XDG_CACHE_HOME": scratch}
        command = [sys.executable, *contenders(folder, device)[name]]
        lines, log = folder / "run" / "metrics.jsonl", folder / "log"
        timing = time_rounds(command, environment, lines, warm_up + timed, log)
    ends = timing.ends[warm_up - 1 : warm_up + timed]
    seconds = (ends[-1] - ends[0]) / timed
    return {
        "seconds": seconds,
        "rounds": [after - before for before, after in pairwise(ends)],
        "start_up": ends[0] - warm_up * seconds,
        "memory": max(size for _, size in timing.memory),
    }


def print_table(rows: list[dict[str, Any]]) -> None:
    print("| | a round, s | range | plain / this | start-up, s | peak memory, GiB |")
    print("| --- | --- | --- | --- | --- | --- |")
    plain = [row["seconds"] for row in rows if row["name"] == PLAIN]
    for name in dict.fromkeys(row["name"] for row in rows):
        seconds, start_up, memory = (
            [row[key] for row in rows if row["name"] == name]
            for key in ("seconds", "start_up", "memory")
        )
        ratio = f"{median(plain) / median(seconds):.1f}" if plain else ""
        print(
            f"| {name} | {median(seconds):.2f} | {min(seconds):.2f} to {max(seconds):.2f} "
            f"| {ratio} | {median(start_up):.0f} | {max(memory) / GIB:.1f} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--device", choices=list(SIZES), default="cpu")
    parser.add_argument("--models", nargs="+", choices=list(SHAPES), default=list(SHAPES))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", default="", help="a pattern for the rows' names")
    arguments = parser.parse_args()
    results, device = arguments.results, arguments.device
    results.touch()

    def rows_with(**wanted: object) -> list[dict[str, Any]]:
        rows = map(json.loads, results.read_text().splitlines())
        return [row for row in rows if wanted.items() <= row.items()]

    names = [name for name in contenders(Path(), device) if re.search(arguments.only, name)]
    for repeat, model, name in product(range(arguments.repeats), arguments.models, names):
        case = {"device": device, "model": model, "name": name, "repeat": repeat}
        if not rows_with(**case):
            row = case | measure(name, model, device)
            with results.open("a") as file:
                print(json.dumps(row), file=file)
            print(f"{model}, {name}: {row['seconds']:.2f} s a round", flush=True)
    for model in arguments.models:
        cohort, steps = SIZES[device][model]
        print(f"\n{model} on {device}: {cohort} of {CLIENTS} clients, {steps} steps each\n")
        print_table(rows_with(device=device, model=model))


if __name__ == "__main__":
    main()
