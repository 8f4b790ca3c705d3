"""The host's share of a round on a GPU, measured without one.

    python benchmarks/host.py

The GPU's path runs on the CPU, with replays that take no time. Times are of the threads' own work
on a core, so other programs matter little. The first rounds, which record the graphs, are left out.
"""

import json
import logging
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import nn

from fade_flower.app.launch.app_folder import load_apps
from fade_flower.app.launch.local_grid import LocalGrid, simulated_nodes
from fade_flower.core.data.samples import DataSpec
from fade_flower.core.models.architecture import Tensors, names_of
from fade_flower.core.models.convnets import convnet
from fade_flower.core.options.fields import Scalar
from fade_flower.core.training.fast import cuda
from fade_flower.core.training.fast.replay import RecordedStep, Step
from fade_flower.core.training.job import Job
from fade_flower.core.training.local import Trainer
from fade_flower.federation.node import train as node_train
from fade_flower.federation.strategies.modular import ModularStrategy

ROUNDS, WARM_UP, CLIENTS = 12, 2, 30
STAGES = {
    "clients": (node_train, "run_job"),
    "node": (node_train, "train"),
    "sending": (ModularStrategy, "configure_train"),
    "aggregating": (ModularStrategy, "aggregate_train"),
}
COMMON: dict[str, Scalar] = {
    "dataset": "folder",
    "split": "iid",
    "epsilon": 0.03,
    "augment": True,
    "batch-size": 2,
    "num-clients": 40,
    "clients-at-once": 1,
    "num-server-rounds": ROUNDS,
    "evaluate-every": 0,
    "evaluate-samples": 1,
    "test-samples": 1,
    "report": False,
    "device": "cpu",
}
THIN: dict[str, Scalar] = {
    "model": "host:thin_vgg11",
    "strategy": "fade",
    "budgets": "20%:full, 80%:cuts=conv5",
    "clients-per-round": CLIENTS,
}


def thin_vgg11(classes: int) -> nn.Sequential:
    """VGG-11's layers with two channels each: all of its Python, and next to no arithmetic."""
    spec = DataSpec((3, 32, 32), ("",) * classes)
    return convnet(spec, "batch", widths=(2,) * 8, pool_after={1, 2, 4, 6, 8})


def free_replay(step: Any, turns: cuda.Turns) -> Step:
    readings = step.__self__.readings

    def replay() -> None:
        readings.fill_(1)

    return replay


def untrained(
    trainer: Trainer, job: Job, shard: object, tensors: Tensors, *rest: object
) -> tuple[Tensors, float]:
    return {name: tensors[name] for name in names_of(job.trained_parts(trainer.architecture))}, 0


def measure(changes: dict[str, Scalar]) -> dict[str, float]:
    """Each stage's milliseconds in a median round."""
    spent = defaultdict[str, list[float]](list)

    def timed(stage: str, function: Callable[..., object]) -> Callable[..., object]:
        def call(*args: object, **kwargs: object) -> object:
            began = time.thread_time()
            result = function(*args, **kwargs)
            spent[stage].append(1000 * (time.thread_time() - began))
            return result

        return call

    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        pixels = np.random.default_rng(0).integers(256, size=(400, 32, 32, 3), dtype=np.uint8)
        np.savez(scratch / "images.npz", images=pixels, labels=np.arange(400) % 10)
        places = {"data-dir": str(scratch / "images.npz"), "output-dir": str(scratch / "run")}
        gpu: dict[str, Any] = {"has_graphs": lambda _: True, "free_bytes": lambda _: 80 * 2**30}
        stack.enter_context(patch.multiple(cuda, record_graph=free_replay, **gpu))
        # The check would see through a free replay.
        stack.enter_context(patch.object(RecordedStep, "check", lambda *given: None))
        for stage, (owner, name) in STAGES.items():
            stack.enter_context(patch.object(owner, name, timed(stage, getattr(owner, name))))
        server, client = load_apps()
        grid = LocalGrid(client, simulated_nodes(1), COMMON | places | changes)
        server(grid, grid.server_context)
        summary = json.loads((scratch / "run/summary.json").read_text())
    if any(path.startswith("eager") for path in summary.get("training_paths", ())):
        raise SystemExit("Some clients trained without a graph, so the times would be wrong.")
    by_round = {stage: np.reshape(times, (ROUNDS, -1)) for stage, times in spent.items()}
    return {stage: median(times.sum(axis=1)[WARM_UP:]) for stage, times in by_round.items()}


def main() -> None:
    logging.disable(logging.INFO)
    torch.set_num_threads(1)
    rows = {f"thin, local-steps={n}": measure(THIN | {"local-steps": n}) for n in (8, 1)}
    with patch.object(Trainer, "fit", untrained):
        whole = measure({"model": "vgg11", "budgets": "full", "clients-per-round": 1})
    rows["VGG-11, one reply"] = whole
    print(f"| ms in a round | {' | '.join(STAGES)} | all |")
    for name, row in rows.items():
        cells = [*(row[stage] for stage in STAGES), sum(row.values())]
        print(f"| {name} | {' | '.join(f'{cell:.0f}' for cell in cells)} |")


if __name__ == "__main__":
    main()
