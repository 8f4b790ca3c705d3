"""The one local update: an objective, its attack and an optimiser, within a memory plan.

`fast/` runs it in quicker forms of the module, and the planner traces it. So a new loss, attack or
optimiser needs no code in either. Tests compare every form with `tests/reference.py`, which is
written with torch's own optimisers.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fade_flower.core.data.batches import ALL, Batch, Piece
from fade_flower.core.hardware import threads_limited_to
from fade_flower.core.memory import backward_threads
from fade_flower.core.seeds import Pause, seeded_torch
from fade_flower.core.training import attacks
from fade_flower.core.training.additions import OutputDecay
from fade_flower.core.training.attacks import (
    Loss,
    Number,
    eval_mode,
    in_chunks,
    summed_cross_entropy,
)
from fade_flower.core.training.memory_plan import MemoryPlan
from fade_flower.core.training.methods import WithMethod
from fade_flower.core.training.norms import norm_momentum, norms_in_pieces
from fade_flower.core.training.objectives import Clean, Objective, objective_for
from fade_flower.core.training.optimisers import optimiser_for
from fade_flower.core.training.recipe import RoundRecipe
from fade_flower.core.training.slices import in_slices
from fade_flower.errors import FadeError


class Rates(NamedTuple):
    """Holds the numbers that change from round to round."""

    radius: Number
    step_size: Number
    learning_rate: Number

    @classmethod
    def of(cls, recipe: RoundRecipe) -> "Rates":
        return cls(recipe.attack.radius, recipe.attack.step_size, recipe.learning_rate)


class Update:
    """Trains a module, whose last child is its head."""

    def __init__(self, module: nn.Sequential, recipe: RoundRecipe, memory_plan: MemoryPlan) -> None:
        self.module: nn.Module = module
        self.recipe, self.memory_plan = recipe, memory_plan
        self.running = module.running if isinstance(module, WithMethod) else None
        self.objective = self.running.method if self.running else objective_for(recipe.objective)
        self.method = attacks.attack_for(recipe.attack.method)
        self.decay = OutputDecay(recipe.output_decay)
        decayed = nn.Sequential(module[:-1], self.decay, module[-1])
        self.trainee = self.for_training(decayed if recipe.output_decay else module).train()
        self.optimiser = optimiser_for(module, recipe)

    def for_training(self, model: nn.Module) -> nn.Module:
        return in_slices(model) if self.memory_plan.sliced else model

    def for_attack(self) -> nn.Module:
        """Return the module as it is now, for the attack to run through."""
        return self.module

    def laid_out(self, inputs: Tensor) -> Tensor:
        return inputs.contiguous()

    def run(self, batches: Iterable[Batch]) -> float:
        """Take a step on each batch, and return the mean loss."""
        losses = [(self.take_step(batch).item(), batch.piece) for batch in batches]
        steps = sum(piece.is_last for _, piece in losses)
        return math.fsum(piece.share * loss for loss, piece in losses) / steps

    def take_step(self, batch: Batch) -> Tensor:
        """Draw the attack's noise, take a step on the batch, and return the loss."""
        inputs, labels, seed, piece = self.laid_out(batch.inputs), *batch[1:]
        if piece.place == 0:  # Later pieces draw on, as the whole batch would.
            self._draws = attacks.generator_for(inputs, seed)
        noise = [attacks.noise_like(inputs, self._draws)] if self.recipe.attack.radius else []
        rates = Rates.of(self.recipe)
        return self.step(inputs, labels, noise, rates, seed + 2 * piece.place, piece)

    def step(
        self,
        inputs: Tensor,
        labels: Tensor,
        noise: list[Tensor],
        rates: Rates,
        seed: int | None,
        piece: Piece = ALL,
    ) -> Tensor:
        """Take one step, or one piece of it, and return the objective's value.

        Only a step that draws nothing may lack a seed.
        """

        def add_gradient(objective: Objective, share: float, offset: int) -> Tensor:
            self.decay.mu = (share := share * piece.share) * self.recipe.output_decay
            seeded = None if seed is None else seeded_torch(seed + offset, inputs.device)
            with seeded or nullcontext(nullcontext) as pause:
                loss = objective.loss(_Trainee(self, rates, noise, pause, share), inputs, labels)
            if loss.numel() != 1:
                raise ValueError(f"the loss must be one number, not of shape {tuple(loss.shape)}")
            _backward(share * loss)
            return loss.detach()

        with norms_in_pieces(self.module, piece.share, self.memory_plan.norm_batch):
            loss = add_gradient(self.objective, 1 - self.recipe.clean_share, 1)
            if self.recipe.clean_share:
                with norm_momentum(self.module, 0):
                    add_gradient(Clean(), self.recipe.clean_share, 2)
        if piece.is_last:
            if self.running:
                self.running.on_gradients()
            self.optimiser.step(rates.learning_rate)
        return loss

    def attack(
        self, inputs: Tensor, targets: Tensor, loss: Loss, noise: Tensor, rates: Rates, pause: Pause
    ) -> Tensor:
        """Turn `noise` into adversarial inputs, in place. Others may draw numbers in a `pause`."""
        spec, model = self.recipe.attack, self.for_attack()
        # A shipped attack draws nothing, so one pause will do for all of it.
        is_shipped = spec.method.name in attacks.ATTACKS
        whole, each = (pause, nullcontext) if is_shipped else (nullcontext, pause)
        with whole(), eval_mode(model), torch.no_grad():
            for own, clean, truth in self.chunks(noise, inputs, targets):

                def gradient(point: Tensor, truth: Tensor = truth) -> Tensor:
                    with each():
                        return attacks.input_gradient(model, point, truth, loss)

                ball = attacks.ball_around(clean, rates.radius, spec, own)
                own.copy_(self.method.perturb(ball, gradient, spec.steps, rates.step_size))
                del ball
        return noise

    def chunks(self, *batches: Tensor) -> Iterator[tuple[Tensor, ...]]:
        return zip(*(in_chunks(batch, self.memory_plan.chunks) for batch in batches), strict=True)


def _backward(loss: Tensor) -> None:
    with threads_limited_to(backward_threads()):
        if loss.requires_grad:  # A module may be all frozen.
            torch.autograd.backward(loss)


@dataclass
class _Trainee:
    """Gives the objective its view of the module, for one step."""

    update: Update
    rates: Rates
    noise: list[Tensor]
    pause: Pause
    share: float
    """This loss gives such a share of the step's gradient."""

    def __call__(self, inputs: Tensor) -> Tensor:
        logits: Tensor = self.update.trainee(inputs)
        return logits

    def predict(self, inputs: Tensor) -> Tensor:
        with eval_mode(model := self.update.for_attack()), torch.no_grad():
            chunks = in_chunks(inputs, self.update.memory_plan.chunks)
            return torch.cat([model(chunk) for chunk in chunks])

    def attack(self, inputs: Tensor, targets: Tensor, loss: Loss = summed_cross_entropy) -> Tensor:
        if not self.update.recipe.attack.radius:
            return inputs
        clean, targets = inputs.detach(), targets.detach()
        return self.update.attack(
            clean, targets, loss, self._noise_for(inputs), self.rates, self.pause
        )

    def ascend(self, inputs: Tensor, labels: Tensor) -> tuple[Tensor, float]:
        if not (spec := self.update.recipe.attack).radius:
            return inputs, 1
        weight = 1 / (spec.steps + 1)

        def gradient(point: Tensor) -> Tensor:
            with torch.enable_grad():
                loss = F.cross_entropy(self(point := point.detach().requires_grad_()), labels)
                self._backward(self.share * weight * loss)
            assert point.grad is not None
            return point.grad

        ball = attacks.ball_around(
            inputs.detach(), self.rates.radius, spec, self._noise_for(inputs)
        )
        with torch.no_grad():
            return self.update.method.perturb(
                ball, gradient, spec.steps, self.rates.step_size
            ), weight

    @property
    def weights(self) -> Mapping[str, Tensor]:
        if not self.update.running:
            raise FadeError("objective: only a subclass of fade_flower.parts.Method has weights.")
        return self.update.running.weights

    def gradients(self, loss: Callable[[], Tensor]) -> dict[str, Tensor]:
        # A recomputed layer adds to `grad` itself, so `autograd.grad` would miss its weights.
        before = {name: each.grad for name, each in self.weights.items()}
        for each in self.weights.values():
            each.grad = None
        with norm_momentum(self.update.module, 0):
            self._backward(loss())
        found = {}
        for name, each in self.weights.items():
            found[name] = torch.zeros_like(each) if each.grad is None else each.grad
            each.grad = before[name]
        return found

    def shifted(self, shifts: Mapping[str, Tensor], loss: Callable[[], Tensor]) -> Tensor:
        for name, shift in shifts.items():
            self.weights[name].data.add_(shift)
        self._backward(self.share * (value := loss()))
        for name, shift in shifts.items():
            self.weights[name].data.sub_(shift)
        return value.detach()

    def _backward(self, loss: Tensor) -> None:
        with self.pause():
            _backward(loss)

    def _noise_for(self, inputs: Tensor) -> Tensor:
        is_drawn = self.noise and self.noise[0].shape == inputs.shape
        return self.noise.pop() if is_drawn else torch.rand_like(inputs)
