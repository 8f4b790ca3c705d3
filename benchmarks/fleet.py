"""What a round of a real fleet costs beside its training, with TLS, on loopback.

    python benchmarks/fleet.py

Needs nginx. Each row is the median over a run's rounds, without the first and the last.
"""

import json
import shlex
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import numpy as np

from fade_flower.app.runs.folder import RunFolder
from finishing import print_table
from loopback import joined, run_signed, server_in

EMPTY = {"model": "cnn7-small", "epsilon": 0, "batch-size": 2}
ROWS: dict[str, tuple[int, dict[str, object]]] = {
    "next to nothing": (1, {**EMPTY}),
    "VGG-11": (1, {"model": "vgg11"}),
    "VGG-11, `int8`": (1, {"model": "vgg11", "compression": "int8"}),
    "next to nothing, plain": (3, {**EMPTY}),
    "next to nothing, masked": (3, EMPTY | {"secure-aggregation": True}),
    "next to nothing, encrypted": (3, EMPTY | {"encryption": "ckks"}),
}
SHARED: dict[str, object] = {
    "num-server-rounds": 9,
    "local-steps": 1,
    "attack-steps": 1,
    "report": False,
}
SHARED |= {"strategy": "fade", "evaluate-every": 0, "evaluate-samples": 1, "test-samples": 1}


def measure(home: Path, devices: int, given: dict[str, object]) -> list[float]:
    pixels = np.random.default_rng(0).integers(256, size=(200, 32, 32, 3), dtype=np.uint8)
    np.savez(home / "images.npz", x=pixels, y=np.arange(len(pixels)) % 10)
    server_in(home, devices)
    holder = [sys.executable, "-m", "fade_flower", "fleet", "hold-key", f"{home}/fleet/key-holder"]
    file, line = home / "fleet/server/server.toml", f"key-holder = {json.dumps(shlex.join(holder))}"
    file.write_text(file.read_text().replace('key-holder = ""', line))
    with ExitStack() as running:
        for client in range(devices):
            running.enter_context(joined(home, {"data-dir": str(home / "images.npz")}, client))
        lines = RunFolder(run_signed(home, home / "run", SHARED, given)).read_metrics()[1:-1]
    whole = median(line["seconds"] for line in lines)
    training = median(max(line["device_seconds"]) for line in lines)
    return [lines[0]["bytes_up"] / devices / 2**20, whole, training]


def main() -> None:
    rows = []
    for name, (devices, given) in ROWS.items():
        with tempfile.TemporaryDirectory() as scratch:
            figures = measure(Path(scratch), devices, given)
        rows.append([name, str(devices), *(f"{each:.1f}" for each in figures)])
    print_table(["", "devices", "MiB up, each", "a round, s", "its training, s"], rows)


if __name__ == "__main__":
    main()
