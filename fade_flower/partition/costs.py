"""What a module costs in memory and compute, from shapes alone. `docs/budgets.md` has the method.

Each layer is traced once in each form that it can run in; a module's cost is composed from those.
"""

import copy
import math
from dataclasses import replace
from functools import cache, reduce
from typing import Literal

import torch
from torch import nn

from fade_flower.models.architecture import META, Architecture, Part, Span
from fade_flower.partition.features import trace_features
from fade_flower.partition.tracing import Layout, Pass, Trace, trace_pass
from fade_flower.settings import Settings
from fade_flower.training.rewrites import channels_last, folded, takes_channels_last
from fade_flower.training.slices import sliced
from fade_flower.training.tactics import Tactics

Use = Literal["frozen", "attack", "train", "train first", "examine"]

FLOAT = 4
# A ClientApp's process without its job, as `benchmarks/memory.py` measures it.
FIXED_COST_BYTES = 700 * 2**20
# For what tensors do not show: Python objects, autograd's graph, and gaps in the heap.
MARGIN_SHARE, MARGIN_BYTES, MARGIN_BYTES_A_LAYER = 0.04, 300_000, 55_000


def with_margin(size: int, layers: int) -> int:
    return math.ceil(size * (1 + MARGIN_SHARE)) + MARGIN_BYTES + MARGIN_BYTES_A_LAYER * layers


class Costs:
    def __init__(self, architecture: Architecture, settings: Settings) -> None:
        self.architecture, self.settings = architecture, settings
        self.features = trace_features(architecture)
        self.whole = Span(0, len(architecture.layers))
        self._relayout = all(takes_channels_last(part.skeleton) for part in architecture.layers)
        self._trace = cache(self._trace_layer)
        self._head = cache(lambda stop: architecture.head(stop, self.features[stop].shape))

    def parts(self, span: Span) -> tuple[Part, ...]:
        layers = self.architecture.layers[span.start : span.stop]
        return layers if span.stop == self.whole.stop else (*layers, self._head(span.stop))

    def parameters(self, span: Span) -> int:
        """With the head."""
        return sum(part.parameters for part in self.parts(span))

    def memory(self, span: Span, tactics: Tactics) -> int:
        """Peak bytes, from the message's arrival to the reply."""
        batch, steps = self.settings.batch_size, self.settings.local_steps
        piece = math.ceil(batch / tactics.pieces)
        weights = sum(part.bytes for part in self.parts(span))
        momentum = FLOAT * self.parameters(span)
        inputs, images = self._bytes(span.start, batch), self._bytes(0, batch)
        prefix = sum(layer.bytes for layer in self.architecture.layers[: span.start])

        frozen = [self._trace(at, False, "frozen", piece, tactics.lean) for at in range(span.start)]
        attack = self._module_pass(span, "attack", piece, tactics.lean)
        update = self._module_pass(span, "train", batch, tactics.lean)
        # BLAS keeps one buffer for the prefix or the attack, and another if the update's differs.
        prefix_buffers = max((each.buffers for each in frozen), default=0)
        buffers = max(prefix_buffers, attack.buffers) + update.buffers * (tactics.pieces > 1)

        # Pixels are converted and laid out anew. Pieces of features pile up, and are then joined.
        done = inputs - self._bytes(span.start, piece)
        in_prefix = (done + self._bytes(at, piece) + each.peak for at, each in enumerate(frozen))
        featuring = prefix + weights + 2 * images + max([2 * inputs, *in_prefix])
        if tactics.features_first:
            featuring += (steps - 1) * inputs + prefix_buffers
            held = steps * inputs
        else:
            featuring += momentum + buffers
            held = prefix + inputs + images

        resident = weights + momentum + buffers + held + inputs  # The last is the attack's result.
        ball = 2 * self._bytes(span.start, piece)
        attacking = resident + attack.copies + max(inputs, ball + attack.peak)
        updating = resident + update.peak
        replying = 2 * weights + max(part.largest for part in self.parts(span))
        # A sliced layer makes many more small allocations, so it counts twice.
        layers = span.stop + tactics.lean * (span.stop - span.start)
        return with_margin(max(featuring, attacking, updating, replying), layers)

    def best(self, span: Span, tactics: Tactics) -> Tactics:
        """These tactics, keeping the prefix or the features, whichever is smaller."""
        options = (replace(tactics, features_first=first) for first in (False, span.start > 0))
        return min(options, key=lambda option: self.memory(span, option))

    def evaluation_memory(self, batch: int, *, lean: bool) -> int:
        """Peak bytes of PGD through the whole model, read in place from its message."""
        passes = (self._trace(at, False, "examine", batch, lean) for at in range(*self.whole))
        weights = sum(layer.bytes for layer in self.architecture.layers)
        attack = reduce(Pass.then, passes)
        # The images, those of them that are right, the attack's point and its ball, and spares.
        peak = weights + 7 * self._bytes(0, batch) + attack.peak + attack.buffers
        return with_margin(peak, self.whole.stop)

    def flops(self, span: Span, tactics: Tactics) -> int:
        """Of one local step: the prefix, the attack, and the update."""
        batch, settings = self.settings.batch_size, self.settings
        prefix = sum(
            self._trace(at, False, "frozen", batch, False).flops for at in range(span.start)
        )
        attack = self._module_pass(span, "attack", batch, False).flops if settings.radius else 0
        update = self._module_pass(span, "train", batch, tactics.lean).flops
        return prefix + settings.attack_steps * attack + update

    def _bytes(self, place: int, batch: int) -> int:
        return FLOAT * batch * math.prod(self.features[place].shape)

    def _module_pass(self, span: Span, use: Use, batch: int, lean: bool) -> Pass:
        passes = (
            self._trace(
                at,
                at + 1 == span.stop,
                # The update needs no gradient for the module's input, often its largest tensor.
                "train first" if use == "train" and at == span.start else use,
                batch,
                lean,
            )
            for at in range(*span)
        )
        return reduce(Pass.then, passes)

    def _trace_layer(self, place: int, with_head: bool, use: Use, batch: int, lean: bool) -> Pass:
        parts = self.parts(Span(place, place + 1))[: 1 + with_head]
        layer: nn.Module = nn.Sequential(*(copy.deepcopy(part.skeleton) for part in parts))
        trains = use.startswith("train")
        if not trains:
            layer.eval().requires_grad_(False)
        with Trace() as preparing:
            if use == "attack":
                layer = layer if lean else folded(layer)
            elif lean:
                layer = sliced(layer)
        inputs = torch.empty(batch, *self.features[place].shape, device=META)
        inputs = channels_last(inputs) if self._relayout else inputs
        inputs.requires_grad_(use not in ("frozen", "train first"))
        layout = Layout(
            channels_last=self._relayout,
            weights_in_message=use in ("frozen", "examine"),
            flattened_next=any(len(f.shape) != 3 for f in self.features[place + 1 : place + 3]),
        )
        return replace(trace_pass(layer, inputs, layout), copies=preparing.live)
