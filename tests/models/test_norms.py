"""Ordinary PyTorch layers in a user's model, under the settings that treat norms specially."""

from pathlib import Path

import pytest
import torch
from helpers import all_in, tiny, train, weights

from fade_flower import FadeError
from fade_flower.app.run_model.experiment import RunExperiment
from fade_flower.app.serving.preparing import prepared

SOURCE = """
import torch
from torch import nn

class Centre(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("level", torch.zeros(()))
    def forward(self, x):
        if self.training:
            self.level = 0.9 * self.level + 0.1 * x.detach().mean()
        return x - self.level

class Mask(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.register_buffer("keep", torch.tensor([1, 0, 1]).to(dtype).view(3, 1, 1))
    def forward(self, x):
        return x * self.keep

class Noted(nn.Identity):
    def get_extra_state(self):
        return {"version": 1}

def build():
    return [nn.Conv2d(1, 3, 7, 7), %s, nn.ReLU(), nn.Flatten(), nn.Linear(48, 10)]
"""
TRACKING = ["nn.SyncBatchNorm(3)", "nn.InstanceNorm2d(3, affine=True, track_running_stats=True)"]
PRIVATE = {"dp-noise-multiplier": 1}


def model_with(layer, **more):
    Path("mine.py").write_text(SOURCE % layer)
    return all_in(3, model="mine:build", budgets="full", num_server_rounds=1, **more)


@pytest.mark.parametrize("layer", TRACKING)
def test_fedbn_keeps_any_norm_on_its_clients(layer):
    run = train("a", model_with(layer, strategy="fedbn"))
    assert weights(run)["1.weight"].tolist() == [1, 1, 1]
    assert weights(run)["server@model/1.weight"].tolist() != [1, 1, 1]


@pytest.mark.parametrize("layer", [*TRACKING, "Centre()"])
def test_privacy_refuses_any_running_statistics(layer):
    with pytest.raises(FadeError, match=r"statistics.* has some in 1\."):
        prepared(RunExperiment(tiny(model_with(layer) | PRIVATE)))


@pytest.mark.parametrize(
    "layer",
    [
        "nn.InstanceNorm2d(3, affine=True)",
        "nn.utils.parametrizations.spectral_norm(nn.Conv2d(3, 3, 1))",
    ],
)
def test_privacy_accepts_layers_that_keep_nothing_of_the_images(layer):
    assert prepared(RunExperiment(tiny(model_with(layer) | PRIVATE))).settings.is_private


def test_statistics_that_cannot_be_measured_are_not_averaged_in_silence():
    with pytest.raises(FadeError, match=r"cannot measure the running statistics in 1\.level"):
        prepared(RunExperiment(tiny(model_with("Centre()", strategy="fedbn"))))


def test_fedbn_without_a_norm_says_so(log):
    prepared(RunExperiment(tiny(model_with("nn.GroupNorm(1, 3)", strategy="fedbn"))))
    assert "the clients keep nothing of their own" in log.text


@pytest.mark.parametrize("dtype", ["bool", "uint8"])
@pytest.mark.parametrize("part", [PRIVATE, {"secure-aggregation": True}])
def test_a_buffer_of_flags_comes_through_privacy_unchanged(dtype, part):
    run = train("a", model_with(f"Mask(torch.{dtype})") | part, nodes=3)
    expected = torch.tensor([1, 0, 1], dtype=getattr(torch, dtype))
    torch.testing.assert_close(weights(run)["1.keep"].flatten(), expected)


def test_a_cumulative_average_trains():
    run = train("a", model_with("nn.BatchNorm2d(3, momentum=None)"))
    assert weights(run)["1.num_batches_tracked"] == 2
    assert weights(run)["1.running_mean"].abs().min() > 0


@pytest.mark.parametrize(
    ("layer", "said"),
    [("Noted()", r"extra state of 1 \(Noted\)"), ("Mask(torch.int8)", r"1\.keep is of torch.int8")],
)
def test_state_that_cannot_travel_is_refused(layer, said):
    with pytest.raises(FadeError, match=said):
        RunExperiment(tiny(model_with(layer)))
