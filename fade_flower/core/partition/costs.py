"""What a module costs in memory and compute, from shapes alone.

The local update is traced around a stand-in for the module. `passes.py` puts in the module itself.

A module's memory, with its head, is the peak over four phases: running the prefix, attacking,
updating and replying. It includes the workspaces of oneDNN and MKL as observed on x86, but not
Flower's copies of an arriving message, the device's list of files, or what a fused operator uses
internally.
"""

import copy
import math
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import NamedTuple, Self

from fade_flower.core.hardware import Gpu
from fade_flower.core.memory import CUBLAS_WORKSPACE_BYTES, MIB
from fade_flower.core.models.architecture import Architecture, Part, Span
from fade_flower.core.options.choices import Choice
from fade_flower.core.options.client import ClientOptions
from fade_flower.core.partition.passes import FLOAT, Passes
from fade_flower.core.partition.profile import Call, Moment, Profile, optimiser_copies, profile
from fade_flower.core.training.memory_plan import PLAIN, MemoryPlan
from fade_flower.core.training.methods import Needs
from fade_flower.core.training.objectives import objective_for
from fade_flower.core.training.recipe import RoundRecipe, costliest_round
from fade_flower.core.training.recipe import recipe as recipe_for
from fade_flower.core.training.ways import EXACT, HEADS
from fade_flower.core.training.ways.way import Way
from fade_flower.core.updates.transforms import ARRAY_BYTES, Sizes, transforms_for

# A device's processes with torch's CPU build, without a job, as the device measures them.
FIXED_COST_BYTES = 450 * 2**20
# An attack's further steps are taken to be like the last that was traced.
MOST_TRACED_STEPS = 20
# For what tensors do not show: Python objects, autograd's graph, and gaps in the heap.
MARGIN_SHARE, MARGIN_BYTES, MARGIN_BYTES_A_LAYER = 0.04, 300_000, 55_000
# Gradients that wait between micro-batches keep the gaps around them from being given back.
MARGIN_BYTES_A_GRADIENT = 20_000
# Of a batch's 8-bit pixels while it is drawn: as read, padded, cropped, and the batch before it.
COPIES_IN_DRAWING = 5
RESIDENT_SHARES = {"memory": 1, "rounded": 1, "half": 0.5, "disk": 0}

# What a GPU takes beyond a job's tensors is modelled, and was not measured on one.
# torch reserves 20 MiB for a tensor of 1 to 10 MiB, and 2 MiB for a smaller one. The last block of
# each size may be all but empty, and the others have gaps.
SLACK_BYTES, SLACK_SHARE = 22 * MIB, 0.1
# cuBLAS and cuBLASLt each keep one for the forward pass's thread, and one for the backward pass's.
WORKSPACES = 4

_shared_profile = lru_cache(maxsize=256)(profile)


class Weights(NamedTuple):
    """Holds the bytes of weights that a job has in memory."""

    own: int
    """These are the bytes of its module and head."""
    others: list[int]
    """These are the bytes of each layer that it only runs."""
    frozen: int
    """These are the bytes of the matrices among both that do not train, at full precision and
    wherever they lie."""


class Costs:
    gpu: Gpu | None = None

    def __init__(self, architecture: Architecture, options: ClientOptions) -> None:
        self.architecture, self.options = architecture, options
        self.way: Way = HEADS if options.module_loss == "head" else EXACT
        self.passes = Passes(architecture, options, is_exact=not self.way.has_heads)
        self.features, self.whole = self.passes.features, self.passes.whole
        self._recipe = recipe_for(options, costliest_round(options))
        self.optimiser_copies = optimiser_copies(self._recipe)
        self.needs = Needs.of(objective_for(self._recipe.objective))
        names = (name for layer in architecture.layers for name in sorted(layer.trainable))
        self._names = tuple(names) if self.needs else ()
        is_own = ":" in options.objective + options.attack
        self._profiles = lru_cache(maxsize=256)(profile) if is_own else _shared_profile
        self.usual_step = self._profile(0, self._recipe, PLAIN)

    def on(self, gpu: Gpu | None) -> Self:
        """Return the costs for a device with this GPU, or with none. They share their traces."""
        if gpu == self.gpu:
            return self
        other = copy.copy(self)
        other.gpu = gpu
        return other

    def under(self, way: Way) -> Self:
        """Return the costs under another way.

        Where the planner chooses, modules may have heads after all.
        """
        if way is self.way:
            return self
        other = copy.copy(self)
        other.way = way
        other.passes = self.passes.with_heads if way.has_heads and self.is_exact else self.passes
        return other

    @staticmethod
    def with_margin(size: int, layers: int) -> int:
        return math.ceil(size * (1 + MARGIN_SHARE)) + MARGIN_BYTES + MARGIN_BYTES_A_LAYER * layers

    def with_gpu(self, tensors: int, message: int) -> int:
        return _on_gpu(self.gpu, tensors, message) if self.gpu else tensors

    def parts(self, span: Span) -> tuple[Part, ...]:
        return self.passes.parts(span)

    @property
    def is_exact(self) -> bool:
        """Return whether a module's loss is the whole model's, so that every layer runs."""
        return self.passes.is_exact

    def attacked(self, span: Span) -> Span:
        return self.passes.attacked(span)

    @cached_property
    def on_features(self) -> "Costs":
        """Return the costs from which `N-modules` is worked out, the same under any strategy."""
        if self.options.attack_on == "features":
            return self
        plain = {"attack_on": "features", "module_loss": "head"}
        return Costs(self.architecture, self.options.model_copy(update=plain))

    @cached_property
    def for_cuts(self) -> "Costs":
        """Return the costs by which `N-modules` cuts, which privacy and quantising do not move."""
        if not (self.options.sharing.sends_changes or self.options.sharing.quantised_bits):
            return self.on_features
        return Costs(self.architecture, self.on_features.options.plainly_shared())

    def parameters(self, span: Span) -> int:
        """Return how many parameters a module has, with its head."""
        return sum(part.parameters for part in self.parts(span))

    def weights(self, span: Span, memory_plan: MemoryPlan) -> Weights:
        layers, parts = self.architecture.layers, self.parts(span)
        others = layers[: span.start] + layers[span.stop : self.attacked(span).stop]
        saved = 1 - RESIDENT_SHARES[memory_plan.frozen_weights]
        frozen = sum(part.frozen_matrix_bytes for part in parts)
        return Weights(
            own=sum(part.bytes for part in parts) - int(saved * frozen),
            others=[layer.bytes - int(saved * layer.matrix_bytes) for layer in others],
            frozen=frozen + sum(layer.matrix_bytes for layer in others),
        )

    def memory(self, span: Span, memory_plan: MemoryPlan, objective: Choice | None = None) -> int:
        """Return a job's peak bytes, from the message's arrival to the reply."""
        return self.way.memory(self, {span: memory_plan}, objective)

    def module_memory(self, span: Span, memory_plan: MemoryPlan, objective: Choice | None) -> int:
        """Return the peak bytes of a job that trains no other module."""
        options, parts, (attacked, last) = self.options, self.parts(span), self.attacked(span)
        batch, steps = memory_plan.micro_batch or options.batch_size, options.local_steps.most
        (weights, others, _), uploads = self.weights(span, memory_plan), self.uploads(span)
        optimiser = self.optimiser_copies * self.gradient_bytes(span)
        inputs, images = self.passes.bytes(span.start, batch), self.passes.bytes(0, batch)
        prefix, message = sum(others), sum(others) + weights
        if self.gpu and memory_plan.sliced and options.attack_on == "features":
            prefix = max(others, default=0)  # The other layers wait on the host.

        features = self.passes.prefix(0 if self.is_exact else span.start, batch, memory_plan)
        gradients = self.gradient_bytes(span)
        step, buffers = self.step(span, memory_plan, objective, gradients, features.buffers)
        featuring = prefix + weights + 2 * images + features.peak
        if self.is_exact or attacked < span.start:  # The step makes the features itself.
            held = prefix + 2 * images
        elif memory_plan.features_first:
            featuring += (steps - 1) * inputs + features.buffers
            held = steps * inputs
        else:
            featuring += optimiser + buffers
            held = prefix + inputs + images
        if memory_plan.micro_batch:  # The whole batch waits in 8 bits, and so do the gradients.
            pixels = self.passes.bytes(0, options.batch_size) // FLOAT
            featuring += pixels + self.gradient_bytes(span) * (attacked == span.start)
            gaps = MARGIN_BYTES_A_GRADIENT * sum(len(part.trainable) for part in parts)
            step = max(step + pixels + gaps, COPIES_IN_DRAWING * pixels)

        stepping = weights + optimiser + buffers + held + step
        measuring = prefix + weights + self.measuring(last, memory_plan)
        largest = max(part.largest for part in parts)
        arriving = self.arriving(last) + message if memory_plan.stores else 0
        peak = max(measuring, featuring, stepping, weights + uploads + largest)
        if self.needs:
            peak += self.needs.bytes(self.gradient_bytes(span), self.gradient_bytes(self.whole))
            shared = len(self.needs.shared) * self.gradient_bytes(span)
            message, uploads = message + shared, uploads + shared
        peak = self.with_transforms(peak, message, uploads, largest)
        # A sliced layer makes many more small allocations, so it counts twice.
        layers = last + memory_plan.sliced * (last - span.start * (not self.is_exact))
        return self.with_margin(self.with_gpu(max(peak, arriving), message), layers)

    def with_transforms(self, peak: int, message: int, uploads: int, largest: int) -> int:
        for transform in transforms_for(self.options.sharing):
            peak = transform.memory(peak, Sizes(message - uploads, uploads, largest))
        return peak

    def with_streamed_transforms(self, peak: int) -> int:
        """Return the peak with the transforms, for a job whose messages lie on its disk."""
        largest = max(layer.largest for layer in self.architecture.layers if layer.trainable)
        for transform in transforms_for(self.options.sharing):
            peak = transform.streamed_memory(peak, Sizes(0, self.uploads(self.whole), largest))
        return peak

    def arriving(self, stop: int) -> int:
        """Return the bytes of the largest array in which stored weights may come."""
        layers = self.architecture.layers[:stop]
        return max(min(layer.bytes, ARRAY_BYTES + layer.largest) for layer in layers)

    def step(
        self,
        span: Span,
        memory_plan: MemoryPlan,
        objective: Choice | None,
        gradients: int,
        prefix_buffers: int = 0,
    ) -> tuple[int, int]:
        """Return the peak of what one step allocates, and the buffers that BLAS then keeps."""
        attacked, usual = self.attacked(span), self._recipe
        steps = min(self.options.most_attack_steps, MOST_TRACED_STEPS)
        # With an attack in any case, so that a radius of 0 does not move the cuts.
        attack = replace(usual.attack, radius=1, steps=steps)
        recipe = replace(usual, attack=attack, objective=objective or usual.objective)
        traced = self._profile(attacked.start, recipe, memory_plan)
        passes = {call: self.way.of_call(self, span, call, memory_plan) for call in traced.calls}
        copies = max(each.copies for each in passes.values())
        if memory_plan.bfloat16:
            # Copies at half the size. What its activations save is not counted.
            weights = sum(part.bytes for part in self.parts(attacked))
            copies += (weights + self.passes.bytes(attacked.start, self.options.batch_size)) // 2

        def held_at(moment: Moment) -> int:
            size = sum(passes[call].kept for call in moment.waiting)
            size += gradients * (moment.has_gradients or bool(memory_plan.micro_batch))
            if (call := moment.running) is None:
                return size + copies * (not moment.waiting and not moment.has_gradients)
            running = passes[call].backward_peak if moment.is_backward else passes[call].peak
            return size + running + copies * (not call.trains)

        # BLAS keeps one buffer for the prefix or the attack, and another if the update's differs.
        in_eval, in_training = (
            max((each.buffers for call, each in passes.items() if call.trains == trains), default=0)
            for trains in (False, True)
        )
        differs = memory_plan.chunks > 1 or bool(memory_plan.micro_batch)
        buffers = max(prefix_buffers, in_eval or in_training) + in_training * differs
        return max(own + held_at(moment) for moment, own in traced.moments.items()), buffers

    def _profile(self, place: int, recipe: RoundRecipe, memory_plan: MemoryPlan) -> Profile:
        """Return the profile of a step, without what the optimiser does, which is traced apart."""
        bare = RoundRecipe(recipe.attack, 1, 0, 0, None, 0, 0, recipe.clean_share, recipe.objective)
        shape = (memory_plan.micro_batch or self.options.batch_size, *self.features[place].shape)
        classes = len(self.architecture.spec.classes)
        return self._profiles(bare.without_rates(), shape, classes, memory_plan.chunks, self._names)

    def gradient_bytes(self, span: Span) -> int:
        return FLOAT * sum(part.trainable_parameters for part in self.parts(span))

    def uploads(self, span: Span) -> int:
        return sum(part.changing_bytes for part in self.parts(span))

    def measuring(self, stop: int, memory_plan: MemoryPlan) -> int:
        """Return the peak bytes of measuring BatchNorm's statistics, on a whole batch at once."""
        batch = self.options.batch_size
        if self.options.sharing.norms == "mean":
            return 0
        forward = self.passes.forward(range(stop), batch, memory_plan)
        return 3 * self.passes.bytes(0, batch) + forward.peak + forward.buffers

    def best(self, span: Span, memory_plan: MemoryPlan) -> MemoryPlan:
        """Return this memory plan with the prefix or the features kept, whichever takes less.

        A client either runs its prefix at each step, or computes all steps' features first and
        frees it. So `local-steps` can change the plan and the cut.
        """
        if self.gpu and self.gpu.bfloat16 and self.options.fast_path and memory_plan.folds:
            memory_plan = replace(memory_plan, bfloat16=self.options.bfloat16_attack)
        # With epochs or an allocation, the steps are not known yet, nor is the features' size.
        knows_steps = not (self.options.local_epochs or self.options.sharing.allocates_steps)
        if not (knows_steps and self.attacked(span).start and not memory_plan.micro_batch):
            return memory_plan
        plans = (replace(memory_plan, features_first=first) for first in (False, True))
        return min(plans, key=lambda plan: self.memory(span, plan))

    def evaluation_weights(self, memory_plan: MemoryPlan) -> int:
        saved = 1 - RESIDENT_SHARES[memory_plan.frozen_weights]
        return sum(each.bytes - int(saved * each.matrix_bytes) for each in self.architecture.layers)

    def evaluation_memory(self, batch: int, memory_plan: MemoryPlan) -> int:
        """Return the peak bytes of PGD through the whole model, read from a message or the disk."""
        attack, stop = self.passes.evaluation(batch, memory_plan), self.whole.stop
        weights = self.evaluation_weights(memory_plan)
        # The images, those of them that are right, the attack's point and its ball, and spares.
        peak = 7 * self.passes.bytes(0, batch) + attack.peak + attack.buffers
        if measuring := self.measuring(stop, memory_plan):
            peak = max(peak + 2 * self.passes.bytes(0, self.options.batch_size), measuring)
        peak = max(peak, self.arriving(stop) * memory_plan.stores)
        return self.with_margin(self.with_gpu(weights + peak, weights), stop)

    def flops(self, span: Span, memory_plan: MemoryPlan, recipe: RoundRecipe | None = None) -> int:
        """Return the arithmetic of one local step, with its prefix.

        By default, one of the costliest round.
        """
        recipe, attacked = recipe or self._recipe, self.attacked(span).start

        def of_call(call: Call) -> int:
            plan = replace(memory_plan.arithmetic, sliced=memory_plan.sliced and call.trains)
            return self.way.of_call(self, span, call, plan).flops

        def with_steps(steps: int) -> int:
            attack = replace(recipe.attack, steps=steps)
            traced = self._profile(attacked, replace(recipe, attack=attack), PLAIN)
            return traced.flops + sum(of_call(call) * n for call, n in traced.calls.items())

        total = with_steps(steps := min(recipe.attack.steps, MOST_TRACED_STEPS))
        if more := recipe.attack.steps - steps:
            total += more * (total - with_steps(steps - 1))
        return total + self.passes.prefix(attacked, self.options.batch_size, PLAIN).flops

    def evaluation_flops(self, attack_steps: int) -> float:
        """Return the most arithmetic that testing one image takes.

        An image that is already wrong is not attacked.
        """
        batch = self.options.batch_size
        forward = self.passes.prefix(self.whole.stop, batch, PLAIN).flops
        attack = self.passes.attack(self.whole, batch, PLAIN).flops
        return (forward + (attack_steps and forward + attack_steps * attack)) / batch


def _on_gpu(gpu: Gpu, tensors: int, message: int) -> int:
    """Return the peak bytes of a job with so many in tensors, whose message stays on the host."""
    held = tensors + WORKSPACES * CUBLAS_WORKSPACE_BYTES
    reserved = math.ceil(held * (1 + SLACK_SHARE)) + SLACK_BYTES
    return reserved + message if gpu.shares_memory else max(reserved, message)
