"""A real device's step beside a plain PyTorch loop's, on the same cores and in turns.

    python benchmarks/device_step.py [MODEL ...]

Needs nginx, timm and transformers. A device's figure is a whole job, from its fresh process on,
divided by its steps. The plain loop has warmed up. Each is the median of three.
"""

import sys
import tempfile
from pathlib import Path
from statistics import median

from fade_flower.app.runs.folder import RunFolder
from memory import experiment_for
from support.finishing import print_table
from support.frontier_costs import STEP, Line, bare_seconds
from support.loopback import joined, run_signed, server_in

MODELS: dict[str, Line] = {
    "ResNet-18": {"model": "timm:resnet18.a1_in1k", "image-size": 64, "attack-steps": 3},
    "ViT-B/16": {"model": "hf:google/vit-base-patch16-224", "batch-size": 4, "local-steps": 2},
    "MiniLM": {"model": "hf:sentence-transformers/all-MiniLM-L6-v2", "text-length": 64},
}
RUN = STEP | {"local-steps": 8, "optimizer": "sgd", "learning-rate": 0.001, "gradient-clip": 1}
RUN |= {"num-server-rounds": 3, "epsilon-ramp": 0, "epsilon-delay": 0, "report": False}
RUN |= {"evaluate-every": 0, "evaluate-samples": 1, "test-samples": 1, "collapse-guard": False}
FLOAT32: Line = {"bfloat16-attack": False, "bfloat16-update": False}


def measure(home: Path, given: Line) -> list[str]:
    (data := home / "data").mkdir()
    given |= {"final-attack-steps": given["attack-steps"]}
    side = given.get("image-size", 224)
    experiment = experiment_for(given["model"], data, given, [3, side, side])
    settings, plain, real = experiment.settings, [bare_seconds(experiment)], []
    given |= {"dataset": settings.dataset, "augment": False}
    server_in(home)
    with joined(home, {"data-dir": settings.data_dir, "daily-writes": "unlimited"}):
        for name, changes in {"float32": FLOAT32, "default": {}}.items():
            lines = RunFolder(run_signed(home, home / name, given, changes)).read_metrics()
            real.append(median(line["device_seconds"][0] for line in lines) / given["local-steps"])
            plain.append(bare_seconds(experiment))
    each = [f"{seconds:.2f} ({seconds / median(plain):.2f})" for seconds in real]
    return [f"{median(plain):.2f}", *each]


def row(name: str) -> list[str]:
    with tempfile.TemporaryDirectory() as scratch:
        cells = [name, *measure(Path(scratch), RUN | MODELS[name])]
    print(*cells, sep=" | ", flush=True)
    return cells


def main(*names: str) -> None:
    header = ["model", "plain loop, s", "device in float32", "device by default"]
    print_table(header, map(row, names or MODELS))


if __name__ == "__main__":
    main(*sys.argv[1:])
