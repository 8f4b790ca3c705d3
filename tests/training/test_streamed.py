"""The way `streamed`, held to the plain update and to `reference.py`."""

import copy
import os
import random
import resource
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from threading import Event

import pytest
import torch
import torch.nn.functional as F
from helpers import CPU, tiny, write_tree
from pretend_gpu import CUDA, pretend_gpu
from reference import plain_update
from torch import nn
from torch.utils.data import TensorDataset

import fade_flower as fade
from fade_flower.app.run_model.experiment import RunExperiment
from fade_flower.core.data.datasets import DatasetSamples
from fade_flower.core.partition.limits import disk_use
from fade_flower.core.partition.planner import least_memory
from fade_flower.core.partition.plans import Room
from fade_flower.core.partition.savings import Savings
from fade_flower.core.seeds import seeded_torch
from fade_flower.core.training.local import Trainer
from fade_flower.core.training.memory_plan import PLAIN, MemoryPlan, Streaming
from fade_flower.core.training.stored import Stored
from fade_flower.core.training.streaming import scratch
from fade_flower.core.training.streaming.layers import StreamedLayers
from fade_flower.core.training.streaming.paged import MOST_WORK, Paged, Pager
from fade_flower.core.training.streaming.scratch import Scratch
from fade_flower.core.training.ways import STREAMED
from fade_flower.parts import Method, Objective, Optimizer

LEAN = MemoryPlan(4, recomputed=3, recomputes_attack=True, frozen_weights="disk")
LEAN = replace(LEAN, streaming=Streaming(3))
ROOMY = replace(LEAN, recomputed=0, streaming=Streaming(3, passing=50_000, resident=200_000))


def trained(changes, memory_plan, device=CPU):
    given = {"dataset": "folder", "data-dir": write_tree("images", count=9), "budgets": "full"}
    given |= {"num-clients": 1, "clients-per-round": 1, "split": "iid", "augment": True}
    experiment = RunExperiment(tiny(given | {"batch-size": 11, "strategy": "fade-auto"} | changes))
    job = experiment.job(1, 0, experiment.plans[0], experiment.costs.whole, memory_plan)
    trainer = Trainer(experiment.settings, experiment.architecture, device, folder=Path("scratch"))
    start = experiment.start_tensors()
    before = copy.deepcopy(given := dict(start))
    result = trainer.train(
        replace(job, way_name="streamed"), experiment.data.shard(0), start, Event()
    )
    torch.testing.assert_close(given, before, rtol=0, atol=0)
    tensors = result.tensors | result.kept
    assert any(isinstance(t, Paged) for t in tensors.values()) == bool(memory_plan.streaming)
    read = {name: torch.empty(t.shape, dtype=t.dtype).copy_(t) for name, t in tensors.items()}
    return read | {"loss": result.loss}


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize(
    "changes",
    [
        {"local-steps": 1, "gradient-clip": 0.1, "momentum": 0},
        {"local-steps": 3, "proximal-mu": 0.1, "logit-adjustment": 1},
        {"objective": "trades", "optimizer": "adamw", "gradient-clip": 0.1},
        {"objective": "mart", "optimizer": "relative-adamw", "classifier-rate": 3},
        {"objective": "freelb", "threat": "l2"},
        {"objective": "awp"},
        {"objective": "scaffold", "gradient-clip": 0.1},
        {"trainable": "lora"},
        {"trainable": "from=conv3"},
        {"norm-sharing": "dual"},
    ],
    ids=lambda changes: "-".join(map(str, changes.values())),
)
@pytest.mark.parametrize("norm", ["batch", "group"])
def test_it_gives_the_update_that_a_simulation_does(float64, changes, norm):
    if norm == "group" and "norm-sharing" in changes:
        changes = {"train-epsilon": 0}
    changes, plan = changes | {"norm": norm}, LEAN if norm == "batch" else ROOMY
    simulated = plan.simulated(has_batch_norm=norm == "batch")
    assert (simulated == PLAIN) == (norm == "group")
    assert_same(trained(changes, plan), trained(changes, simulated))
    assert not list(Path("scratch").iterdir())


def test_on_a_gpu_it_streams_from_the_host_and_the_disk():
    changes = {"norm": "group", "optimizer": "adamw", "gradient-clip": 0.1, "train-epsilon": 0}
    expected = trained(changes, PLAIN)
    with pretend_gpu() as gpu:
        found = trained(changes, ROOMY, CUDA)
        attacked = trained({"local-steps": 1}, LEAN, CUDA)
    assert not gpu.refusals
    assert 0 < attacked["loss"] < 10
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.wide = nn.LayerNorm(width), nn.Linear(width, 2 * width)
        self.narrow, self.offsets = nn.Linear(2 * width, width), nn.Parameter(torch.randn(1, width))

    def forward(self, inputs):
        return inputs + self.narrow(F.gelu(self.wide(self.norm(inputs)))) * self.offsets.tanh()


def random_model(draws):
    channels, width = draws.choice([4, 8]), draws.choice([96, 128, 160])
    steps = [nn.Conv2d(3, channels, 3, 2), nn.ReLU(inplace=True)]
    steps += [nn.Conv2d(channels, channels, 1), nn.GroupNorm(2, channels)] * draws.randint(0, 1)
    steps += [nn.Flatten(), nn.Linear(channels * 9, width)]
    steps += [Block(width) for _ in range(draws.randint(6, 9))]
    return nn.Sequential(*steps, nn.Linear(width, 3))


def examples(count=24):
    return TensorDataset(torch.rand(count, 3, 8, 8), torch.arange(count) % 3)


def streamed_plan(layers, recipe, share=0.5, **more):
    """Between the least budget that streams the model, and the least that holds it."""
    costs = fade.plan(layers, "full", recipe)._costs
    least = STREAMED.least_plan(Room(None, 0, costs, Savings(1)))
    low, high = costs.under(STREAMED).memory(costs.whole, least), least_memory(costs)(costs.whole)
    return fade.plan(layers, int(low + share * (high - 1 - low)), recipe, **more)


@pytest.mark.parametrize("seed", range(6))
def test_for_any_model_and_budget_it_is_the_reference_and_writes_no_more_than_planned(
    float64, monkeypatch, seed
):
    draws, scratches, real = random.Random(seed), [], Scratch.__init__
    monkeypatch.setattr(Scratch, "__init__", lambda *a: (scratches.append(a[0]), real(*a))[1])
    with seeded_torch(seed):
        model, dataset = random_model(draws), examples()
    recipe = fade.Recipe(
        batch_size=draws.randint(2, 9),
        local_steps=draws.randint(1, 3),
        attack_steps=2,
        optimizer=draws.choice(["sgd", "adamw"]),
        objective=draws.choice(["adversarial", "trades"]),
        gradient_clip=draws.choice([0, 0.05]),
    )
    twin, layers = copy.deepcopy(model), fade.cut(model, torch.rand(1, 3, 8, 8))
    plan = streamed_plan(layers, recipe, draws.random(), folder="scratch")
    assert plan.way == "streamed"
    loss = fade.train(layers, dataset, plan)

    job, samples = plan.job(1), DatasetSamples.of(dataset, layers.architecture.spec)
    steps = job.local_steps(recipe, len(dataset))
    batches = Trainer(recipe, layers.architecture, CPU).batches(
        samples, "batches", 1, 0, steps=steps
    )
    assert loss == pytest.approx(plain_update(twin, batches, job.recipe))
    assert_same(model.state_dict(), twin.state_dict())
    # The plan is for float32, and each tensor takes whole pages.
    assert 0 < scratches[0].written <= 2.3 * plan.written_bytes


def pager():
    return Pager(Scratch(Path("scratch"), Streaming(1)))


def test_a_layer_drops_in_the_backward_pass_what_it_dropped_in_the_forward_pass(float64):
    layers = [nn.Sequential(nn.Linear(6, 6), nn.Dropout(), nn.BatchNorm1d(6)) for _ in range(3)]
    twins, inputs = copy.deepcopy(layers), torch.randn(4, 6, requires_grad=True)

    def gradients(forward, own):
        with seeded_torch(1):
            outputs = forward(inputs)
        weights = [each for layer in own for each in layer.parameters()]
        return outputs, torch.autograd.grad(outputs.pow(3).sum(), [inputs, *weights])

    def layer_by_layer(features):
        for layer in twins:
            features = torch.cat([layer(piece) for piece in features.split(2)])
        return features

    found = gradients(StreamedLayers(layers, pager(), 2), layers)
    assert_same(found, gradients(layer_by_layer, twins))
    assert layers[0][2].num_batches_tracked == 2


def test_a_paged_tensor_changes_as_a_plain_one_does_and_writes_only_when_it_must():
    def work(weights, other):
        old = weights.clone()
        weights.mul_(2).add_(other, alpha=3)
        weights[0].zero_()
        other.sub_(weights.data)
        weights.data = weights - old
        return weights, other, old, (old * 2).half(), old > 0, torch.full_like(old, 4), old.T * 2

    start, other, own = torch.randn(2, 3), torch.randn(2, 3), pager()
    kept = start.clone()
    found = work(own.borrowed(start, start.dtype, CPU), own.paged(other.clone()))
    written = own.scratch.written
    for paged, plain in zip(found, work(start.clone(), other), strict=True):
        assert (paged.dtype, paged.equal(plain)) == (plain.dtype, True)
    assert (start.equal(kept), written) == (True, scratch.mmap.ALLOCATIONGRANULARITY)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_weight_in_a_devices_cache_is_released_after_each_read_and_never_written_to(dtype):
    flat, releases, own = torch.arange(10, dtype=dtype), [], pager()
    stored = Stored(flat[4:].view(2, 3), dtype, CPU, lambda: releases.append(1))
    weights = own.borrowed(stored, torch.float32, CPU)
    assert (F.linear(torch.ones(3), weights).tolist(), len(releases)) == ([15, 24], 1)
    weights.mul_(2).sub_(stored)[1].neg_()
    assert (weights.sum().item(), own.scratch.written) == (15 - 24, 0)
    own.settle()
    assert (weights[1, 2].item(), flat.tolist()) == (-9, list(range(10)))


def test_noise_is_drawn_once_and_a_long_chain_is_not_run_at_every_read():
    weights = pager().paged(torch.ones(2, 2))
    noise = torch.randn_like(weights)
    assert (isinstance(noise, Paged), noise.equal(noise.clone())) == (True, True)
    for _ in range(100):
        weights.add_(weights).div_(2)
    assert (weights.sum().item(), weights.cell.values.work <= MOST_WORK) == (4, True)


def test_a_place_in_the_file_is_used_again_only_once_nothing_reads_it():
    own = pager().scratch
    first = own.put(torch.ones(2, 3, 4, 5).to(memory_format=torch.channels_last))()
    second = own.put(torch.zeros(120))
    assert (first.sum().item(), first.stride(1)) == (120, 1)
    del first
    third = own.put(torch.full((120,), 2.0))
    status = os.fstat(own.file.fileno())
    assert (second().sum().item(), third().sum().item(), third.start) == (0, 240, 0)
    assert (status.st_nlink, status.st_mode & 0o077) == (0, 0)


class SignStep(Optimizer):
    def new_state(self, weights):
        return [torch.zeros_like(weights)]

    def move(self, weights, gradient, state, rate):
        state[0].lerp_(gradient, 0.5)
        weights.sub_(rate * (state[0] / (state[0].abs() + 1e-3)))


class Drift(Method):
    """What it keeps is made from the weights that the round started with."""

    kept, copies = ("drift",), 1

    def begin(self, client):
        self.start = {name: each.clone() for name, each in client.weights.items()}

    def on_gradient(self, client, name, gradient):
        return gradient + 0.1 * client.kept["drift"][name]

    def end(self, client):
        client.kept["drift"] = {n: each - self.start[n] for n, each in client.weights.items()}


class Saliency(Objective):
    def loss(self, model, inputs, labels):
        loss = F.cross_entropy(model(inputs := inputs.clone().requires_grad_()), labels)
        [gradient] = torch.autograd.grad(loss, inputs, retain_graph=True)
        return loss + F.cross_entropy(model(inputs.detach() + gradient), labels)


@pytest.mark.parametrize(
    "parts", [{"optimizer": SignStep()}, {"objective": Drift()}, {"objective": Saliency()}]
)
def test_a_users_own_parts_need_no_change(float64, parts):
    model, dataset = random_model(random.Random(1)), examples()
    recipe = fade.Recipe(batch_size=4, local_steps=2, attack_steps=1, learning_rate=0.01, **parts)
    streamed, whole = (fade.cut(m, torch.rand(1, 3, 8, 8)) for m in (model, copy.deepcopy(model)))
    plans = streamed_plan(streamed, recipe, 0), fade.plan(whole, "12MiB", recipe)
    whole_plan = plans[1] if plans[1].way == "whole" else fade.plan(whole, "40MiB", recipe)
    assert (plans[0].way, whole_plan.way) == ("streamed", "whole")
    for _ in range(2):
        fade.train(streamed, dataset, plans[0])
        fade.train(whole, dataset, whole_plan)
    assert_same(model.state_dict() | streamed.state, whole.model.state_dict() | whole.state)


@pytest.fixture
def layers():
    return fade.cut(random_model(random.Random(1)), torch.rand(1, 3, 8, 8))


def test_with_more_memory_it_writes_less_and_recomputes_no_more(layers):
    recipe = fade.Recipe(batch_size=16, local_steps=1)
    plans = [streamed_plan(layers, recipe, share / 6) for share in range(7)]
    written = [plan.written_bytes for plan in plans]
    work = [(own.recomputed, own.chunks) for own in (plan.job(1).memory_plan for plan in plans)]
    assert (written, work) == (sorted(written, reverse=True), sorted(work, reverse=True))
    assert written[-1] < written[0]
    assert disk_use(plans[0]._made.own(plans[0]._costs), plans[0].job(1)).written > written[0]


def test_a_disk_that_fills_up_gives_a_clear_error_and_leaves_the_model_as_it_was(layers):
    plan = streamed_plan(layers, fade.Recipe(batch_size=4), 0, folder="scratch")
    before, limits = (
        copy.deepcopy(layers.model.state_dict()),
        resource.getrlimit(resource.RLIMIT_FSIZE),
    )
    resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, limits[1]))
    try:
        with pytest.raises(fade.FadeError, match=r"Cannot write .*scratch: File too large"):
            fade.train(layers, examples(), plan)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert_same(layers.model.state_dict(), before)
    assert (list(Path("scratch").iterdir()), Path("scratch").stat().st_mode & 0o077) == ([], 0)


@pytest.mark.skipif(not Path("/dev/shm").is_dir(), reason="needs a tmpfs")
def test_a_disk_that_is_memory_is_not_streamed_from(layers):
    plan = streamed_plan(layers, fade.Recipe(batch_size=4), 0.9, folder="/dev/shm/unused")
    assert plan.way == "fade-exact"
    assert "Streaming it needs a disk, and its folder is full or lies in memory" in repr(plan)


KILLED = """
import os, signal, torch
from pathlib import Path
from fade_flower.core.training.memory_plan import Streaming
from fade_flower.core.training.streaming.scratch import Scratch
kept = Scratch(Path("scratch"), Streaming(1)).put(torch.ones(9999))
os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.slow
def test_a_job_that_is_killed_leaves_no_file():
    assert subprocess.run([sys.executable, "-c", KILLED]).returncode == -signal.SIGKILL
    assert not list(Path("scratch").iterdir())
