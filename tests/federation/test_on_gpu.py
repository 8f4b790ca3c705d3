"""Whole runs on a GPU, real or pretend, and faults that the pretend one must not let through."""

from contextlib import suppress
from itertools import count
from pathlib import Path

import pytest
import torch
from helpers import metrics, summary, train, weights, write_tree

from fade_flower.core.training import additions
from fade_flower.core.training.fast import cuda, replay
from fade_flower.errors import FadeError
from fade_flower.federation.node import runtime
from fade_flower.federation.wire import arrays

MODEL = """
from torch import nn
def block(inputs, norm):
    norm = nn.BatchNorm2d(8) if norm == "batch" else nn.GroupNorm(2, 8)
    return nn.Sequential(nn.Conv2d(inputs, 8, 3, padding=1), norm, nn.ReLU(), nn.MaxPool2d(2))
def build(channels, classes, norm):
    last = nn.Sequential(nn.Flatten(), nn.Linear(32, classes))
    return [block(channels, norm), block(8, norm), last]
"""
DEVICES = [{"partition-id": client} for client in range(4)]


@pytest.fixture
def given():
    """On noise: in a real image's flat parts, rounding decides which of equal values is pooled."""
    Path("mine.py").write_text(MODEL)
    return {
        "dataset": "folder",
        "data-dir": write_tree("images", count=50, shape=(8, 8, 3)),
        "model": "mine:build",
        "split": "iid",
        "epsilon": 0.01,
        "augment": True,
        "num-clients": 4,
        "clients-per-round": 3,
        "budgets": "50%:full, 50%:2-modules",
        "device": "cuda",
    }


def assert_same_weights(run, other):
    """A GPU's sums travel in float32."""
    torch.testing.assert_close(weights(run), weights(other), rtol=1e-5, atol=1e-6)


@pytest.mark.slow
@pytest.mark.usefixtures("float64", "any_gpu")
@pytest.mark.parametrize(
    "changes",
    [
        {"local-steps": "1..3"},
        {"strategy": "fedrbn"},
        {"strategy": "fedbn", "budgets": "full"},
        {"strategy": "fade-plus", "budgets": "2-modules", "batch-size": 32},
        {"attack": "n-fgsm", "attack-steps": 1, "final-attack-steps": 3, "budgets": "2-modules"},
    ],
    ids=["fade", "fedrbn", "fedbn", "fade-plus", "cheap-attack"],
)
def test_replaying_in_lanes_gives_the_reference_run(given, changes, log):
    replayed = train("a", given | changes, nodes=1)
    [used] = runtime._on_gpu.values()
    assert summary(replayed)["training_paths"] == ["cuda-graph"]
    assert used.data.train.resident is not None
    assert "without a CUDA graph" not in log.text
    assert_same_weights(replayed, train("b", given | changes | {"fast-path": False}, nodes=1))


@pytest.mark.slow
@pytest.mark.usefixtures("any_gpu")
@pytest.mark.parametrize(
    ("changes", "nodes"),
    [
        ({"strategy": "heterofl", "bfloat16-attack": True, "skip-tactics": True}, 1),
        ({"strategy": "fedmkd", "budgets": "full", "public-share": 0.1}, 1),
        ({"dp-noise-multiplier": 0.1, "norm": "group", "budgets": "full"}, 1),
        ({"compression": "float16", "aggregation": "median"}, DEVICES),
    ],
    ids=["heterofl-in-bfloat16", "fedmkd", "private", "devices"],
)
def test_the_other_kinds_of_run_lose_no_client_and_no_graph(given, changes, nodes, log):
    [line] = metrics(train("a", given | changes | {"num-server-rounds": 1}, nodes=nodes))
    assert not line.get("failed_clients")
    assert "without a CUDA graph" not in log.text


@pytest.mark.slow
@pytest.mark.usefixtures("float64", "any_gpu")
def test_a_run_whose_replays_stop_working_says_so_once_and_ends_as_the_eager_one(
    given, log, monkeypatch
):
    record_graph, replays = cuda.record_graph, count()

    def record(step, turns):
        replay = record_graph(step, turns)
        return lambda: replay() if next(replays) < 10 else None

    monkeypatch.setattr(cuda, "record_graph", record)
    run = train("a", given := given | {"budgets": "2-modules"}, nodes=1)
    assert summary(run)["training_paths"] == ["cuda-graph", "eager"]
    assert log.text.count("without a CUDA graph") == 1
    assert_same_weights(run, train("b", given | {"cuda-graphs": False}, nodes=1))


@pytest.mark.parametrize(
    ("changes", "nodes", "paths"),
    [
        ({}, 1, ["eager"]),
        ({"fast-path": False}, 1, ["reference"]),
        ({"bfloat16-attack": True}, 1, ["eager+bfloat16"]),
        ({"bfloat16-attack": True}, DEVICES, ["eager"]),
        ({"dp-noise-multiplier": 0.1, "norm": "group"}, 1, None),
    ],
)
def test_the_summary_names_the_path_on_a_cpu_too(given, monkeypatch, changes, nodes, paths):
    monkeypatch.setattr(runtime, "has_bfloat16", lambda device: True)
    run = train("a", given | changes | {"device": "cpu", "num-server-rounds": 1}, nodes=nodes)
    assert summary(run).get("training_paths") == paths


def test_a_resumed_run_remembers_the_paths_of_its_earlier_rounds(given, monkeypatch):
    given |= {"device": "cpu", "bfloat16-attack": True}
    for rounds in (1, 2):
        monkeypatch.setattr(runtime, "has_bfloat16", lambda device, has=rounds == 2: has)
        train("a", given | {"num-server-rounds": rounds, "resume": rounds == 2})
    assert summary("a")["training_paths"] == ["eager", "eager+bfloat16"]


def noise_from_the_host(inputs, seed):
    return torch.rand(inputs.shape, generator=torch.Generator(), device=inputs.device)


def step_that_reads_its_rate(graph, step=replay.RecordedStep._step):
    graph.rates[0].tolist()
    step(graph)


PLANTED = {
    "two devices": (additions.LabelShares, "to", lambda self, device: self),
    "generator of another device": (replay, "noise_like", noise_from_the_host),
    "during a capture": (replay.RecordedStep, "_step", step_that_reads_its_rate),
    "numpy": (arrays, "_fill", lambda flat, tensors: tensors[0].numpy()),
}


@pytest.mark.parametrize("fault", PLANTED)
def test_the_pretend_gpu_refuses_a_planted_fault(pretend, given, monkeypatch, fault):
    monkeypatch.setattr(*PLANTED[fault])
    once = {"num-server-rounds": 1, "clients-per-round": 1, "local-steps": 1}
    with suppress(FadeError):
        train("a", given | once | {"logit-adjustment": 1}, nodes=1)
    assert fault in pretend.refusals[0]
    pretend.refusals.clear()
