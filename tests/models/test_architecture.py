import copy
import math
from itertools import pairwise

import pytest
import torch
from torch import nn

from fade_flower.core.data.samples import DataSpec
from fade_flower.core.models.architecture import Architecture, Part, Span, assemble
from fade_flower.core.models.cloning import is_clonable
from fade_flower.core.models.heads import HEAD_WEIGHTS, build_head
from fade_flower.core.partition.features import trace_features
from fade_flower.federation.settings.choices import MODELS, NORMS

CLASSES = tuple("0123456789")
CIFAR = DataSpec((3, 32, 32), CLASSES)


@pytest.mark.slow
@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("model", MODELS)
def test_layers_built_alone_compute_the_whole_model(model, norm):
    architecture = Architecture(model, DataSpec((2, 19, 27), CLASSES), norm)
    torch.manual_seed(0)
    whole, pixels = architecture.build().eval(), torch.rand(2, 2, 19, 27)
    features = pixels
    with torch.no_grad():
        for layer, traced in zip(
            architecture.layers, trace_features(architecture)[1:], strict=True
        ):
            features = assemble([layer], whole.state_dict()).eval()(features)
            assert features.shape[1:] == traced.shape
            assert (features.min() >= 0) == (traced.bounds[0] == 0)
        assert torch.equal(features, whole(pixels))
    has = {
        kind: any(isinstance(m, kind) for m in whole.modules())
        for kind in (nn.BatchNorm2d, nn.GroupNorm)
    }
    if model != "vit-small":
        assert has == {nn.BatchNorm2d: norm == "batch", nn.GroupNorm: norm == "group"}


@pytest.mark.parametrize(
    ("model", "widths"),
    [
        ("vgg11", [3, 64, 128, 256, 256, 512, 512, 512, 512]),
        ("vgg16", [3, 64, 64, 128, 128, 256, 256, 256, 512, 512, 512, 512, 512, 512]),
    ],
)
def test_vgg_has_the_published_size(model, widths):
    convolutions = sum(9 * a * b + 2 * b for a, b in pairwise(widths))
    layers = Architecture(model, CIFAR, "batch").layers
    assert sum(layer.parameters for layer in layers) == convolutions + 512 * 10 + 10


def test_ownership_is_not_by_prefix():
    layers = Architecture("vgg16", CIFAR, "none").layers
    assert [name for name in layers[0].blanks if "weight" in name] == ["conv1.conv.weight"]
    assert all(blank.is_meta for layer in layers for blank in layer.blanks.values())


def test_a_head_belongs_to_its_cut():
    architecture = Architecture("cnn7", CIFAR, "batch")
    heads = [architecture.module(span, (64, 16, 16))[-1] for span in (Span(0, 3), Span(2, 3))]
    assert [head.name for head in heads] == ["head@conv3"] * 2
    assert architecture.module(Span(3, 7), (10,)) == architecture.layers[3:]


@pytest.mark.parametrize(
    "shape", [(64, 112, 112), (16, 7, 9), (512, 1, 1), (64, 192), (128,), (50_000,)]
)
def test_heads_are_small_and_fit_any_features(shape):
    head = build_head(shape, 10)
    assert head(torch.rand(2, *shape)).shape == (2, 10)
    assert math.prod(head.linear.weight.shape) <= HEAD_WEIGHTS


class Listed(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        self.seen = []


def hooked():
    layer = nn.Linear(2, 2)
    layer.register_forward_hook(lambda module, inputs, outputs: 2 * outputs)
    return layer


@pytest.mark.parametrize(
    ("build", "is_quick"),
    [
        (lambda: nn.Sequential(nn.Linear(2, 2).requires_grad_(False), nn.BatchNorm1d(2)), True),
        (lambda: nn.Sequential(*[nn.BatchNorm1d(2, affine=False)] * 2), False),
        (Listed, False),
        (hooked, False),
    ],
)
def test_an_assembled_layer_is_a_deep_copy_that_holds_the_given_tensors(build, is_quick):
    original = nn.Sequential(build())
    part = Part("0", copy.deepcopy(original).to("meta"))
    tensors = copy.deepcopy(original).state_dict()
    model, inputs = assemble([part], tensors), torch.rand(3, 2)
    assert is_clonable(part.skeleton) == is_quick
    assert torch.equal(model(inputs), original(inputs))
    torch.testing.assert_close(tensors, original.state_dict())
    assert [p.requires_grad for p in model.parameters()] == [
        p.requires_grad for p in original.parameters()
    ]
    for module, blank in zip(model.modules(), part.skeleton.modules(), strict=True):
        mutable = (name for name, v in vars(module).items() if isinstance(v, list | dict | set))
        assert all(vars(module)[name] is not vars(blank)[name] for name in mutable)
    with pytest.raises(RuntimeError, match="size mismatch"):
        assemble([part], {name: torch.zeros(5) for name in tensors})
