import copy
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from own_models import SHAPE, Net, changed, descend, example, images, state_of
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fade_flower as fade
from fade_flower import FadeError
from fade_flower.parts import Objective

EXACT = {"bfloat16_attack": False, "device": "cpu", "batch_size": 8, "local_steps": 2}


def trained(model, dataset, budget="full", rounds=1, **recipe):
    layers = fade.cut(model, example())
    plan = fade.plan(layers, budget, fade.Recipe(**EXACT | recipe))
    return plan, [fade.train(layers, dataset, plan) for _ in range(rounds)]


def least_budget(layers, recipe):
    with pytest.raises(FadeError) as refusal:
        fade.plan(layers, "1kB", recipe)
    return re.search(r"that works is (\S+MiB)", str(refusal.value))[1]


def test_a_round_moves_the_model_itself_as_torchs_own_loop_does():
    model, dataset = Net(), images()
    theirs = copy.deepcopy(model)
    _, [loss] = trained(model, dataset, epsilon=0)
    assert loss == pytest.approx(
        descend(theirs, *dataset.tensors, steps=2, rate=0.25, clip=1), 1e-4
    )
    torch.testing.assert_close(model.state_dict(), theirs.state_dict(), rtol=1e-4, atol=1e-5)


def test_mean_and_std_are_applied_before_the_model():
    model, dataset = Net(nn.Identity), images()
    theirs, (pixels, labels) = copy.deepcopy(model), dataset.tensors
    layers = fade.cut(model, example(), mean=0.5, std=[0.25] * 3)
    assert "Test its layers" in fade.evaluate(model, dataset, epsilon=0).warnings[0]
    fade.train(layers, dataset, fade.plan(layers, recipe=fade.Recipe(**EXACT, epsilon=0)))
    descend(theirs, (pixels - 0.5) / 0.25, labels, steps=2, rate=0.25, clip=1)
    torch.testing.assert_close(model.state_dict(), theirs.state_dict(), rtol=1e-4, atol=1e-5)


def test_a_smaller_budget_gives_the_same_attacked_update_in_less_memory(float64):
    model, dataset = Net(nn.Identity), images(64)
    other = copy.deepcopy(model)
    full, losses = trained(model, dataset, batch_size=64)
    tight, tight_losses = trained(other, dataset, full.memory_bytes // 2, batch_size=64)
    assert (tight.way, tight.has_room) == ("whole", False)
    assert tight.memory_bytes <= full.memory_bytes // 2
    assert "batches of" in str(tight)
    assert tight_losses == pytest.approx(losses)
    torch.testing.assert_close(other.state_dict(), model.state_dict())


@pytest.mark.parametrize("loss", ["model", "head"])
def test_modules_take_turns_and_heads_stay_out_of_the_model(loss):
    model = Net()
    layers, names = fade.cut(model, example()), model.state_dict().keys()
    plan = fade.plan(layers, "cuts=inner", fade.Recipe(**EXACT, module_loss=loss))
    assert plan.modules == [("first", "inner"), ("last", "fc")]
    for modules in ({"first", "norm", "inner"}, {"last", "fc"}, {"first", "norm", "inner"}):
        before, heads = state_of(model), copy.deepcopy(layers.state)
        fade.train(layers, images(), plan)
        assert changed(before, model.state_dict()) == modules
    assert (model.state_dict().keys(), bool(heads)) == (names, loss == "head")
    assert not any(heads[name].equal(layers.state[name]) for name in heads)


def test_frozen_weights_stay_also_on_the_least_budget():
    model, recipe = Net(), fade.Recipe(**EXACT)
    model.inner.requires_grad_(False)
    layers, before = fade.cut(model, example()), state_of(model)
    plan = fade.plan(layers, least_budget(layers, recipe), recipe)
    for _ in plan.modules:
        fade.train(layers, images(), plan)
    assert changed(before, model.state_dict()) == {"first", "norm", "last", "fc"}


def test_a_frozen_batch_norm_keeps_its_statistics():
    model = Net()
    model.norm.requires_grad_(False)
    trained(model, images())
    assert not model.norm.running_mean.any()
    assert type(model.norm) is nn.BatchNorm2d


def test_only_the_rounds_items_are_read_and_a_round_can_be_repeated():
    class Large:
        def __len__(self):
            return 100_000

        def __getitem__(self, index):
            read.append(index)
            return {"img": np.full(SHAPE, index % 256, np.uint8), "label": index % 4}

    read, layers = [], fade.cut(Net(), example())
    plan = fade.plan(layers, recipe=fade.Recipe(**EXACT))
    for number in (None, None, 1):
        fade.train(layers, Large(), plan, round=number)
    assert len(read) == 3 * 16
    assert read[:16] == read[32:] != read[16:32]


def test_an_objective_may_be_an_object():
    class Scaled(Objective):
        def __init__(self, factor):
            self.factor = factor

        def loss(self, model, inputs, labels):
            return self.factor * nn.functional.cross_entropy(model(inputs), labels)

    model, dataset = Net(), images()
    usual = nn.functional.cross_entropy(
        copy.deepcopy(model)(dataset.tensors[0]), dataset.tensors[1]
    )
    _, [loss] = trained(model, dataset, objective=Scaled(3), local_steps=1)
    assert loss == pytest.approx(3 * usual.item(), 1e-5)


def test_on_a_gpu_it_replays_a_graph_and_gives_the_cpus_update(pretend):
    model, dataset = Net(), images()
    other = copy.deepcopy(model)
    trained(model, dataset, rounds=2, epsilon=0)
    plan, _ = trained(other, dataset, rounds=2, epsilon=0, device="cuda")
    assert [*plan.engines._quick.paths.values()] == [{"cuda-graph"}]
    torch.testing.assert_close(other.state_dict(), model.state_dict(), rtol=1e-3, atol=1e-4)


PIXELS, LABELS = images().tensors


@pytest.mark.parametrize(
    ("dataset", "words"),
    [
        (TensorDataset(2 * PIXELS - 1, LABELS), "Take Normalize out"),
        (TensorDataset(255 * PIXELS, LABELS), "Divide them by 255"),
        ([{"a": PIXELS[0], "b": PIXELS[0], "label": 0}], "one must be an image"),
        (TensorDataset(PIXELS * torch.nan, LABELS), "range from nan"),
        (TensorDataset(PIXELS, LABELS + 4), "from 0 to 3"),
        (TensorDataset(PIXELS, torch.eye(4)[LABELS]), "from 0 to 3"),
        (TensorDataset(PIXELS.movedim(1, 3), LABELS), "channels first"),
        (TensorDataset(PIXELS), r"must be \(image, label\)"),
        ([(Image.new("RGB", (12, 12)), 0)], "ToTensor"),
        (DataLoader(images()), "loader's .dataset"),
        ([], "empty"),
    ],
)
def test_a_wrong_dataset_is_explained_and_changes_nothing(dataset, words):
    before = state_of(model := Net())
    with pytest.raises(FadeError, match=words):
        trained(model, dataset)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_round_that_diverges_leaves_the_model_as_it_was():
    before = state_of(model := Net())
    with pytest.raises(FadeError, match="diverged"):
        trained(model, images(), learning_rate=1e30, gradient_clip=0, local_steps=3)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: fade.Recipe(epsilom=0.1), "Did you mean 'epsilon'"),
        (lambda: fade.Recipe(epsilon=8), "did you mean 8/255"),
        (lambda: fade.Recipe(objective=Objective), "an instance of parts.Objective"),
        (lambda: fade.Recipe(lr=0.1), "give learning_rate"),
        (lambda: fade.cut(Net(), torch.rand(SHAPE)), "fails on a batch of"),
        (lambda: fade.cut(Net().half(), example()), r"model.float\(\)"),
        (lambda: fade.plan(Net()), r"cut\(model, example\)"),
        (lambda: trained(Net(), images(), "lots"), "is not a budget"),
        (lambda: trained(Net(), images(), epsilon_ramp=0.5), "needs schedule_rounds"),
    ],
)
def test_wrong_arguments_are_explained(call, words):
    with pytest.raises(FadeError, match=words):
        call()


@pytest.mark.slow
def test_a_budget_holds_in_a_process_that_never_imports_flower():
    program = """
import re, sys, torch, fade_flower as fade
from pathlib import Path
from torch import nn
status = Path("/proc/self/status")
def kilobytes(key): return int(re.search(key + r":\\s+(\\d+)", status.read_text())[1])
blocks = [m for c in (3, 32, 32, 32) for m in (nn.Conv2d(c, 32, 3, padding=1), nn.ReLU())]
model = nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 4))
data = torch.utils.data.TensorDataset(torch.rand(32, 3, 64, 64), torch.arange(32) % 4)
layers = fade.cut(model, torch.rand(1, 3, 64, 64))
recipe = fade.Recipe(local_steps=1, attack_steps=1, device="cpu")
plan = fade.plan(layers, "24MiB", recipe)
fade.train(layers, data, plan)  # This loads torch's kernels.
Path("/proc/self/clear_refs").write_text("5")
before = kilobytes("VmRSS")
fade.train(layers, data, plan)
print((kilobytes("VmHWM") - before) / 1024, fade.plan(layers, "full", recipe).memory_bytes / 2**20)
fade.evaluate(model, data, epsilon=0.01, steps=1, samples=1, checks=False)
assert "flwr" not in sys.modules
"""
    taken, unlimited = map(float, subprocess.check_output([sys.executable, "-c", program]).split())
    assert 6 < taken <= 24 < unlimited / 3
