import copy

import pytest
import torch
from reference import plain_update
from torch import nn
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from fade_flower.core.data.batches import Batch
from fade_flower.core.training.attacks import AttackSpec
from fade_flower.core.training.fast import kernels
from fade_flower.core.training.fast.rewrites import Lowered
from fade_flower.core.training.fast.update import FastUpdate
from fade_flower.core.training.memory_plan import MemoryPlan
from fade_flower.core.training.recipe import RoundRecipe

WIDTH = 384


@pytest.fixture
def calls(monkeypatch):
    """As on a processor where it pays."""
    made, linear = [], kernels._linear
    monkeypatch.setattr(kernels, "onednn_is_quicker", lambda: True)
    monkeypatch.setattr(kernels, "_linear", lambda *given: made.append(1) or linear(*given))
    return made


def stack(layers):
    torch.manual_seed(0)
    pairs = ((nn.Linear(WIDTH, WIDTH, bias=n != 1), nn.Tanh()) for n in range(layers))
    return nn.Sequential(*(each for pair in pairs for each in pair))


@pytest.mark.parametrize("shape", [(5, WIDTH), (1, WIDTH), (3, 7, WIDTH)])
def test_outputs_and_two_orders_of_gradients_are_torchs_own(shape, calls):
    plain, inputs = stack(4), torch.randn(shape, requires_grad=True)
    plain[4].requires_grad_(False)
    leaves = [inputs, *(p for p in plain.parameters() if p.requires_grad)]

    def derivatives(model):
        outputs = model(inputs)
        first = torch.autograd.grad(outputs.square().sum(), leaves, create_graph=True)
        return outputs, first, torch.autograd.grad(first[0].square().sum(), leaves)

    found = derivatives(kernels.with_quick_kernels(plain))
    torch.testing.assert_close(found, derivatives(plain), rtol=1e-4, atol=1e-5)
    assert calls


def test_an_update_is_the_references(calls):
    fast = nn.Sequential(stack(4), nn.Linear(WIDTH, 3))
    plain, steps = copy.deepcopy(fast), [Batch(torch.rand(8, WIDTH), torch.arange(8) % 3, 0)] * 2
    recipe = RoundRecipe(AttackSpec(0.5, 0.2, 2, norm="l2"), 0.05, 0.9, 0.01, None)
    FastUpdate(fast, recipe, MemoryPlan(), quick_kernels=True).run(steps)
    plain_update(plain, steps, recipe)
    torch.testing.assert_close(fast.state_dict(), plain.state_dict())
    assert calls


def test_a_model_with_few_large_layers_or_in_another_precision_is_left_to_torch(calls):
    few = stack(3)
    assert kernels.with_quick_kernels(few) is few
    kernels.with_quick_kernels(stack(4).double())(torch.rand(2, WIDTH).double())
    with torch.autocast("cpu", torch.bfloat16):
        kernels.with_quick_kernels(stack(4))(torch.rand(2, WIDTH))
    assert not calls


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, inputs):
        return self.function(inputs)


def with_gradient(model, inputs):
    outputs = model(inputs := inputs.clone().requires_grad_())
    return outputs, torch.autograd.grad(outputs.square().sum(), inputs)[0]


def assert_near_in_bfloat16(model, inputs, slow_operator):
    with torch.profiler.profile(record_shapes=True) as profile:
        found = with_gradient(Lowered(kernels.QuickKernels(model)), inputs)
    for ours, exact in zip(found, with_gradient(model, inputs), strict=True):
        assert (ours - exact).norm() < 0.03 * exact.norm()
    return [each for each in profile.events() if slow_operator in each.name]


PAIRS = torch.arange(36).view(6, 6)


@pytest.mark.parametrize(
    ("options", "is_ours"),
    [
        ({}, True),
        ({"scale": 0.1}, True),
        ({"attn_mask": PAIRS % 4 > 0}, True),
        ({"attn_mask": (PAIRS % 5).float().where(PAIRS % 4 > 0, -torch.inf)}, True),
        ({"is_causal": True}, False),
    ],
)
def test_attention_in_bfloat16_is_torchs_to_rounding(options, is_ours):
    torch.manual_seed(0)
    model = Calling(lambda each: scaled_dot_product_attention(*each, **options))
    fused = assert_near_in_bfloat16(model, torch.randn(3, 2, 4, 6, 8), "scaled_dot_product")
    assert bool(fused) != is_ours


@pytest.mark.parametrize(
    ("stride", "groups", "is_ours"), [(2, 4, True), (1, 4, False), (2, 1, False)]
)
def test_only_a_strided_convolution_in_groups_stays_in_float32(stride, groups, is_ours):
    torch.manual_seed(0)
    conv = nn.Conv2d(4, 4, 3, stride, groups=groups)
    [call] = assert_near_in_bfloat16(conv, torch.randn(2, 4, 9, 9), "aten::convolution_backward")
    assert (call.input_dtypes[0] == "float") == is_ours == kernels.gains(conv, bfloat16=True)


def test_a_model_may_checkpoint_its_own_layers(calls):
    layers, inputs = stack(4), torch.randn(5, WIDTH)
    model = Calling(lambda each: checkpoint(layers, each, use_reentrant=False))
    found = with_gradient(kernels.QuickKernels(model), inputs)
    torch.testing.assert_close(found, with_gradient(layers, inputs))
