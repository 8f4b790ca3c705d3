import copy
from unittest.mock import patch

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from reference import plain_update
from torch import nn

from fade_flower.core.data.batches import Batch
from fade_flower.core.training.attacks import AttackSpec
from fade_flower.core.training.fast import winograd
from fade_flower.core.training.fast.small_maps import options_of
from fade_flower.core.training.fast.update import FastUpdate
from fade_flower.core.training.memory_plan import MemoryPlan
from fade_flower.core.training.recipe import RoundRecipe

SIDES = st.sampled_from([4, 7, 8, 14])


def derivatives(layer, conv, maps):
    """The output, its gradients, and those of a gradient, as a penalty on one takes them."""
    outputs, wanted = layer(maps).tanh_(), [maps, *conv.parameters()]
    first = torch.autograd.grad(outputs.square().sum(), wanted, create_graph=True)
    return outputs, first, torch.autograd.grad(first[0].square().sum(), wanted)


@patch.multiple(winograd, LEAST_TILES=1, TILES_AT_ONCE=4)
@given(SIDES, SIDES, st.integers(1, 3), st.booleans(), st.integers(0, 99))
def test_it_is_torchs_convolution(height, width, images, bias, seed):
    torch.manual_seed(seed)
    conv = nn.Conv2d(2, 3, 3, padding=1, bias=bias).double()
    maps = torch.randn(images, 2, height, width, dtype=torch.float64, requires_grad=True)
    tiled = winograd.WinogradConv(conv, options_of(conv))
    assert "Winograd" in tiled(maps).grad_fn.name()
    torch.testing.assert_close(derivatives(tiled, conv, maps), derivatives(conv, conv, maps))


def test_in_float32_it_is_off_by_under_a_ten_thousandth_of_the_largest_output():
    conv, maps = nn.Conv2d(256, 128, 3, padding=1), torch.rand(8, 256, 8, 8)
    found = winograd.WinogradConv(conv, options_of(conv))(maps)
    exact = conv.double()(maps.double())
    assert (found - exact).abs().max() < 1e-4 * exact.abs().max()


@pytest.mark.parametrize("norm", [nn.BatchNorm2d(128), nn.Identity()], ids=["folded", "bare"])
def test_an_update_follows_the_weights_from_step_to_step(norm, monkeypatch):
    wide = nn.Conv2d(128, 128, 3, padding=1)
    body = nn.Sequential(nn.Conv2d(1, 128, 1), wide, norm, nn.ReLU(inplace=True), nn.Flatten())
    fast = nn.Sequential(body, nn.Linear(128 * 64, 3)).double()
    plain, calls, transformed = copy.deepcopy(fast), [], winograd.transformed
    steps = [Batch(torch.rand(8, 1, 8, 8).double(), torch.arange(8) % 3, n) for n in range(2)]
    recipe = RoundRecipe(AttackSpec(0.1, 0.04, 3), 0.05, 0.9, 0.01, None)
    monkeypatch.setattr(winograd, "transformed", lambda w: calls.append(w) or transformed(w))

    FastUpdate(fast, recipe, MemoryPlan(), mixed_layout=True).run(steps)
    plain_update(plain, steps, recipe)
    torch.testing.assert_close(fast.state_dict(), plain.state_dict(), rtol=1e-7, atol=1e-9)
    assert len(calls) == 2 * 2  # Once for each attack, and once for each training pass.


def test_a_users_layer_may_still_view_a_wide_convolutions_output():
    class Flat(nn.Module):
        def forward(self, maps):
            return maps.view(len(maps), -1)

    module = nn.Sequential(nn.Conv2d(128, 128, 3, padding=1), Flat(), nn.Linear(128 * 64, 3))
    plain, steps = copy.deepcopy(module), [Batch(torch.rand(8, 128, 8, 8), torch.arange(8) % 3, 0)]
    recipe = RoundRecipe(AttackSpec(0, 0, 1), 0.05, 0.9, 0.01, None)
    loss = FastUpdate(module, recipe, MemoryPlan(), mixed_layout=True).run(steps)
    assert loss == pytest.approx(plain_update(plain, steps, recipe))
