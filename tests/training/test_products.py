import copy

import pytest
import torch
from reference import plain_update
from torch import nn

from fade_flower.core.data.batches import Batch
from fade_flower.core.training.attacks import AttackSpec
from fade_flower.core.training.fast import products
from fade_flower.core.training.fast.update import FastUpdate
from fade_flower.core.training.memory_plan import MemoryPlan
from fade_flower.core.training.recipe import RoundRecipe

WIDTH = 384


@pytest.fixture
def calls(monkeypatch):
    """As on a processor where it pays."""
    made, linear = [], products._linear
    monkeypatch.setattr(products, "onednn_is_quicker", lambda: True)
    monkeypatch.setattr(products, "_linear", lambda *given: made.append(1) or linear(*given))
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

    found = derivatives(products.with_quick_products(plain))
    torch.testing.assert_close(found, derivatives(plain), rtol=1e-4, atol=1e-5)
    assert calls


def test_an_update_is_the_references(calls):
    fast = nn.Sequential(stack(4), nn.Linear(WIDTH, 3))
    plain, steps = copy.deepcopy(fast), [Batch(torch.rand(8, WIDTH), torch.arange(8) % 3, 0)] * 2
    recipe = RoundRecipe(AttackSpec(0.5, 0.2, 2, norm="l2"), 0.05, 0.9, 0.01, None)
    FastUpdate(fast, recipe, MemoryPlan(), quick_products=True).run(steps)
    plain_update(plain, steps, recipe)
    torch.testing.assert_close(fast.state_dict(), plain.state_dict())
    assert calls


def test_a_model_with_few_large_layers_or_in_another_precision_is_left_to_torch(calls):
    few = stack(3)
    assert products.with_quick_products(few) is few
    products.with_quick_products(stack(4).double())(torch.rand(2, WIDTH).double())
    with torch.autocast("cpu", torch.bfloat16):
        products.with_quick_products(stack(4))(torch.rand(2, WIDTH))
    assert not calls
