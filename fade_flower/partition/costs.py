"""What training a module costs, from shapes alone."""

import copy
from functools import cache, reduce

import torch

from fade_flower.models.architecture import META, Architecture, Part, Span
from fade_flower.partition.features import trace_features
from fade_flower.partition.tracing import Pass, trace_pass
from fade_flower.settings import Settings


class Costs:
    def __init__(self, architecture: Architecture, settings: Settings) -> None:
        self.architecture, self.settings = architecture, settings
        self.features = trace_features(architecture)
        self._pass = cache(self._trace)

    def parts(self, span: Span) -> tuple[Part, ...]:
        return self.architecture.module(span, self.features[span.stop].shape)

    def _trace(self, place: int, is_head: bool) -> Pass:
        part = (
            self.parts(Span(place - 1, place))[-1] if is_head else self.architecture.layers[place]
        )
        shape = self.settings.batch_size, *self.features[place].shape
        inputs = torch.empty(shape, device=META, requires_grad=place > 0)
        return trace_pass(copy.deepcopy(part.skeleton), inputs)

    def memory(self, span: Span) -> int:
        passes = [self._pass(place, False) for place in range(*span)]
        if span.stop < len(self.architecture.layers):
            passes.append(self._pass(span.stop, True))
        weights = sum(part.bytes for part in self.parts(span))
        prefix = sum(layer.bytes for layer in self.architecture.layers[: span.start])
        return prefix + 2 * weights + reduce(Pass.then, passes).peak
