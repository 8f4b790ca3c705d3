"""What one pass of a batch through a module takes.

Each layer is traced once in each form that it can run in, and a pass is composed from those.
"""

import math
from collections.abc import Hashable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, lru_cache, reduce
from typing import Literal, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import nn

from fade_flower.core.models.architecture import META, Architecture, Part, Span
from fade_flower.core.models.backbones import SHIPPED
from fade_flower.core.options.client import ClientOptions
from fade_flower.core.partition.features import Features, trace_features
from fade_flower.core.partition.profile import Call
from fade_flower.core.partition.tracing import FusedAttention, Layout, Pass, Trace, trace_pass
from fade_flower.core.training.additions import OutputDecay
from fade_flower.core.training.fast.rewrites import channels_last, folded_within
from fade_flower.core.training.memory_plan import PLAIN, MemoryPlan
from fade_flower.core.training.prefix import all_take_channels_last
from fade_flower.core.training.slices import in_slices
from fade_flower.core.updates.transforms import transforms_for

Use = Literal["frozen", "attack", "attack prefix", "train", "train first", "suffix", "examine"]
IN_MESSAGE = ("frozen", "attack prefix", "examine")
FLOAT = 4
IN_PIECES = MemoryPlan(micro_batch=1)


class Form(NamedTuple):
    """Says how a layer runs.

    Only what bears on its use is set, so that plans share their traces.
    """

    use: Use
    batch: int
    with_head: bool
    folding: MemoryPlan | None
    sliced: bool
    accumulates: bool
    decays: bool
    fuses: bool
    """Only a streamed plan counts on it. Others would cut a stored run's model elsewhere."""


@dataclass
class Traces:
    features: list[Features] = field(default_factory=list)
    passes: dict[Hashable, Pass] = field(default_factory=dict)


@lru_cache(maxsize=64)
def _shared_traces(*identity: Hashable) -> Traces:
    return Traces()


_own_traces = WeakKeyDictionary[Architecture, Traces]()


def _traces_of(architecture: Architecture) -> Traces:
    """Return the cache of this architecture's traces.

    Tracing takes seconds, so runs in one process share it. A user's model may change, though.
    """
    if architecture.model not in SHIPPED:
        return _own_traces.setdefault(architecture, Traces())
    identity = architecture.model, architecture.spec, architecture.norm, architecture.width
    return _shared_traces(*identity, architecture.choices, torch.get_default_dtype())


class Passes:
    def __init__(
        self, architecture: Architecture, options: ClientOptions, *, is_exact: bool
    ) -> None:
        """Prepare to trace the model's passes.

        If it `is_exact`, a module's loss is the whole model's, and so every layer runs.
        """
        self.architecture, self.options, self.is_exact = architecture, options, is_exact
        traces = _traces_of(architecture)
        self.features = traces.features = traces.features or trace_features(architecture)
        self.whole, self._traces = Span(0, len(architecture.layers)), traces.passes
        self._relayout = all_take_channels_last(architecture.layers)
        kinds = [(self.features[at + 1].work, self._is_flattened(at)) for at in range(*self.whole)]
        self._first_alike = [kinds.index(kind) for kind in kinds[:-1]] + [len(kinds) - 1]
        self._head = cache(lambda stop: architecture.head(stop, self.features[stop].shape))
        self.of_call = cache(self._of_call)
        self._layer = cache(self._under_plan)
        # Many modules have these passes in common.
        self.forward, self.attack = cache(self._forward), cache(self._attack)
        self._loading = max((each.loading for each in transforms_for(options.sharing)), default=1)

    @cached_property
    def with_heads(self) -> "Passes":
        return Passes(self.architecture, self.options, is_exact=False)

    def parts(self, span: Span) -> tuple[Part, ...]:
        layers = self.architecture.layers[span.start : span.stop]
        has_head = span.stop < self.whole.stop and not self.is_exact
        return (*layers, self._head(span.stop)) if has_head else layers

    def attacked(self, span: Span) -> Span:
        """Return the layers that a module's attack runs through."""
        if self.is_exact:
            return self.whole
        return Span(0, span.stop) if self.options.attack_on == "pixels" else span

    def bytes(self, place: int, batch: int) -> int:
        """Return the bytes of a layer's inputs."""
        return FLOAT * batch * math.prod(self.features[place].shape)

    def _of_call(self, span: Span, call: Call, plan: MemoryPlan) -> Pass:
        """Return the cost of one call of the module, through its prefix if pixels are attacked."""
        (start, stop), batch = self.attacked(span), call.batch
        if not call.trains:
            if call.to_inputs:
                return self.attack(self.whole if self.is_exact else span, batch, plan)
            return self.forward(range(start, stop), batch, plan, with_head=True)
        before = range(start, span.start)
        if call.to_inputs:
            use: Use = "suffix" if self.is_exact else "attack prefix"
            passes = [self._layer(at, False, use, batch, plan) for at in before]
        elif self.is_exact:
            passes = [self.forward(before, batch, plan)]
        else:
            passes = [replace(self.prefix(span.start, batch, plan), buffers=0)] if before else []
        passes.append(self.training(span, batch, plan, to_inputs=call.to_inputs))
        passes += [self._layer(at, False, "suffix", batch, plan) for at in range(span.stop, stop)]
        return reduce(Pass.then, passes)

    def _forward(
        self, places: range, batch: int, plan: MemoryPlan, *, with_head: bool = False
    ) -> Pass:
        """Return the cost of a pass without a gradient, which frees each layer's input after it."""
        passes = {
            at: self._layer(at, with_head and at + 1 == places.stop, "frozen", batch, plan)
            for at in places
        }
        return Pass(
            peak=max((self.bytes(at, batch) + p.peak for at, p in passes.items()), default=0),
            kept=self.bytes(places.stop, batch) if places else 0,
            flops=sum(each.flops for each in passes.values()),
            buffers=max((each.buffers for each in passes.values()), default=0),
        )

    def prefix(self, stop: int, batch: int, plan: MemoryPlan) -> Pass:
        """Return the cost of running the prefix.

        Pixels are converted and laid out anew. Pieces of features pile up, and are joined.
        """
        chunk, size = math.ceil(batch / plan.chunks), self.bytes(stop, batch)
        one = self.forward(range(stop), chunk, plan)
        peak = max(2 * size, size - self.bytes(stop, chunk) + one.peak)
        return replace(one, peak=peak, kept=size, flops=one.flops * batch // chunk)

    def _attack(self, span: Span, batch: int, plan: MemoryPlan) -> Pass:
        before = range(self.attacked(span).start, span.start)
        passes = [self._layer(at, False, "attack prefix", batch, plan) for at in before]
        passes += [
            self._layer(at, at + 1 == span.stop, "attack", batch, plan) for at in range(*span)
        ]
        return reduce(Pass.then, passes)

    def evaluation(self, batch: int, plan: MemoryPlan) -> Pass:
        passes = (self._layer(at, False, "examine", batch, plan) for at in range(*self.whole))
        return reduce(Pass.then, passes)

    def training(
        self, span: Span, batch: int, plan: MemoryPlan, *, to_inputs: bool = False
    ) -> Pass:
        """Return the cost of a pass that trains the module.

        Gradients stop at the first trainable layer, unless the inputs need one.
        """
        layers, first = self.architecture.layers, span.start
        while not (to_inputs or layers[first].trainable or first + 1 == span.stop):
            first += 1
        passes = [self.forward(range(span.start, first), batch, plan)]
        for at in range(first, span.stop):
            use: Use = "train first" if at == first and not to_inputs else "train"
            passes.append(self._layer(at, at + 1 == span.stop, use, batch, plan))
        return reduce(Pass.then, passes)

    def alone(self, place: int, batch: int, plan: MemoryPlan, *, to_inputs: bool) -> Pass:
        """Return the cost of one layer in training."""
        return self._layer(place, False, "train" if to_inputs else "train first", batch, plan)

    def _under_plan(
        self, place: int, with_head: bool, use: Use, batch: int, plan: MemoryPlan
    ) -> Pass:
        attacks, trains = use.startswith("attack"), use.startswith("train")
        with_head = with_head and len(self.parts(Span(place, place + 1))) > 1
        form = Form(
            *(use, batch, with_head),
            folding=(PLAIN if plan.folds else IN_PIECES) if attacks and not plan.sliced else None,
            sliced=not attacks and plan.sliced,
            accumulates=trains and bool(plan.samples_at_once),
            decays=trains and with_head and bool(self.options.output_decay),
            fuses=bool(plan.streaming and plan.stores),
        )
        if (key := (self._first_alike[place], form, self.is_exact)) not in self._traces:
            self._traces[key] = self._traced(*key[:2])
        found, layer = self._traces[key], self.architecture.layers[place]
        if plan.stores:
            stored = (
                layer.matrices - layer.trainable
                if trains and not plan.streaming
                else layer.matrices
            )
            loaded = max((layer.blanks[name].nbytes for name in stored), default=0)
            found = found.beside(int(self._loading * loaded))
        in_eval = attacks or use == "examine"
        is_again = place < plan.recomputed and (plan.recomputes_attack or not in_eval)
        if (is_again and use != "frozen") or (trains and plan.streaming):
            found = found.recomputed(self.bytes(place, batch), self.bytes(place + 1, batch))
        return found

    def _is_flattened(self, place: int) -> bool:
        return any(len(each.shape) != 3 for each in self.features[place + 1 : place + 3])

    def _traced(self, place: int, form: Form) -> Pass:
        parts = self.parts(Span(place, place + 1))[: 1 + form.with_head]
        first, *head = (part.traceable() for part in parts)
        layer: nn.Module = nn.Sequential(first, *[OutputDecay(1)] * form.decays, *head)
        if form.use == "suffix":
            layer.requires_grad_(False)
        elif not form.use.startswith("train"):
            layer.eval().requires_grad_(False)
        with Trace() as preparing:
            layer = folded_within(layer, form.folding) if form.folding else layer
            layer = in_slices(layer) if form.sliced else layer
        inputs = torch.empty(form.batch, *self.features[place].shape, device=META)
        inputs = channels_last(inputs) if self._relayout else inputs
        inputs.requires_grad_(form.use not in ("frozen", "train first"))
        layout = Layout(
            channels_last=self._relayout,
            weights_in_message=form.use in IN_MESSAGE or self.is_exact or bool(parts[0].frozen),
            flattened_next=self._is_flattened(place),
        )
        with FusedAttention() if form.fuses else nullcontext():
            found = trace_pass(layer, inputs, layout, accumulates=form.accumulates)
        return replace(found, copies=preparing.live)
