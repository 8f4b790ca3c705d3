"""Memory and compute of each partition, measured, beside the paper's way of counting."""

import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from threading import Event
from unittest.mock import MagicMock

import numpy as np
from torch.utils.flop_counter import FlopCounterMode

from fade_flower.app.data.published import published_spec
from fade_flower.app.run_model.experiment import RunExperiment
from fade_flower.core.data.images import Images
from fade_flower.core.models.architecture import Span
from fade_flower.core.options.sources import read_config
from fade_flower.core.partition.plans import Plan
from fade_flower.core.training.local import Trainer
from fade_flower.federation.experiment import Experiment
from fade_flower.federation.settings import Settings
from lab.rows import HERE, base_config

BUDGETS = ("full", "2-modules", "3-modules")
HEADER = [
    *("model", "strategy", "budget", "budget, MiB", "memory, MiB", "of the whole"),
    *("largest module's parameters", "mean FLOPs", "most FLOPs"),
]


def cost_rows(size: str, results: Path) -> Iterator[list[str]]:
    """For this size's models. All shares are of the whole model's figure."""
    for dataset in ("fashion-mnist", "cifar10"):
        given = read_config(base_config(size, dataset)) | {"dataset": "folder"}
        whole: dict[str, float] = {}
        for strategy in ("fade", "fade-plus"):
            for budget in BUDGETS[strategy != "fade" :]:
                settings = Settings.read(given | {"strategy": strategy, "budgets": budget})
                experiment = RunExperiment(settings, lambda name=dataset: published_spec(name))  # type: ignore[misc]
                [plan], layers = experiment.plans, experiment.architecture.layers
                flops = [_counted_flops(experiment, plan, module) for module in plan.modules]
                memory = _peak_memory(experiment, results)
                parameters = max(
                    sum(layer.parameters for layer in layers[slice(*module)])
                    for module in plan.modules
                )
                whole = whole or {"memory": memory, "parameters": parameters, "flops": flops[0]}
                yield [
                    *(f"{settings.model} on {dataset}", strategy, budget),
                    *(f"{each / 2**20:.1f}" for each in (plan.budget_bytes, memory)),
                    f"{memory / whole['memory']:.0%}",
                    f"{parameters / whole['parameters']:.0%}",
                    *(f"{each / whole['flops']:.0%}" for each in (fmean(flops), max(flops))),
                ]


def _counted_flops(experiment: Experiment, plan: Plan, module: Span) -> int:
    """By torch's own counter, over a real local update."""
    settings, (channels, *sides) = experiment.settings, experiment.architecture.spec.shape
    count = settings.batch_size
    images = Images.of(np.zeros((count, *sides, channels), np.uint8), np.zeros(count, np.int64))
    one_step = Settings.read(settings.written() | {"local-steps": 1})
    trainer = Trainer(one_step, experiment.architecture, experiment.device)
    counter = FlopCounterMode(display=False)
    counter.mod_tracker = MagicMock(parents={"Global"})  # Its hooks reject `autograd.grad`.
    job, tensors = experiment.job(1, 0, plan, module), experiment.start_tensors()
    with counter:
        trainer.train(job, images, tensors, Event())
    return counter.get_total_flops()


def _peak_memory(experiment: Experiment, results: Path) -> int:
    """Of the hungriest module, each in a process of its own, as on a device."""
    settings, shape = experiment.settings, experiment.architecture.spec.shape
    written = settings.written()
    name = f"{settings.model}-{shape[0]}-{settings.strategy}-{settings.budgets.shares[0][1]}"
    file = results / f"{name}.jsonl"
    kept = [f"{key}={written[key]}" for key in ("strategy", "batch-size", "local-steps")]
    command = [sys.executable, HERE.parents[1] / "benchmarks/memory.py", file, "--set", *kept]
    command += ["--models", settings.model, "--budgets", str(settings.budgets.shares[0][1])]
    command += ["--shape", *map(str, shape), "--device", experiment.device.type]
    subprocess.run(list(map(str, command)), stdout=subprocess.DEVNULL, check=True)
    return max(int(json.loads(line)["measured"]) for line in file.read_text().splitlines())
