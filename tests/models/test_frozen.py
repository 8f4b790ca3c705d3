"""A frozen tensor is never uploaded, noised, decayed, or given a gradient or optimiser state."""

from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import all_in, metrics, random_images, start_of, summary, tiny, train, weights

from fade_flower.app.run_model.experiment import RunExperiment
from fade_flower.core.training.memory_plan import MemoryPlan

SOURCE = """
from torch import nn

def build(classes, norm, frozen=True):
    first, second = nn.Conv2d(1, 8, 7, 7), nn.Conv2d(8, 64, 3)
    scale = nn.BatchNorm2d(64) if norm == "batch" else nn.GroupNorm(1, 64)
    last = nn.Linear(256, classes)
    for weights in (*first.parameters(), second.weight, scale.weight):
        weights.requires_grad_(not frozen)
    return [first, nn.ReLU(), second, scale, nn.ReLU(), nn.Flatten(), last]

def thawed(classes, norm):
    return build(classes, norm, frozen=False)
"""
FROZEN = ["0.weight", "0.bias", "2.weight", "3.weight"]
GIVEN = all_in(3, model="mine:build", budgets="full", weight_decay=0.1, num_server_rounds=2)
PARTS = {
    "plain": {},
    "adamw": {"optimizer": "adamw", "server-momentum": 0.5, "proximal-mu": 0.1},
    "private": {"dp-noise-multiplier": 1, "norm": "group"},
    "secure": {"secure-aggregation": True},
    "half": {"compression": "float16", "aggregation": "median"},
    "fedbn": {"strategy": "fedbn"},
    "flower": {"strategy": "flwr.serverapp.strategy:FedAdam"},
    "fedmkd": {"strategy": "fedmkd", "dataset": "folder", "data-dir": "few.npz"},
}


@pytest.fixture(autouse=True)
def _model():
    Path("mine.py").write_text(SOURCE)
    np.savez("few", x=random_images(60, (28, 28, 1)), y=np.arange(60) % 3)


@pytest.mark.parametrize("name", PARTS)
def test_frozen_tensors_end_as_they_began(name):
    given = GIVEN | PARTS[name]
    run = train("a", given, nodes=3)
    start, end = start_of(given), weights(run)
    released = end | {n.removeprefix("server@model/"): t for n, t in end.items() if "model/" in n}
    assert all(released[each].equal(start[each]) for each in FROZEN)
    assert not released["3.bias"].equal(start["3.bias"])
    assert not any("No client trained" in warning for warning in summary(run).get("warnings", []))


def test_only_trainable_tensors_and_buffers_are_uploaded():
    # Two biases of 64, the last layer, and BatchNorm's two statistics and its counter.
    each = 4 * (2 * 64 + 2570 + 2 * 64) + 8
    assert metrics(train("a", GIVEN))[0]["bytes_up"] == 3 * each


def test_frozen_layers_can_be_cut_and_nobody_is_sent_to_train_one():
    given = GIVEN | {"budgets": "3-modules", "num-server-rounds": 4}
    assert summary(run := train("a", given))["partitions"] == {"3-modules": ["0", "2", "6"]}
    assert {start for line in metrics(run) for start in line["module_starts"]} == {1, 2}


def test_the_plan_has_no_gradient_or_state_for_frozen_weights():
    def memory(model, optimizer):
        costs = RunExperiment(tiny(GIVEN | {"model": model, "optimizer": optimizer})).costs
        return costs.memory(costs.whole, MemoryPlan())

    # AdamW keeps one more float than SGD for each trainable weight, and the margin is 4%.
    for model, trainable in (("mine:build", 2698), ("mine:thawed", 2698 + 400 + 4608 + 64)):
        more = memory(model, "adamw") - memory(model, "sgd")
        assert more == pytest.approx(1.04 * 4 * trainable, abs=2)


def test_frozen_weights_get_no_gradient(monkeypatch):
    seen = set()
    backward = torch.autograd.backward

    def spy(loss):
        nodes = [loss.grad_fn]
        while nodes:
            if hasattr(node := nodes.pop(), "variable"):
                seen.add(tuple(node.variable.shape))
            nodes += [each for each, _ in node.next_functions if each]
        backward(loss)

    RunExperiment(tiny(GIVEN))  # The planner's trial step is not the clients'.
    monkeypatch.setattr(torch.autograd, "backward", spy)
    train("a", GIVEN)
    assert seen - {()} == {(64,), (10,), (10, 256)}
