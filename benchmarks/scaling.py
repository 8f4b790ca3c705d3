"""How time and memory grow with ten times the images, and ten times the clients.

    python benchmarks/scaling.py

Each case is a fresh process that trains ten rounds of the default run, in that process, on a folder
of random 32 x 32 JPEG files.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
from PIL import Image

CASES = [(10_000, 100), (100_000, 100), (100_000, 1_000), (100_000, 10_000)]
MIB = 2**20


def write_images(folder: Path, count: int) -> None:
    rng = np.random.default_rng(0)
    for number in range(count):
        path = folder / str(number % 10) / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(256, size=(32, 32, 3), dtype=np.uint8)).save(path)


def measure_here(folder: str, clients: str, out: str) -> dict[str, float]:
    import fade_flower
    from fade_flower.app.data.loading import load_data
    from fade_flower.federation.settings import Settings

    # Small batches, so that even the smallest shards fill them and every case does equal work.
    given = {"dataset": "folder", "data-dir": folder, "num-clients": clients, "split": "iid"}
    given |= {
        "strategy": "fade",
        "recipe": "textbook",
        "batch-size": "8",
        "num-server-rounds": "10",
        "test-samples": "100",
    }
    times = []
    for _ in range(2):
        began = time.perf_counter()
        load_data(Settings.read(given))
        times.append(time.perf_counter() - began)
    run = fade_flower.run(given, out=out, runtime="local")
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return {
        "first": times[0],
        "cached": times[1],
        "round": median(line["seconds"] for line in lines),
        "peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
    }


def main() -> None:
    if sys.argv[1:2] == ["--child"]:
        print(json.dumps(measure_here(*sys.argv[2:])))
        return
    print("| images | clients | first load, s | cached load, s | a round, s | peak memory, MiB |")
    print("| --- | --- | --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as scratch:
        for number, (images, clients) in enumerate(CASES):
            if not (folder := Path(scratch, str(images))).exists():
                write_images(folder, images)
            arguments = ["--child", str(folder), str(clients), f"{scratch}/run{number}"]
            environment = os.environ | {"XDG_CACHE_HOME": f"{scratch}/cache{number}"}
            printed = subprocess.check_output(
                [sys.executable, __file__, *arguments], env=environment
            )
            row = json.loads(printed.splitlines()[-1])
            print(
                f"| {images:,} | {clients:,} | {row['first']:.1f} | {row['cached']:.2f} "
                f"| {row['round']:.2f} | {row['peak'] / MIB:.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
