"""A model's layers as an encoder, with BYOL's projector in place of a classifier."""

from collections import OrderedDict
from functools import lru_cache

from torch import nn

from fade_flower.core.models.architecture import META, Architecture, Part, Span
from fade_flower.core.models.blocks import MeanOverPlaces, chain

PROJECTOR, PROJECTOR_HIDDEN, PROJECTION = "head@projector", 256, 64


def two_layers(inputs: int) -> nn.Sequential:
    return chain(
        widen=nn.Linear(inputs, PROJECTOR_HIDDEN, bias=False),
        norm=nn.BatchNorm1d(PROJECTOR_HIDDEN),
        relu=nn.ReLU(inplace=True),
        narrow=nn.Linear(PROJECTOR_HIDDEN, PROJECTION),
    )


def projector_for(features: tuple[int, ...]) -> nn.Sequential:
    """Return a projector with fresh weights. Encoders of any size project to the same width."""
    mlp = two_layers(features[0] if len(features) == 3 else features[-1])
    return nn.Sequential(OrderedDict({PROJECTOR: chain(pool=MeanOverPlaces(), mlp=mlp)}))


@lru_cache
def projector_part(features: tuple[int, ...]) -> Part:
    with META:
        return Part(PROJECTOR, projector_for(features))


class Encoders(Architecture):
    def module(self, span: Span, features: tuple[int, ...]) -> tuple[Part, ...]:
        return (*self.layers[: span.stop], projector_part(features))
