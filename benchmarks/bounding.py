"""How near honest updates come to `update-bound`, and what one faulty device does with and without.

    python benchmarks/bounding.py [honest | faulty]

Both apps run in this process, with a device for each client, on the shipped sample.
"""

import logging
import sys
import tempfile
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from fade_flower.app.launch.app_folder import load_apps
from fade_flower.app.launch.local_grid import LocalGrid
from fade_flower.app.runs.folder import RunFolder
from fade_flower.core.options.fields import Scalar
from fade_flower.core.training.job import Job
from fade_flower.core.training.local import Trained, Trainer
from fade_flower.core.updates.bounding import Excess, bound
from fade_flower.errors import FadeError
from fade_flower.federation.server import collector
from finishing import print_table

Given = dict[str, Scalar]
Fault = Callable[[str, Tensor, Tensor], Tensor]
"""From a tensor's name, its start and its trained value, to what the device sends."""

SHARED: Given = {"num-server-rounds": 8, "local-steps": 4, "batch-size": 16, "attack-steps": 1}
SHARED |= {"evaluate-every": 0, "test-samples": 4, "report": False, "device": "cpu"}
SHARED |= {"budgets": "25%:full, 25%:2-modules, 50%:3-modules", "recipe": "textbook"}
SHORT: Given = {"num-server-rounds": 2, "local-steps": 2, "budgets": "full"}
HONEST: dict[str, Given] = {
    "`fade-auto`": {},
    "`fade`": {"strategy": "fade"},
    "`fade`, one step on 4 images": {"strategy": "fade", "local-steps": 1, "batch-size": 4},
    "`fade`, GroupNorm": {"strategy": "fade", "norm": "group"},
    "`fade-exact`, AdamW, `int4`": {
        "strategy": "fade-exact",
        "optimizer": "adamw",
        "compression": "int4",
    },
    "`fednova`, 1 to 30 steps": {
        "strategy": "fednova",
        "local-steps": "1-30",
        "num-server-rounds": 3,
    },
    "`fedavg`, learning rate 0.4": {"strategy": "fedavg", "learning-rate": 0.4},
    "`fedrbn`": {"strategy": "fedrbn", "budgets": "50%:full, 50%:2-modules"},
    "`heterofl`": {"strategy": "heterofl"},
    "`fedprophet`": {"strategy": "fedprophet"},
    "`fedmkd`": {"strategy": "fedmkd", "num-server-rounds": 3},
    "`fedavg`, ResNet-18": {"strategy": "fedavg", "model": "resnet18", **SHORT},
}
COHORTS = 1, 2, 5

LONGER: Given = {"num-server-rounds": 20, "split": "iid", "epsilon": 0.05, "test-samples": 500}
FAULTS: dict[str, Fault | None] = {
    "none": None,
    "noise of deviation 10": lambda name, start, end: (
        end if "running" in name else end + 10 * torch.randn_like(end)
    ),
    "its change, 1,000 times": lambda name, start, end: (
        end if "running" in name else start.lerp(end, 1000)
    ),
    "variances, a million times": lambda name, start, end: end * (1e6 if "var" in name else 1),
    "its change, reversed and 10 times": lambda name, start, end: (
        end if "running" in name else start.lerp(end, -10)
    ),
}
DEVICES = 5


def run(devices: int, given: Given) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """Return the run's summary and its metrics."""
    server, client = load_apps()
    with tempfile.TemporaryDirectory() as out:
        # One device draws its images as one of two would.
        counts = {"num-clients": max(2, devices), "clients-per-round": devices}
        nodes = [{"partition-id": number} for number in range(max(2, devices))]
        grid = LocalGrid(client, nodes, {**SHARED, **counts, **given, "output-dir": out})
        server(grid, grid.server_context)
        return RunFolder(out).read_summary(), RunFolder(out).read_metrics()


def longest(devices: int, given: Given) -> str:
    """Return the most times the usual length that any update of an honest run had."""
    excesses: list[Excess] = []

    def noting(*arguments: Any) -> dict[int, Excess]:
        excesses.extend((found := bound(*arguments)).values())
        return found

    with patch.object(collector, "bound", noting):
        run(devices, given)
    return f"{max(excesses).times:.1f}"


def with_fault(fault: Fault | None, limit: float) -> list[str]:
    """Return the clean accuracy, and in how many rounds an update was bounded."""
    honest = Trainer.train

    def train(self: Trainer, job: Job, shard: Any, tensors: Any, stop: Any) -> Trained:
        starts = {name: tensor.clone() for name, tensor in tensors.items()}
        trained = honest(self, job, shard, tensors, stop)
        for name, end in trained.tensors.items() if fault and job.client == 0 else ():
            if fault and end.is_floating_point():
                trained.tensors[name] = fault(name, starts[name], end)
        return trained

    torch.manual_seed(0)
    try:
        with patch.object(Trainer, "train", train):
            summary, lines = run(DEVICES, {**LONGER, "update-bound": limit})
    except FadeError:
        return ["the run fails", ""]
    return [
        f"{100 * summary['clean_accuracy']:.1f}",
        str(sum("bounded_clients" in n for n in lines)),
    ]


def main(tables: list[str]) -> None:
    logging.disable()
    if "honest" in tables:
        rows = [[name, *(longest(n, given) for n in COHORTS)] for name, given in HONEST.items()]
        print_table(["devices in a round", *map(str, COHORTS)], rows)
    if "faulty" in tables:
        rows = [[name, with_fault(f, 0)[0], *with_fault(f, 20)] for name, f in FAULTS.items()]
        print_table(["the fault", "clean %, unbounded", "clean %, bounded", "rounds bounded"], rows)


if __name__ == "__main__":
    main(sys.argv[1:] or ["honest", "faulty"])
