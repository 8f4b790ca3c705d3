"""Models whose code caches tensors or uses torch's checkpoints compute what they do in torch."""

from pathlib import Path

import pytest
import torch
import transformers
from helpers import tiny

from fade_flower import FadeError
from fade_flower.app.run_model.layout import architecture_of
from fade_flower.core.data.samples import DataSpec
from fade_flower.core.models.architecture import assemble
from fade_flower.core.partition.features import trace_features

SPEC = DataSpec((3, 8, 8), ("ant", "bee"))
OWN = """
from functools import cache
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

KEPT = {}

@cache
def backwards(count): return torch.arange(count).flip(0)

class Reverse(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.how = how
        if how == "constructor": self.register_buffer("order", backwards(4), persistent=False)
    def forward(self, x):
        match self.how:
            case "constructor": order = self.order
            case "function": order = backwards(4)
            case "dict": order = KEPT.setdefault(4, torch.arange(4).flip(0))
            case "any device": order = KEPT.setdefault(4, torch.arange(4, device=x.device).flip(0))
        return x[:, order]

def layers(how): return [nn.Conv2d(3, 4, 8), Reverse(how), nn.Flatten(), nn.Linear(4, 2)]

class Whole(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.body = nn.Sequential(*layers(how))
    def forward(self, x): return self.body(x)

class Thrifty(nn.Conv2d):
    def forward(self, x): return checkpoint(super().forward, x, use_reentrant=True)

def thrifty(): return [Thrifty(3, 4, 8), nn.Flatten(), nn.Linear(4, 2)]
"""


def built(model, options=""):
    """As a client has it, after the planner has traced it."""
    Path("mine.py").write_text(OWN)
    settings = {"model": model, "model-options": options, "pretrained": False}
    architecture = architecture_of(tiny(settings), SPEC)
    trace_features(architecture)
    return assemble(architecture.layers, architecture.build().state_dict()).eval()


@pytest.mark.parametrize("how", ["constructor", "function", "dict"])
@pytest.mark.parametrize("model", ["mine:layers", "mine:Whole"])
def test_a_cached_index_keeps_its_values(model, how):
    model, pixels = built(model, f"how = '{how}'"), torch.rand(3, *SPEC.shape)
    kernel, bias, matrix, shift = model.parameters()
    expected = (pixels.flatten(1) @ kernel.flatten(1).T + bias).flip(1) @ matrix.T + shift
    torch.testing.assert_close(model(pixels), expected)


@pytest.mark.parametrize("model", ["mine:layers", "mine:Whole"])
def test_a_cache_that_ignores_the_device_is_refused(model):
    with pytest.raises(FadeError, match="make its device a part of the cache's key"):
        built(model, "how = 'any device'")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["beit", "data2vec-vision"])
def test_every_relative_position_bias_takes_part(kind):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "patch_size": 4, "image_size": 8}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 2, "initializer_range": 0.5}
    config = transformers.AutoConfig.for_model(
        kind, use_relative_position_bias=True, use_mean_pooling=False, **sizes
    )
    config.save_pretrained("theirs")
    model = built("hf:theirs")
    [table] = (each for name, each in model.named_parameters() if "bias_table" in name)
    [gradient] = torch.autograd.grad(model(torch.rand(3, *SPEC.shape)).square().sum(), table)
    # The classifier reads the class token, whose biases are to each patch and to itself.
    assert gradient.abs().sum(dim=1).nonzero().flatten().tolist() == [9, 11]


def test_a_reentrant_checkpoint_gives_gradients_to_an_attack_and_to_a_first_layer():
    model, pixels = built("mine:thrifty"), torch.rand(1, *SPEC.shape)
    kernel, _, matrix, _ = model.parameters()
    model(pixels).sum().backward()
    torch.testing.assert_close(kernel.grad, matrix.sum(dim=0).view(4, 1, 1, 1) * pixels)
    [found] = torch.autograd.grad(model(pixels.requires_grad_()).sum(), pixels)
    torch.testing.assert_close(found.flatten(), matrix.sum(dim=0) @ kernel.flatten(1))
