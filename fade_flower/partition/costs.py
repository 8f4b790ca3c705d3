"""What a module costs in memory and compute, from shapes alone. `docs/budgets.md` has the method.

Each layer is traced once in each form that it can run in, and the local update once around a
stand-in for the module. A module's cost is composed from those.
"""

import copy
import math
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, lru_cache, reduce
from typing import Literal, Self
from weakref import WeakKeyDictionary

import torch
from torch import nn

from fade_flower.choices import Choice
from fade_flower.hardware import Gpu
from fade_flower.models.architecture import META, Architecture, Part, Span
from fade_flower.models.backbones import SHIPPED
from fade_flower.partition.features import Features, trace_features
from fade_flower.partition.gpu_costs import on_gpu
from fade_flower.partition.profile import Call, Moment, Profile, optimiser_copies, profile
from fade_flower.partition.tracing import Layout, Pass, Trace, trace_pass
from fade_flower.settings import Settings
from fade_flower.training.additions import OutputDecay
from fade_flower.training.fast.rewrites import channels_last, folded, takes_channels_last
from fade_flower.training.memory_plan import MemoryPlan
from fade_flower.training.recipe import Recipe, first_attacking_round
from fade_flower.training.recipe import recipe as recipe_for
from fade_flower.training.slices import in_slices
from fade_flower.updates.transforms import Sizes, transforms_for

Use = Literal["frozen", "attack", "attack prefix", "train", "train first", "suffix", "examine"]
IN_MESSAGE = ("frozen", "attack prefix", "examine")

FLOAT = 4
# A ClientApp's process on a CPU, without its job, as `benchmarks/memory.py` measures it.
FIXED_COST_BYTES = 700 * 2**20
# What importing a model's library adds to that.
LIBRARY_BYTES = {"timm": 100 * 2**20, "torchvision": 100 * 2**20, "hf": 200 * 2**20}
# An attack's further steps are taken to be like the last that was traced.
MOST_TRACED_STEPS = 20
# For what tensors do not show: Python objects, autograd's graph, and gaps in the heap.
MARGIN_SHARE, MARGIN_BYTES, MARGIN_BYTES_A_LAYER = 0.04, 300_000, 55_000


def fixed_cost(model: str) -> int:
    return FIXED_COST_BYTES + LIBRARY_BYTES.get(model.partition(":")[0], 0)


def with_margin(size: int, layers: int) -> int:
    return math.ceil(size * (1 + MARGIN_SHARE)) + MARGIN_BYTES + MARGIN_BYTES_A_LAYER * layers


@dataclass
class Traces:
    features: list[Features] = field(default_factory=list)
    passes: dict[Hashable, Pass] = field(default_factory=dict)


@lru_cache(maxsize=64)
def _shared_traces(*identity: Hashable) -> Traces:
    return Traces()


_shared_profile = lru_cache(maxsize=256)(profile)


_own_traces = WeakKeyDictionary[Architecture, Traces]()


def _traces_of(architecture: Architecture) -> Traces:
    """Tracing takes seconds, so runs in one process share it. A user's model may change, though."""
    if architecture.model not in SHIPPED:
        return _own_traces.setdefault(architecture, Traces())
    identity = architecture.model, architecture.spec, architecture.norm, architecture.width
    return _shared_traces(*identity, architecture.choices, torch.get_default_dtype())


class Costs:
    gpu: Gpu | None = None

    def __init__(self, architecture: Architecture, settings: Settings) -> None:
        self.architecture, self.settings = architecture, settings
        traces = _traces_of(architecture)
        self.features = traces.features = traces.features or trace_features(architecture)
        self.whole = Span(0, len(architecture.layers))
        self._relayout = all(takes_channels_last(part.skeleton) for part in architecture.layers)
        self._traces = traces.passes
        kinds = [(self.features[at + 1].work, self._is_flattened(at)) for at in range(*self.whole)]
        self._first_alike = [kinds.index(kind) for kind in kinds[:-1]] + [len(kinds) - 1]
        self._head = cache(lambda stop: architecture.head(stop, self.features[stop].shape))
        self._recipe = recipe_for(settings, first_attacking_round(settings))
        self._optimiser_copies = optimiser_copies(self._recipe)
        is_own = ":" in settings.objective + settings.attack
        self._profiles = lru_cache(maxsize=256)(profile) if is_own else _shared_profile
        self._passes: dict[Hashable, Pass] = {}
        self.is_second_order = self._profile(0, self._recipe, chunks=1).is_second_order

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
        has_head = span.stop < self.whole.stop and not self.is_exact
        return (*layers, self._head(span.stop)) if has_head else layers

    @property
    def is_exact(self) -> bool:
        """A module's loss is the whole model's, so every layer runs."""
        return self.settings.module_loss == "model"

    def attacked(self, span: Span) -> Span:
        """The layers that a module's attack runs through."""
        if self.is_exact:
            return self.whole
        return Span(0, span.stop) if self.settings.attack_on == "pixels" else span

    @cached_property
    def on_features(self) -> "Costs":
        """What `N-modules` is worked out from, so that it means the same under any strategy."""
        if self.settings.attack_on == "features":
            return self
        plain = {"attack_on": "features", "module_loss": "head"}
        return Costs(self.architecture, self.settings.model_copy(update=plain))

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

    def memory(self, span: Span, memory_plan: MemoryPlan, objective: Choice | None = None) -> int:
        """Peak bytes, from the message's arrival to the reply."""
        settings, parts, attacked = self.settings, self.parts(span), self.attacked(span).start
        batch, steps = settings.batch_size, settings.local_steps.most
        weights, uploads = sum(p.bytes for p in parts), sum(p.changing_bytes for p in parts)
        optimiser = self._optimiser_copies * self._gradient_bytes(span)
        inputs, images = self._bytes(span.start, batch), self._bytes(0, batch)
        before = [layer.bytes for layer in self.architecture.layers[: span.start]]
        if self.is_exact:  # Its buffers are copied, which is little.
            before += [layer.bytes for layer in self.architecture.layers[span.stop :]]
        prefix, message = sum(before), sum(before) + weights
        if self.gpu and memory_plan.sliced and settings.attack_on == "features":
            prefix = max(before, default=0)  # The other layers wait on the host.

        features = self._prefix_pass(span.start, batch, memory_plan)
        step, buffers = self._step(span, memory_plan, objective, features.buffers)
        featuring = prefix + weights + 2 * images + features.peak
        if self.is_exact or attacked < span.start:  # The step makes the features itself.
            held = prefix + 2 * images
        elif memory_plan.features_first:
            featuring += (steps - 1) * inputs + features.buffers
            held = steps * inputs
        else:
            featuring += optimiser + buffers
            held = prefix + inputs + images

        last = self.attacked(span).stop
        stepping = weights + optimiser + buffers + held + step
        measuring = prefix + weights + self._measuring(last, memory_plan.sliced)
        largest = max(part.largest for part in parts)
        peak = max(measuring, featuring, stepping, weights + uploads + largest)
        for transform in transforms_for(settings):
            peak = transform.memory(peak, Sizes(message - uploads, uploads, largest))
        # A sliced layer makes many more small allocations, so it counts twice.
        layers = last + memory_plan.sliced * (last - span.start * (not self.is_exact))
        return with_margin(self._with_gpu(peak, message), layers)

    def _step(
        self, span: Span, memory_plan: MemoryPlan, objective: Choice | None, prefix_buffers: int
    ) -> tuple[int, int]:
        """The peak of what one step allocates, and the buffers that BLAS then keeps."""
        attacked, usual = self.attacked(span), self._recipe
        # With an attack in any case, so that a radius of 0 does not move the cuts.
        attack = replace(usual.attack, radius=1, steps=min(usual.attack.steps, MOST_TRACED_STEPS))
        recipe = replace(usual, attack=attack, objective=objective or usual.objective)
        traced = self._profile(attacked.start, recipe, memory_plan.chunks)
        passes = {call: self._pass(span, call, memory_plan) for call in traced.calls}
        copies = max(each.copies for each in passes.values())
        if (
            memory_plan.bfloat16
        ):  # Copies at half the size. What its activations save is not counted.
            weights = sum(part.bytes for part in self.parts(attacked))
            copies += (weights + self._bytes(attacked.start, self.settings.batch_size)) // 2

        def held_at(moment: Moment) -> int:
            size = sum(passes[call].kept for call in moment.waiting)
            size += self._gradient_bytes(span) * moment.has_gradients
            if (call := moment.running) is None:
                return size + copies * (not moment.waiting and not moment.has_gradients)
            running = passes[call].backward_peak if moment.is_backward else passes[call].peak
            return size + running + copies * (not call.trains)

        # BLAS keeps one buffer for the prefix or the attack, and another if the update's differs.
        in_eval, in_training = (
            max((each.buffers for call, each in passes.items() if call.trains == trains), default=0)
            for trains in (False, True)
        )
        buffers = max(prefix_buffers, in_eval or in_training) + in_training * (
            memory_plan.chunks > 1
        )
        return max(own + held_at(moment) for moment, own in traced.moments.items()), buffers

    def _profile(self, place: int, recipe: Recipe, chunks: int) -> Profile:
        """Without what the optimiser does, which is traced apart."""
        bare = Recipe(recipe.attack, 1, 0, 0, None, 0, 0, recipe.clean_share, recipe.objective)
        shape = (self.settings.batch_size, *self.features[place].shape)
        classes = len(self.architecture.spec.classes)
        return self._profiles(bare.without_rates(), shape, classes, chunks)

    def _gradient_bytes(self, span: Span) -> int:
        return FLOAT * sum(part.trainable_parameters for part in self.parts(span))

    def _measuring(self, stop: int, sliced: bool) -> int:
        """Peak bytes of measuring BatchNorm's statistics, which takes a whole batch at once."""
        batch = self.settings.batch_size
        if self.settings.norm_sharing == "mean":
            return 0
        forward = self._forward_pass(range(stop), batch, sliced, with_head=False)
        return 3 * self._bytes(0, batch) + forward.peak + forward.buffers

    def best(self, span: Span, memory_plan: MemoryPlan) -> MemoryPlan:
        """This memory plan, keeping the prefix or the features, whichever is smaller."""
        # A lean attack has no room for a copy of the weights in bfloat16.
        if self.gpu and self.gpu.bfloat16 and self.settings.fast_path and not memory_plan.sliced:
            memory_plan = replace(memory_plan, bfloat16=self.settings.bfloat16_attack)
        # With epochs or an allocation, the steps are not known yet, nor is the features' size.
        knows_steps = not self.settings.local_epochs and self.settings.allocation == "none"
        can = self.attacked(span).start > 0 and knows_steps
        options = (replace(memory_plan, features_first=first) for first in (False, can))
        return min(options, key=lambda option: self.memory(span, option))

    def evaluation_memory(self, batch: int, *, sliced: bool) -> int:
        """Peak bytes of PGD through the whole model, read in place from its message."""
        passes = (self._trace(at, False, "examine", batch, sliced) for at in range(*self.whole))
        weights = sum(layer.bytes for layer in self.architecture.layers)
        attack = reduce(Pass.then, passes)
        # The images, those of them that are right, the attack's point and its ball, and spares.
        peak = 7 * self._bytes(0, batch) + attack.peak + attack.buffers
        if measuring := self._measuring(self.whole.stop, sliced):
            peak = max(peak + 2 * self._bytes(0, self.settings.batch_size), measuring)
        return with_margin(self._with_gpu(weights + peak, weights), self.whole.stop)

    def flops(self, span: Span, memory_plan: MemoryPlan, recipe: Recipe | None = None) -> int:
        """Of one local step, with its prefix. By default, the first that attacks."""
        recipe, attacked = recipe or self._recipe, self.attacked(span).start

        def with_steps(steps: int) -> int:
            attack = replace(recipe.attack, steps=steps)
            traced = self._profile(attacked, replace(recipe, attack=attack), chunks=1)
            passes = (
                (self._pass(span, c, MemoryPlan(sliced=memory_plan.sliced and c.trains)), n)
                for c, n in traced.calls.items()
            )
            return traced.flops + sum(each.flops * count for each, count in passes)

        total = with_steps(steps := min(recipe.attack.steps, MOST_TRACED_STEPS))
        if more := recipe.attack.steps - steps:
            total += more * (total - with_steps(steps - 1))
        return total + self._prefix_pass(attacked, self.settings.batch_size, MemoryPlan()).flops

    def evaluation_flops(self, attack_steps: int) -> float:
        """For one image, at most: an image that is already wrong is not attacked."""
        batch = self.settings.batch_size
        forward = self._prefix_pass(self.whole.stop, batch, MemoryPlan()).flops
        attack = self._attack_pass(self.whole, batch, False).flops
        return (2 * forward + attack_steps * attack) / batch

    def _bytes(self, place: int, batch: int) -> int:
        return FLOAT * batch * math.prod(self.features[place].shape)

    def _pass(self, span: Span, call: Call, memory_plan: MemoryPlan) -> Pass:
        """One call of the module by the update, through its prefix if the pixels are attacked."""
        if (key := (span, call, memory_plan.chunks, memory_plan.sliced)) not in self._passes:
            start, batch, sliced = self.attacked(span).start, call.batch, memory_plan.sliced
            if self.is_exact:
                found = self._exact_pass(span, call, sliced)
            elif call.trains:
                found = self._module_pass(span, batch, sliced, to_inputs=call.to_inputs)
                if call.to_inputs:
                    found = reduce(Pass.then, [*self._attacked_prefix(span, batch, sliced), found])
                elif start < span.start:
                    features = self._prefix_pass(span.start, batch, memory_plan)
                    found = replace(features, buffers=0).then(found)
            elif call.to_inputs:
                found = self._attack_pass(span, batch, sliced)
            else:
                found = self._forward_pass(range(start, span.stop), batch, sliced, with_head=True)
            self._passes[key] = found
        return self._passes[key]

    def _exact_pass(self, span: Span, call: Call, sliced: bool) -> Pass:
        """Through every layer, as one module in which only those of `span` train."""
        batch, everything = call.batch, range(*self.whole)
        if not call.trains:
            if call.to_inputs:
                return self._attack_pass(self.whole, batch, sliced)
            return self._forward_pass(everything, batch, sliced, with_head=False)
        before, after = everything[: span.start], everything[span.stop :]
        passes = [
            self._trace(at, False, "suffix", batch, sliced) for at in before if call.to_inputs
        ]
        passes = passes or [self._forward_pass(before, batch, sliced, with_head=False)]
        passes.append(self._module_pass(span, batch, sliced, to_inputs=call.to_inputs))
        passes += [self._trace(at, False, "suffix", batch, sliced) for at in after]
        return reduce(Pass.then, passes)

    def _forward_pass(self, places: range, batch: int, sliced: bool, *, with_head: bool) -> Pass:
        """Without a gradient, so each layer's input is freed after it."""
        passes = {
            at: self._trace(at, with_head and at + 1 == places.stop, "frozen", batch, sliced)
            for at in places
        }
        return Pass(
            peak=max((self._bytes(at, batch) + p.peak for at, p in passes.items()), default=0),
            kept=self._bytes(places.stop, batch) if places else 0,
            flops=sum(each.flops for each in passes.values()),
            buffers=max((each.buffers for each in passes.values()), default=0),
        )

    def _prefix_pass(self, stop: int, batch: int, memory_plan: MemoryPlan) -> Pass:
        """Pixels are converted and laid out anew. Pieces of features pile up, and are joined."""
        chunk, size = math.ceil(batch / memory_plan.chunks), self._bytes(stop, batch)
        one = self._forward_pass(range(stop), chunk, memory_plan.sliced, with_head=False)
        peak = max(2 * size, size - self._bytes(stop, chunk) + one.peak)
        return replace(one, peak=peak, kept=size, flops=one.flops * batch // chunk)

    def _attacked_prefix(self, span: Span, batch: int, sliced: bool) -> list[Pass]:
        places = range(self.attacked(span).start, span.start)
        return [self._trace(at, False, "attack prefix", batch, sliced) for at in places]

    def _attack_pass(self, span: Span, batch: int, sliced: bool) -> Pass:
        own = [self._trace(at, at + 1 == span.stop, "attack", batch, sliced) for at in range(*span)]
        return reduce(Pass.then, [*self._attacked_prefix(span, batch, sliced), *own])

    def _module_pass(
        self, span: Span, batch: int, sliced: bool, *, to_inputs: bool = False
    ) -> Pass:
        """In training. Gradients stop at the first trainable layer, unless the inputs need one."""
        layers, first = self.architecture.layers, span.start
        while not (to_inputs or layers[first].trainable or first + 1 == span.stop):
            first += 1
        passes = [self._forward_pass(range(span.start, first), batch, sliced, with_head=False)]
        for at in range(first, span.stop):
            use: Use = "train first" if at == first and not to_inputs else "train"
            passes.append(self._trace(at, at + 1 == span.stop, use, batch, sliced))
        return reduce(Pass.then, passes)

    def _trace(self, place: int, with_head: bool, use: Use, batch: int, sliced: bool) -> Pass:
        decays = with_head and use.startswith("train") and bool(self.settings.output_decay)
        layer = self._first_alike[place], with_head, use, batch, sliced, decays
        if (key := (*layer, self.is_exact)) not in self._traces:
            self._traces[key] = self._trace_layer(*layer)
        return self._traces[key]

    def _is_flattened(self, place: int) -> bool:
        return any(len(each.shape) != 3 for each in self.features[place + 1 : place + 3])

    def _trace_layer(
        self, place: int, with_head: bool, use: Use, batch: int, sliced: bool, decays: bool
    ) -> Pass:
        parts = self.parts(Span(place, place + 1))[: 1 + with_head]
        first, *head = (part.traceable() for part in parts)
        layer: nn.Module = nn.Sequential(first, *[OutputDecay(1)] * (decays and bool(head)), *head)
        if use == "suffix":
            layer.requires_grad_(False)
        elif not use.startswith("train"):
            layer.eval().requires_grad_(False)
        with Trace() as preparing:
            if use.startswith("attack"):
                layer = layer if sliced else folded(layer)
            elif sliced:
                layer = in_slices(layer)
        inputs = torch.empty(batch, *self.features[place].shape, device=META)
        inputs = channels_last(inputs) if self._relayout else inputs
        inputs.requires_grad_(use not in ("frozen", "train first"))
        layout = Layout(
            channels_last=self._relayout,
            weights_in_message=use in IN_MESSAGE or self.is_exact or bool(parts[0].frozen),
            flattened_next=self._is_flattened(place),
        )
        return replace(trace_pass(layer, inputs, layout), copies=preparing.live)
