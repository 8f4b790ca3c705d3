"""What a round of a real fleet costs beside its training: one device, with TLS, on loopback.

    python benchmarks/fleet.py

Needs nginx. Each row is the median over a run's rounds, without the first and the last.
"""

import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import numpy as np

import fade_flower
from fade_flower.fleet import kit
from fade_flower.launch.guard import free_port
from fade_flower.runs.folder import RunFolder

ROUNDS = 7
EMPTY = {"model": "cnn7-small", "epsilon": 0, "batch-size": 2}
ROWS: dict[str, dict[str, object]] = {
    "next to nothing": dict(EMPTY),
    "VGG-11": {"model": "vgg11"},
    "VGG-11, `half-transfer`": {"model": "vgg11", "half-transfer": True},
}
SHARED = {"num-server-rounds": ROUNDS, "local-steps": 1, "attack-steps": 1, "report": False}
SHARED |= {"evaluate-every": 0, "evaluate-samples": 1, "test-samples": 1}


def main(home: Path) -> None:
    pixels = np.random.default_rng(0).integers(256, size=(200, 32, 32, 3), dtype=np.uint8)
    np.savez(home / "images.npz", x=pixels, y=np.arange(len(pixels)) % 10)
    kit.create(home / "fleet", ["localhost"], free_port(), devices=1)
    join = ["join", home / "fleet/device-0", "--data-dir", home / "images.npz"]
    table = ["| | MiB each way | a round, s | its training, s | the rest, s |", "| --- " * 5 + "|"]
    command = [sys.executable, "-m", "fade_flower", *map(str, join)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.STDOUT) as device:
        try:
            for place, (name, given) in enumerate(ROWS.items()):
                out = fade_flower.run(SHARED, given, fleet=home / "fleet", out=home / str(place))
                lines = RunFolder(out).read_metrics()[1:-1]
                whole = median(line["seconds"] for line in lines)
                training = median(line["device_seconds"][0] for line in lines)
                figures = lines[0]["bytes_up"] / 2**20, whole, training, whole - training
                table.append(f"| {name} | {' | '.join(f'{each:.1f}' for each in figures)} |")
        finally:
            device.terminate()
    print(*table, sep="\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
