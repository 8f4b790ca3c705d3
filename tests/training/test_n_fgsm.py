import math

import pytest
import torch
from helpers import tiny
from hypothesis import given
from hypothesis import strategies as st

from fade_flower import FadeError
from fade_flower.app.run_model.experiment import RunExperiment
from fade_flower.core.training.attacks import BALLS, PIXELS, UNBOUNDED, NoisyFgsm
from fade_flower.federation.settings import Settings


def attacked(clean, uniform, slope, *, bounds=PIXELS, norm="linf", steps=1, noise=2):
    seen = []

    def gradient(point):
        seen.append(point.clone())
        return slope.clone()

    ball = BALLS[norm](clean, 0.1, bounds, uniform.clone())
    return NoisyFgsm(noise).perturb(ball, gradient, steps, 0.125), seen


@pytest.mark.parametrize(
    ("bounds", "noisy", "expected"),
    [
        (PIXELS, [0.7, 0.4, 0.0, 1.0], [0.8, 0.5, 0.1, 1.0]),
        ((0, math.inf), [0.7, 0.4, 0.0, 1.05], [0.8, 0.5, 0.1, 1.15]),
        (UNBOUNDED, [0.7, 0.4, -0.15, 1.05], [0.8, 0.5, -0.05, 1.15]),
    ],
    ids=["pixels", "after-a-relu", "signed"],
)
def test_by_hand(bounds, noisy, expected):
    # At radius 0.1, these draws give noise of 0.2, -0.1, -0.2 and 0.1. The step is one radius.
    clean, uniform = torch.tensor([[0.5, 0.5, 0.05, 0.95]]), torch.tensor([[1, 0.25, 0, 0.75]])
    found, [point] = attacked(clean, uniform, torch.ones(1, 4), bounds=bounds)
    assert point[0].tolist() == pytest.approx(noisy, abs=1e-6)
    assert found[0].tolist() == pytest.approx(expected, abs=1e-6)
    assert clean[0].tolist() == pytest.approx([0.5, 0.5, 0.05, 0.95])


@given(st.sampled_from(list(BALLS)), st.integers(1, 4), st.floats(0, 3), st.integers(0, 99))
def test_it_ends_one_radius_from_its_noisy_start(norm, steps, noise, seed):
    torch.manual_seed(seed)
    clean, uniform, slope = torch.rand(3, 5, 6, dtype=torch.float64)
    options = {"bounds": UNBOUNDED, "norm": norm, "steps": steps, "noise": noise}
    found, seen = attacked(clean, uniform, slope - 0.5, **options)
    order = 2 if norm == "l2" else math.inf
    assert len(seen) == steps
    assert (seen[0] - clean).norm(order, dim=1).max() <= 0.1 * noise + 1e-12
    assert (found - seen[0]).norm(order, dim=1).tolist() == pytest.approx([0.1] * 5)


def test_it_takes_one_step_unless_told_otherwise():
    assert Settings.read({"attack": "N-FGSM"}).attack_steps == 1
    assert Settings.read({"attack": "n-fgsm", "model": "timm:resnet18"}).attack_steps == 1
    assert Settings.read({"attack": "n-fgsm", "attack-steps": 10}).attack_steps == 10
    with pytest.raises(FadeError, match="attack-options: noise"):
        RunExperiment(tiny({"attack": "n-fgsm", "attack-options": "noise = -1"}))
