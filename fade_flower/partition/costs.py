"""What a module costs in memory and compute, from shapes alone. `docs/budgets.md` has the method.

Each layer is traced once in each form that it can run in; a module's cost is composed from those.
"""

import copy
import math
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, lru_cache, reduce
from typing import Literal, Self

import torch
from torch import nn

from fade_flower.hardware import Gpu
from fade_flower.models.architecture import META, Architecture, Part, Span
from fade_flower.models.backbones import SHIPPED
from fade_flower.partition.features import Features, trace_features
from fade_flower.partition.gpu_costs import on_gpu
from fade_flower.partition.tracing import Layout, Pass, Trace, trace_pass
from fade_flower.settings import Settings
from fade_flower.training.pgd import PIXELS
from fade_flower.training.recipe import Recipe
from fade_flower.training.recipe import recipe as recipe_for
from fade_flower.training.rewrites import channels_last, folded, takes_channels_last
from fade_flower.training.slices import sliced
from fade_flower.training.tactics import Tactics
from fade_flower.training.update import OutputDecay

Use = Literal["frozen", "attack", "attack prefix", "train", "train first", "examine"]

FLOAT = 4
# A ClientApp's process on a CPU, without its job, as `benchmarks/memory.py` measures it.
FIXED_COST_BYTES = 700 * 2**20
# Flower quantises and masks in 64 bits, and makes a new array at each step.
COPIES_IN_MASKING = 23
# For what tensors do not show: Python objects, autograd's graph, and gaps in the heap.
MARGIN_SHARE, MARGIN_BYTES, MARGIN_BYTES_A_LAYER = 0.04, 300_000, 55_000


def with_margin(size: int, layers: int) -> int:
    return math.ceil(size * (1 + MARGIN_SHARE)) + MARGIN_BYTES + MARGIN_BYTES_A_LAYER * layers


@dataclass
class Traces:
    features: list[Features] = field(default_factory=list)
    passes: dict[Hashable, Pass] = field(default_factory=dict)


@lru_cache(maxsize=64)
def _shared_traces(*identity: Hashable) -> Traces:
    return Traces()


def _traces_of(architecture: Architecture) -> Traces:
    """Tracing takes seconds, so runs in one process share it. A user's model may change, though."""
    if architecture.model not in SHIPPED:
        return Traces()
    identity = architecture.model, architecture.spec, architecture.norm, architecture.width
    return _shared_traces(*identity, torch.get_default_dtype())


class Costs:
    gpu: Gpu | None = None

    def __init__(self, architecture: Architecture, settings: Settings) -> None:
        self.architecture, self.settings = architecture, settings
        traces = _traces_of(architecture)
        self.features = traces.features = traces.features or trace_features(architecture)
        self.whole = Span(0, len(architecture.layers))
        self._relayout = all(takes_channels_last(part.skeleton) for part in architecture.layers)
        self._traces = traces.passes
        self._head = cache(lambda stop: architecture.head(stop, self.features[stop].shape))

    def on(self, gpu: Gpu | None) -> Self:
        """The same for a device with this GPU, or with none. They share their traces."""
        if gpu == self.gpu:
            return self
        other = copy.copy(self)
        other.gpu = gpu
        return other

    def _with_gpu(self, tensors: int, message: int) -> int:
        return on_gpu(self.gpu, tensors, message) if self.gpu else tensors

    def parts(self, span: Span) -> tuple[Part, ...]:
        layers = self.architecture.layers[span.start : span.stop]
        return layers if span.stop == self.whole.stop else (*layers, self._head(span.stop))

    def attacked(self, span: Span) -> Span:
        """The layers that a module's attack runs through."""
        return Span(0, span.stop) if self.settings.attack_on == "pixels" else span

    @cached_property
    def on_features(self) -> "Costs":
        """What `N-modules` is worked out from, so that it means the same under any strategy."""
        if self.settings.attack_on == "features":
            return self
        return Costs(self.architecture, self.settings.model_copy(update={"attack_on": "features"}))

    @cached_property
    def for_cuts(self) -> "Costs":
        """Where `N-modules` cuts, which privacy does not move either."""
        if not self.settings.sends_changes:
            return self.on_features
        off = {"dp_noise_multiplier": 0, "dp_epsilon": 0, "secure_aggregation": False}
        return Costs(self.architecture, self.on_features.settings.model_copy(update=off))

    def parameters(self, span: Span) -> int:
        """With the head."""
        return sum(part.parameters for part in self.parts(span))

    def memory(self, span: Span, tactics: Tactics) -> int:
        """Peak bytes, from the message's arrival to the reply."""
        settings = self.settings
        batch, steps = settings.batch_size, settings.local_steps.most
        piece = math.ceil(batch / tactics.pieces)
        weights = sum(part.bytes for part in self.parts(span))
        gradients = FLOAT * self.parameters(span)
        optimiser = gradients * (2 if settings.proximal_mu else 1)  # Momentum, and the anchor.
        inputs, images = self._bytes(span.start, batch), self._bytes(0, batch)
        before = [layer.bytes for layer in self.architecture.layers[: span.start]]
        prefix, message = sum(before), sum(before) + weights
        if self.gpu and tactics.lean and settings.attack_on == "features":
            prefix = max(before, default=0)  # The other layers wait on the host.

        frozen = [self._trace(at, False, "frozen", piece, tactics.lean) for at in range(span.start)]
        attack = self._attack_pass(span, piece, tactics.lean)
        update = self._module_pass(span, "train", batch, tactics.lean)
        # BLAS keeps one buffer for the prefix or the attack, and another if the update's differs.
        prefix_buffers = max((each.buffers for each in frozen), default=0)
        buffers = max(prefix_buffers, attack.buffers) + update.buffers * (tactics.pieces > 1)

        # Pixels are converted and laid out anew. Pieces of features pile up, and are then joined.
        done = inputs - self._bytes(span.start, piece)
        in_prefix = (done + self._bytes(at, piece) + each.peak for at, each in enumerate(frozen))
        attacked = self.attacked(span).start
        featuring = prefix + weights + 2 * images + max([2 * inputs, *in_prefix])
        if attacked < span.start:  # The features are made last, from the attack's result.
            featuring += optimiser + buffers + images
            held = prefix + 2 * images
        elif tactics.features_first:
            featuring += (steps - 1) * inputs + prefix_buffers
            held = steps * inputs
        else:
            featuring += optimiser + buffers
            held = prefix + inputs + images

        result, ball = self._bytes(attacked, batch), 2 * self._bytes(attacked, piece)
        resident = weights + optimiser + buffers + held + result
        attacking = resident + attack.copies + max(result, ball + attack.peak)
        if tactics.bfloat16:  # Copies at half the size. What its activations save is not counted.
            attacking += (weights + sum(before[attacked:]) + result) // 2
        updating = resident + update.peak + inputs * (attacked < span.start)
        if settings.norm_sharing == "dual":  # The clean pass leaves its gradients.
            updating += gradients
        measuring = prefix + weights + self._measuring(span.stop, tactics.lean)
        replying = 2 * weights + max(part.largest for part in self.parts(span))
        # A sliced layer makes many more small allocations, so it counts twice.
        layers = span.stop + tactics.lean * (span.stop - span.start)
        peak = max(measuring, featuring, attacking, updating, replying)
        if settings.half_transfer:  # The prefix is widened, and the module's start is kept.
            peak = max(peak, sum(before) * 3 // 2 + weights) + weights // 2
        if settings.sends_changes:  # The module's start is kept, and a norm is taken in float64.
            peak = max(peak, replying + max(part.largest for part in self.parts(span))) + weights
        peak = self._with_gpu(peak, message)
        if settings.secure_aggregation:
            peak = max(peak, COPIES_IN_MASKING * weights)
        return with_margin(peak, layers)

    def _measuring(self, stop: int, lean: bool) -> int:
        """Peak bytes of measuring BatchNorm's statistics, which takes a whole batch at once."""
        batch = self.settings.batch_size
        if self.settings.norm_sharing == "mean":
            return 0
        passes = [self._trace(at, False, "frozen", batch, lean) for at in range(stop)]
        peak = max(self._bytes(at, batch) + each.peak for at, each in enumerate(passes))
        return 3 * self._bytes(0, batch) + peak + max(each.buffers for each in passes)

    def best(self, span: Span, tactics: Tactics) -> Tactics:
        """These tactics, keeping the prefix or the features, whichever is smaller."""
        # A lean attack has no room for a copy of the weights in bfloat16.
        if self.gpu and self.gpu.bfloat16 and self.settings.fast_path and not tactics.lean:
            tactics = replace(tactics, bfloat16=self.settings.bfloat16_attack)
        # With epochs or an allocation, the steps are not known yet, nor is the features' size.
        knows_steps = not self.settings.local_epochs and self.settings.allocation == "none"
        can = self.attacked(span).start > 0 and knows_steps
        options = (replace(tactics, features_first=first) for first in (False, can))
        return min(options, key=lambda option: self.memory(span, option))

    def evaluation_memory(self, batch: int, *, lean: bool) -> int:
        """Peak bytes of PGD through the whole model, read in place from its message."""
        passes = (self._trace(at, False, "examine", batch, lean) for at in range(*self.whole))
        weights = sum(layer.bytes for layer in self.architecture.layers)
        attack = reduce(Pass.then, passes)
        # The images, those of them that are right, the attack's point and its ball, and spares.
        peak = 7 * self._bytes(0, batch) + attack.peak + attack.buffers
        if measuring := self._measuring(self.whole.stop, lean):
            peak = max(peak + 2 * self._bytes(0, self.settings.batch_size), measuring)
        return with_margin(self._with_gpu(weights + peak, weights), self.whole.stop)

    def flops(self, span: Span, tactics: Tactics, recipe: Recipe | None = None) -> int:
        """Of one local step: the prefix, the attack, and the update. By default, the first."""
        batch, settings = self.settings.batch_size, self.settings
        recipe = recipe or recipe_for(settings, 1, input_cut=None, output_cut=None, bounds=PIXELS)
        prefix = sum(
            self._trace(at, False, "frozen", batch, False).flops for at in range(span.start)
        )
        attack = self._attack_pass(span, batch, False).flops
        update = self._module_pass(span, "train", batch, tactics.lean).flops
        attack_steps = recipe.attack.steps if recipe.attack.radius else 0
        return prefix + attack_steps * attack + update * (2 if recipe.clean_share else 1)

    def evaluation_flops(self, attack_steps: int) -> float:
        """For one image, at most: an image that is already wrong is not attacked."""
        batch = self.settings.batch_size
        forward = sum(
            self._trace(at, False, "frozen", batch, False).flops for at in range(*self.whole)
        )
        attack = self._attack_pass(self.whole, batch, False).flops
        return (2 * forward + attack_steps * attack) / batch

    def _bytes(self, place: int, batch: int) -> int:
        return FLOAT * batch * math.prod(self.features[place].shape)

    def _attack_pass(self, span: Span, batch: int, lean: bool) -> Pass:
        places = range(self.attacked(span).start, span.start)
        prefix = [self._trace(at, False, "attack prefix", batch, lean) for at in places]
        return reduce(Pass.then, [*prefix, self._module_pass(span, "attack", batch, lean)])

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

    def _trace(self, place: int, with_head: bool, use: Use, batch: int, lean: bool) -> Pass:
        decays = with_head and use.startswith("train") and bool(self.settings.output_decay)
        if (key := (place, with_head, use, batch, lean, decays)) not in self._traces:
            self._traces[key] = self._trace_layer(*key)
        return self._traces[key]

    def _trace_layer(
        self, place: int, with_head: bool, use: Use, batch: int, lean: bool, decays: bool
    ) -> Pass:
        parts = self.parts(Span(place, place + 1))[: 1 + with_head]
        first, *head = (part.traceable() for part in parts)
        layer: nn.Module = nn.Sequential(first, *[OutputDecay(1)] * (decays and bool(head)), *head)
        trains = use.startswith("train")
        if not trains:
            layer.eval().requires_grad_(False)
        with Trace() as preparing:
            if use.startswith("attack"):
                layer = layer if lean else folded(layer)
            elif lean:
                layer = sliced(layer)
        inputs = torch.empty(batch, *self.features[place].shape, device=META)
        inputs = channels_last(inputs) if self._relayout else inputs
        inputs.requires_grad_(use not in ("frozen", "train first"))
        layout = Layout(
            channels_last=self._relayout,
            weights_in_message=use in ("frozen", "attack prefix", "examine"),
            flattened_next=any(len(f.shape) != 3 for f in self.features[place + 1 : place + 3]),
        )
        return replace(trace_pass(layer, inputs, layout), copies=preparing.live)
