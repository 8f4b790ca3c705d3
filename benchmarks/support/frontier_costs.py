"""These helpers measure the memory and time of one local step. They are not run directly."""

import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from torch.nn.functional import cross_entropy
from transformers import AutoModelForSequenceClassification

from fade_flower.core.partition.plans import Room
from fade_flower.core.partition.savings import savings_for
from fade_flower.core.training.ways import STREAMED
from fade_flower.federation.experiment import Experiment
from fade_flower.federation.wire.messages import TrainRequest
from memory import experiment_for, measure

Line = dict[str, Any]
STEP: Line = {"strategy": "fade-auto", "recipe": "one-step", "device": "cpu", "batch-size": 32}
STEP |= {"local-steps": 1, "attack-steps": 2, "objective": "adversarial"}
SHAPE = [3, 224, 224]

# A way's settings. With `least`, its modules take their leanest memory plans, whatever the budget.
BARE, PLAIN, LEAST = "bare PyTorch loop", "plain step", "least"
PAIR: dict[str, Line] = {BARE: {}, PLAIN: {}}
RIVALS: dict[str, Line] = PAIR | {
    "micro-batches, recomputed": {LEAST: True},
    "LoRA, at its least": {"trainable": "lora", LEAST: True},
    "FADE, 3 modules": {"strategy": "fade", "budgets": "3-modules"},
    "FADE, 3 modules, at its least": {"strategy": "fade", "budgets": "3-modules", LEAST: True},
}


def streamed(*sizes: int) -> dict[str, Line]:
    return {f"streamed in {size} MiB": {"budgets": f"{size}MiB"} for size in sizes}


def fresh(name: str) -> Line:
    return {"model": f"timm:{name}", "pretrained": False}


# A model's settings, and the ways in which it is measured.
MODELS: dict[str, tuple[Line, dict[str, Line]]] = {
    "ViT-B/16": ({"model": "hf:google/vit-base-patch16-224"}, RIVALS | streamed(384, 128)),
    "ResNet-50": ({"model": "timm:resnet50.a1_in1k"}, RIVALS | streamed(256)),
    "ViT-L/16": (fresh("vit_large_patch16_224") | {"batch-size": 8}, PAIR | streamed(256)),
    "BERT-base": ({"model": "hf:google-bert/bert-base-uncased"}, PAIR | streamed(96)),
    "ConvNeXt-tiny": (fresh("convnext_tiny"), PAIR | streamed(128)),
    "Swin-tiny": (fresh("swin_tiny_patch4_window7_224"), PAIR | streamed(128)),
}


def step_costs(model: str, way: str) -> Line:
    """Measure the module that needs most memory. The line is empty if its job fails."""
    given = STEP | MODELS[model][0] | MODELS[model][1][way]
    is_least = given.pop(LEAST, False)
    with tempfile.TemporaryDirectory() as scratch:
        experiment = experiment_for(given["model"], Path(scratch), given, SHAPE)
        settings, architecture = experiment.settings, experiment.architecture
        line = {"batch": settings.batch_size, "threads": torch.get_num_threads()}
        if way == BARE:
            return line | {"seconds": bare_seconds(experiment)}
        [plan] = experiment.plans
        if way.startswith("streamed") and plan.way is not STREAMED:
            raise SystemExit(f"{model}, {way}: the planner chose {plan.shown_way.name}.")
        if is_least:
            costs = plan.own(experiment.costs)
            savings = savings_for(costs)[-1 if costs.way.has_heads else 0]
            plan = Room(plan.budget, 0, costs, savings).leanest(lambda _: [plan.modules])
        last, modules = settings.num_server_rounds, plan.trainable_modules(experiment.costs)
        job = max((experiment.job(last, 0, plan, m) for m in modules), key=experiment.memory_of)
        about: Line = {"spec": architecture.spec, "blueprint": architecture.blueprint}
        header = TrainRequest(settings=settings, jobs=[job], disk=experiment.disk_of(job), **about)
        planned = experiment.memory_of(job)
        line |= {"planned": planned, "at_once": job.memory_plan.samples_at_once}
        measured = measure(experiment, header, planned, Path(scratch))
    return line | measured if measured else {}


def bare_seconds(experiment: Experiment) -> float:
    """Time the same step in this process, which has the allocator's default settings."""
    settings, shape = experiment.settings, experiment.architecture.input_shape
    if is_text := not experiment.architecture.has_plain_inputs:
        model = AutoModelForSequenceClassification.from_pretrained(settings.model[len("hf:") :])
        model.base_model.embeddings.requires_grad_(False)
        shape = settings.text_length, model.config.hidden_size
    else:
        model = experiment.architecture.build()
    optimiser, radius = torch.optim.SGD(model.parameters(), settings.learning_rate), settings.radius

    def loss(inputs: torch.Tensor) -> torch.Tensor:
        logits = model(inputs_embeds=inputs).logits if is_text else model(inputs)
        return cross_entropy(logits, torch.arange(len(inputs)) % 2)

    for _ in range(2):  # The first only warms up.
        began, clean = time.perf_counter(), torch.rand(settings.batch_size, *shape)
        shift = torch.empty_like(clean).uniform_(-radius, radius)
        model.eval().zero_grad()
        for _ in range(settings.attack_steps):
            [slope] = torch.autograd.grad(loss(clean + shift.requires_grad_()), shift)
            shift = (shift.detach() + radius * slope.sign()).clamp(-radius, radius)
        model.train()
        torch.autograd.backward(loss(clean + shift))
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimiser.step()
    return round(time.perf_counter() - began, 3)
