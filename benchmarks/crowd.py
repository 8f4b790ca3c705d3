"""A round's time and the run's memory with 100 clients and with 10,000, at 100 a round on Ray.

    python benchmarks/crowd.py

Each client takes one step on four images, so that any cost of the crowd shows. Linux only.
"""

import os
import sys
import tempfile
from pathlib import Path

import numpy as np

from stopwatch import Timing, time_rounds

ROUNDS, IMAGES, MIB = 200, 60_000, 2**20
STRETCHES = ((10, 60), (150, 200))


def measure(clients: int) -> Timing:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        pixels = np.random.default_rng(0).integers(256, size=(IMAGES, 28, 28), dtype=np.uint8)
        np.savez(folder / "images.npz", x=pixels, y=np.arange(IMAGES) % 10)
        given = {
            "strategy": "fade",
            "dataset": "folder",
            "data-dir": folder / "images.npz",
            "split": "iid",
        }
        given |= {"num-clients": clients, "clients-per-round": 100, "num-server-rounds": 2 * ROUNDS}
        given |= {"batch-size": 4, "local-steps": 1, "attack-steps": 1, "evaluate-every": 0}
        command = [sys.executable, "-m", "fade_flower", "run", "--out", str(folder / "run")]
        command += ["--runtime", "ray"]
        command += [word for key, value in given.items() for word in ("--set", f"{key}={value}")]
        environment = os.environ | {"XDG_CACHE_HOME": scratch}
        return time_rounds(
            command, environment, folder / "run/metrics.jsonl", ROUNDS, folder / "log"
        )


if __name__ == "__main__":
    print("| clients | rounds | a round, s | peak memory, MiB |\n| --- | --- | --- | --- |")
    for clients in (100, 10_000):
        timing = measure(clients)
        for after, last in STRETCHES:
            began, ended = timing.ends[after - 1], timing.ends[last - 1]
            peak = max(size for moment, size in timing.memory if began <= moment <= ended)
            seconds = (ended - began) / (last - after)
            print(f"| {clients:,} | {after + 1} to {last} | {seconds:.2f} | {peak / MIB:.0f} |")
