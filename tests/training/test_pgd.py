import copy
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from fade_flower.core.training.attacks import PIXELS, UNBOUNDED, AttackSpec, pgd


def linear():
    """Class 1 gains from the first and third inputs, and loses from the second."""
    model = nn.Linear(3, 2, bias=False)
    model.weight.data = torch.tensor([[0.0, 0.0, 0.0], [1.0, -1.0, 2.0]])
    return model


def network():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Tanh(), nn.Linear(8, 2)
    )


@pytest.mark.parametrize(
    ("inputs", "bounds", "expected"),
    [
        ([0.5, 0.5, 0.5], PIXELS, [0.6, 0.4, 0.6]),
        ([1.0, 0.0, 0.0], PIXELS, [1.0, 0.0, 0.1]),
        ([3.0, 0.05, 1.0], (0, math.inf), [3.1, 0.0, 1.1]),
        ([-2.0, 0.0, 1.0], UNBOUNDED, [-1.9, -0.1, 1.1]),
    ],
    ids=["inside", "pixels-at-the-ends", "features-above-one", "signed"],
)
def test_a_linear_model_is_attacked_at_the_worst_corner(inputs, bounds, expected):
    attack = AttackSpec(0.1, 0.025, 10, bounds)
    found = pgd(linear(), torch.tensor([inputs]), torch.tensor([0]), attack, seed=0)
    assert found[0].tolist() == pytest.approx(expected, abs=1e-6)


def test_in_l2_a_linear_model_is_attacked_along_its_weights():
    attack = AttackSpec(0.6, 0.3, 60, UNBOUNDED, "l2")
    found = pgd(linear(), torch.zeros(2, 3), torch.tensor([0, 1]), attack, seed=0)
    worst = 0.6 * torch.tensor([1, -1, 2]) / math.sqrt(6)
    torch.testing.assert_close(found, torch.stack([worst, -worst]), rtol=0, atol=1e-4)


@given(st.floats(0, 1), st.floats(0, 2), st.integers(0, 3), st.integers(1, 9), st.integers(0, 99))
def test_the_result_stays_in_the_ball_in_any_pieces(radius, step, steps, chunks, seed):
    model, labels = network().double(), torch.arange(6) % 2
    inputs = torch.rand(6, 3).double().mul(1.5).sub(0.25).clamp(0, 1)
    found = pgd(model, inputs, labels, AttackSpec(radius, step, steps), seed=seed, chunks=chunks)
    assert (found - inputs).abs().max() <= radius + 1e-12
    assert 0 <= found.min() <= found.max() <= 1
    assert torch.equal(
        found, pgd(model, inputs, labels, AttackSpec(radius, step, steps), seed=seed)
    )


def test_a_model_in_train_mode_is_left_as_it_was():
    model = network()
    model[2].eval()
    model[0].bias.requires_grad_(False)
    model[0].weight.grad = torch.ones(8, 3)
    before = copy.deepcopy(model.state_dict())
    pgd(model, torch.rand(4, 3), torch.arange(4) % 2, AttackSpec(0.1, 0.05, 3), seed=0)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert [layer.training for layer in model] == [True, True, False, True, True]
    assert [p.requires_grad for p in model.parameters()] == [True, False, True, True, True, True]
    assert [p.grad is None for p in model.parameters()] == [False, True, True, True, True, True]
    assert (model[0].weight.grad == 1).all()
