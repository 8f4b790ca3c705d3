import json
import re
import subprocess
import sys
from pathlib import Path
from threading import Event
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
from helpers import CPU, ROOT, random_images, tiny
from torch.utils.flop_counter import FlopCounterMode

from fade_flower import FadeError
from fade_flower.app.data.loading import load_spec
from fade_flower.app.run_model.experiment import RunExperiment
from fade_flower.core.data.images import Images
from fade_flower.core.data.samples import DataSpec
from fade_flower.core.evaluation.accuracy import ModelUnderTest, judge, standard_attack
from fade_flower.core.evaluation.cascade import Cascade
from fade_flower.core.models.architecture import Architecture, Span
from fade_flower.core.options.budgets import Bytes, Cuts, Modules, parse_size
from fade_flower.core.partition.costs import Costs
from fade_flower.core.partition.cuts import least_budget
from fade_flower.core.partition.planner import least_memory, plan
from fade_flower.core.training.attacks import input_gradient, summed_cross_entropy
from fade_flower.core.training.local import Trainer
from fade_flower.core.training.memory_plan import PLAIN, MemoryPlan
from fade_flower.core.training.prefix import model_to_evaluate
from fade_flower.federation.dealing import deal_budgets
from fade_flower.federation.settings import Settings


def costs_of(**given):
    given = {key.replace("_", "-"): value for key, value in given.items()}
    given = {"strategy": "fade", "recipe": "textbook"} | given
    settings = Settings.read(given)
    return Costs(Architecture(settings.model, load_spec(settings), settings.norm), settings)


@pytest.fixture(scope="module")
def vgg():
    return costs_of(model="vgg11", dataset="cifar10")


def test_flops_of_a_linear_layer_by_hand():
    # 50 samples through 64 x 10 weights. Each of 10 attack steps goes forward and back to the
    # input; the update goes forward and back to the weights. Then the prefix, once.
    costs, one_pass = costs_of(), 2 * 50 * 64 * 10
    convolutions = 9 * (784 * 8 + 196 * 8 * 16 + 196 * 16 * 16 + 49 * 16 * 32 + 49 * 32 * 64)
    prefix = 2 * 50 * (convolutions + 64 * 9 * 64)
    assert costs.flops(Span(6, 7), MemoryPlan()) == 22 * one_pass + prefix


def peak_of(work, *arguments):
    with torch.profiler.profile(profile_memory=True) as profile:
        work(*arguments)
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    return np.cumsum([e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())]).max()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "memory_plan"),
    [
        ({}, MemoryPlan()),
        ({}, MemoryPlan(chunks=2, sliced=True, features_first=True)),
        ({"attack-on": "pixels"}, MemoryPlan()),
        ({"attack-on": "pixels"}, MemoryPlan(chunks=4, sliced=True)),
        ({"objective": "trades", "optimizer": "adamw", "threat": "l2"}, MemoryPlan()),
        ({"objective": "mart", "attack-on": "pixels"}, MemoryPlan(chunks=2)),
        ({"objective": "mine:LogitPairing", "attack": "mine:Momentum"}, MemoryPlan()),
        ({"strategy": "fade-exact", "optimizer": "relative-adamw"}, MemoryPlan()),
        ({"strategy": "fade-exact"}, MemoryPlan(chunks=4, sliced=True)),
        ({"strategy": "fade-exact"}, MemoryPlan(micro_batch=100, recomputed=3)),
        ({"strategy": "fade-exact"}, MemoryPlan(recomputed=6, recomputes_attack=True)),
        ({"norm": "group"}, MemoryPlan(micro_batch=100, frozen_weights="disk")),
        ({"attack-steps": 23}, MemoryPlan()),
    ],
)
def test_flops_and_tensor_memory_agree_with_a_real_update(changes, memory_plan):
    """The own parts are the manual's."""
    source, *_ = re.findall(r"```python\n(.*?)```", (ROOT / "docs/parts.md").read_text(), re.DOTALL)
    Path("mine.py").write_text(source)
    experiment = RunExperiment(tiny({"budgets": "full", "batch-size": 200} | changes))
    module, tensors = Span(1, 4), experiment.start_tensors()
    job = experiment.job(2, 0, experiment.plans[0], module, memory_plan)
    trainer = Trainer(experiment.settings, experiment.architecture, CPU)
    counter = FlopCounterMode(display=False)
    counter.mod_tracker = MagicMock(parents={"Global"})  # Its hooks reject `autograd.grad`.
    with counter:
        trainer.train(job, experiment.data.shard(0), dict(tensors), Event())
    assert counter.get_total_flops() == 2 * experiment.costs.flops(module, memory_plan)

    tensors = experiment.start_tensors()
    allocated = peak_of(trainer.train, job, experiment.data.shard(0), dict(tensors), Event())
    assert allocated <= experiment.costs.memory(module, memory_plan) <= 1.3 * allocated


@pytest.mark.parametrize("sliced", [False, True])
def test_an_evaluations_attack_allocates_no_more_than_its_plan(sliced):
    experiment = RunExperiment(tiny({"model": "cnn7"}))
    layers, tensors = experiment.architecture.layers, experiment.start_tensors()
    model = model_to_evaluate(layers, tensors, CPU, sliced=sliced)
    pixels, labels = torch.rand(100, 1, 28, 28), torch.zeros(100, dtype=torch.long)
    allocated = peak_of(input_gradient, model, pixels, labels, summed_cross_entropy)
    planned = experiment.costs.evaluation_memory(100, MemoryPlan(sliced=sliced))
    assert allocated <= planned <= 1.4 * allocated


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_the_cascade_keeps_to_the_plan_where_images_take_all_the_memory(norm):
    Path("flat.py").write_text(
        "from torch import nn\ndef build(classes): return [nn.Flatten(), nn.Linear(3 * 64**2, 2)]"
    )
    given = {"model": "flat:build", "dataset": "folder", "budgets": "full"}
    sys.path.insert(0, ".")
    experiment = RunExperiment(tiny(given), ask_devices=lambda: DataSpec((3, 64, 64), ("a", "b")))
    model = experiment.architecture.build()
    model[-1].bias.data[0] = 100  # So that every image survives, and gets every attack.
    images = Images.of(random_images(100, (64, 64, 3)), np.zeros(100, dtype=int))
    attacker = Cascade(standard_attack(0.01, norm=norm))
    allocated = peak_of(judge, ModelUnderTest(model), images, attacker, CPU, 100)
    assert 3 * 4 * images.store.size < allocated <= experiment.costs.evaluation_memory(100, PLAIN)


@pytest.mark.parametrize("sliced", [False, True])
def test_measuring_a_clients_own_statistics_allocates_no_more_than_its_plan(sliced):
    experiment = RunExperiment(tiny({"strategy": "fedbn", "batch-size": 100}))
    trainer, plan = (
        Trainer(experiment.settings, experiment.architecture, CPU),
        MemoryPlan(1, sliced),
    )
    shard, tensors = experiment.data.shard(0), experiment.start_tensors()
    allocated = peak_of(trainer.test_statistics, 0, shard, tensors, plan)
    assert allocated <= experiment.costs.evaluation_memory(100, plan)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_devices_process_stays_within_its_plan():
    command = [sys.executable, ROOT / "benchmarks/memory.py", "rows.jsonl", "--models", "vgg11"]
    subprocess.run([*command, "--only", "conv7 lean", "--set", "strategy=fade"], check=True)
    row = json.loads(Path("rows.jsonl").read_text())
    # Weights, gradients and momentum of a 512 x 512 convolution take 27 MiB.
    assert 27 * 2**20 < row["measured"] <= row["planned"]


@pytest.mark.slow
@pytest.mark.parametrize(("share", "most_modules"), [(1, 1), (0.4, 4), (0.25, 9)])
def test_vgg11_fits_a_share_of_its_memory(vgg, share, most_modules):
    budget = int(share * plan(Modules(1), vgg).budget_bytes)
    made = plan(Bytes(budget), vgg)
    assert len(made.modules) <= most_modules
    assert all(vgg.memory(*module) <= budget for module in made.memory_plan.items())
    assert [layer for module in made.modules for layer in range(*module)] == list(range(9))


@pytest.mark.slow
def test_time_is_traded_for_memory_only_when_it_must_be(vgg):
    whole = plan(Modules(1), vgg).budget_bytes
    assert plan(Bytes(whole), vgg).memory_plan == {Span(0, 9): MemoryPlan()}
    assert plan(Bytes(whole - 1), vgg).memory_plan != {Span(0, 9): MemoryPlan()}


def test_n_modules_stands_for_its_largest_module(vgg):
    made = plan(Modules(3), vgg)
    assert len(made.modules) == 3
    assert made.budget_bytes == max(vgg.memory(*module) for module in made.memory_plan.items())
    with pytest.raises(FadeError, match="has 9 layers, too few for 10-modules"):
        plan(Modules(10), vgg)


@pytest.mark.slow
def test_an_attack_on_pixels_keeps_to_the_bytes_that_fade_has(vgg):
    plus = costs_of(model="vgg11", dataset="cifar10", strategy="fade-plus")
    for count, keeps_its_cut in ((2, True), (3, False)):
        fades, made = plan(Modules(count), vgg), plan(Modules(count), plus)
        assert made.budget_bytes == fades.budget_bytes
        assert max(plus.memory(*module) for module in made.memory_plan.items()) <= made.budget_bytes
        assert (len(made.modules), made.modules == fades.modules) == (count, keeps_its_cut)
    made = plan(Modules(4), plus)
    assert made.modules == plan(Modules(4), vgg).modules
    assert made.memory_plan[made.modules[-1]].recomputed
    reference = costs_of(model="vgg11", dataset="cifar10", strategy="fade-plus", fast_path=False)
    plain = plan(Modules(4), reference)  # It has no way to save memory, so it takes more.
    assert (plain.modules, plain.budget_bytes > made.budget_bytes) == (made.modules, True)


def test_named_cuts(vgg):
    assert plan(Cuts(("conv6", "conv3")), vgg).modules == (Span(0, 3), Span(3, 6), Span(6, 9))
    with pytest.raises(FadeError, match="budgets: the cut 'fc1' is unknown"):
        plan(Cuts(("fc1",)), vgg)


@pytest.mark.slow
def test_a_refusal_gives_remedies_that_work():
    with pytest.raises(FadeError, match=r"any module with layer conv\d needs") as refusal:
        plan(parse_size("2MiB"), costs_of())
    least, batch = re.search(r"works is (\S+)\. .* to (\d+)", str(refusal.value)).groups()
    assert plan(parse_size(least), costs_of()).modules
    assert plan(parse_size("2MiB"), costs_of(batch_size=batch)).modules
    for budget, size in [
        (Bytes(parse_size(least).size - 110_000), 50),
        (parse_size("2MiB"), int(batch) + 1),
    ]:
        with pytest.raises(FadeError):
            plan(budget, costs_of(batch_size=size))
    with pytest.raises(FadeError, match="No batch-size would fit"):
        plan(parse_size("100kB"), costs_of())


def test_budgets_are_dealt_in_their_shares():
    settings = Settings.read({"budgets": "20%:full, 0%:4-modules, 30%:2-modules, 50%:3-modules"})
    assert np.bincount(deal_budgets(settings)).tolist() == [20, 0, 30, 50]


def test_a_gradient_of_a_gradient_is_planned_high_and_never_in_slices():
    Path("mine.py").write_text(
        "import torch\n"
        "from fade_flower.parts import Objective\n"
        "class Smooth(Objective):\n"
        "    def loss(self, model, inputs, labels):\n"
        "        inputs = inputs.clone().requires_grad_()\n"
        "        loss = torch.nn.functional.cross_entropy(model(inputs), labels)\n"
        "        [slope] = torch.autograd.grad(loss, inputs, create_graph=True)\n"
        "        return loss + slope.square().sum()\n"
    )
    experiment = RunExperiment(
        tiny({"budgets": "full", "batch-size": 200, "objective": "mine:Smooth"})
    )
    job = experiment.job(2, 0, experiment.plans[0], Span(1, 4), MemoryPlan())
    trainer = Trainer(experiment.settings, experiment.architecture, CPU)
    tensors = experiment.start_tensors()
    allocated = peak_of(trainer.train, job, experiment.data.shard(0), dict(tensors), Event())
    assert allocated <= experiment.memory_of(job) <= 2 * allocated
    least = least_budget(7, least_memory(experiment.costs))
    assert not any(each.sliced for each in experiment.plan_of(0, least).memory_plan.values())
