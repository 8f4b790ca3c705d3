"""Trying this machine out on random images: is its arithmetic right, and how quick is a step?"""

import time
from collections.abc import Callable
from functools import partial
from threading import Event
from typing import NamedTuple

import torch
import torch.nn.functional as F

from fade_flower.app.data.readers import reader_for
from fade_flower.app.run_model.experiment import RunExperiment
from fade_flower.core import memory
from fade_flower.core.data.samples import DataSpec
from fade_flower.core.hardware import gpu_of
from fade_flower.core.reuse import own_bytes, reusing_memory
from fade_flower.core.training.engines import engine_within
from fade_flower.core.training.job import Job
from fade_flower.core.training.local import Trainer
from fade_flower.federation.settings import Settings
from fade_flower.federation.settings.schema import DEFAULTS

TRIED_BYTES = 24 * 2**20


def convolution_error(device: torch.device) -> float:
    """Return the error of a convolution's output and gradients, relative to float64 on the CPU."""
    generator = torch.Generator().manual_seed(0)
    given = [
        torch.randn(*shape, generator=generator) for shape in ((8, 16, 16, 16), (32, 16, 3, 3))
    ]

    def results(where: torch.device, dtype: torch.dtype) -> list[torch.Tensor]:
        inputs, weights = (each.to(where, dtype, copy=True).requires_grad_() for each in given)
        outputs = F.conv2d(inputs, weights, padding=1)
        gradients = torch.autograd.grad(outputs.square().sum(), (inputs, weights))
        return [each.detach().cpu().double() for each in (outputs, *gradients)]

    here, exact = results(device, torch.float32), results(torch.device("cpu"), torch.float64)
    errors = [(a - b).norm() / b.norm() for a, b in zip(here, exact, strict=True)]
    return torch.stack(errors).max().item()


class Freeing(NamedTuple):
    """Says whether the memory of a freed tensor does what a device relies on."""

    goes_back: bool
    is_reused: bool


def try_freeing() -> Freeing:
    def kept() -> int:
        before = own_bytes()
        torch.ones(TRIED_BYTES, dtype=torch.uint8)
        return own_bytes() - before

    memory.return_freed_memory()
    memory.trim_heap()
    goes_back, before = kept() < TRIED_BYTES / 2, own_bytes()
    with reusing_memory(4 * TRIED_BYTES):
        is_reused = kept() > TRIED_BYTES / 2
    return Freeing(goes_back and own_bytes() - before < TRIED_BYTES / 2, is_reused)


class Step(NamedTuple):
    module: str
    flops: int
    timed: Callable[[], float]
    """Takes the step, and returns its seconds."""


def trial_steps(settings: Settings, spec: DataSpec, budget: int) -> list[Step]:
    """Return a step for each module of this budget, as a device would train it."""
    changes = {"dataset": "folder", "data-dir": "", "budgets": f"{budget}B", "start-weights": ""}
    changes |= {
        "dataset-options": "",
        "fresh-layers": "",
        "split": "iid",
        "fleet-file": "",
        "allocation": "none",
    }
    changes |= {
        "strategy": "fade",
        "round-time": "0",
        "round-traffic": "0",
        "withdrawn": "",
        "split-options": "",
        "pretrained": "false",
    }
    unused = {"local-steps": 1, "local-epochs": 0, "energy-cap": 0, "evaluate-beside": False}
    unused |= {"epsilon-delay": 0}
    off = {key: DEFAULTS[key] for key in DEFAULTS if key.startswith("dp-")}
    settings = Settings.read({**settings.written(), **changes, **unused, **off})
    experiment, count = RunExperiment(settings, ask_devices=lambda: spec), settings.batch_size
    architecture, device = experiment.architecture, experiment.device
    plan, tensors = experiment.plan_of(0, budget, gpu_of(device)), experiment.start_tensors()
    images = reader_for(settings.modality).made_up(spec, count).for_model(tensors)
    memory.return_freed_memory()

    def seconds(job: Job) -> float:
        message, began = job.message_bytes(architecture), time.perf_counter()
        engine = engine_within(job, experiment.memory_of(job), architecture, settings, device)
        with memory.held_to(job.limit, device, message=message), reusing_memory(budget - message):
            Trainer(settings, architecture, device, engine).train(
                job, images, dict(tensors), Event()
            )
        return time.perf_counter() - began

    jobs = {experiment.architecture.label(m): experiment.job(1, 0, plan, m) for m in plan.modules}
    return [
        Step(name, experiment.step_flops(job, count), partial(seconds, job))
        for name, job in jobs.items()
    ]
