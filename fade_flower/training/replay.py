"""A local step that is recorded once, and then replayed for any client with the same kind of job.

On a GPU the recording is a CUDA graph, which spares a thousand launches of kernels in each step.
Nothing here is particular to CUDA.
"""

import copy
import math
from collections.abc import Callable, Iterable
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fade_flower.data.batches import Batch
from fade_flower.seeds import generator_of, seeded_torch
from fade_flower.training import self_check
from fade_flower.training.compiling import Compiled
from fade_flower.training.pgd import Stride, in_pieces, noise_like
from fade_flower.training.recipe import Recipe
from fade_flower.training.self_check import Mismatch
from fade_flower.training.tactics import Tactics
from fade_flower.training.update import Update

Step = Callable[[], None]
Record = Callable[[Step], Step]
"""Runs a step a few times, and returns what repeats its work on the same buffers."""

WAITS_FOR_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
# A checked attack takes short steps. Over long ones, two sound attacks drift apart.
CHECKED_STEP_SHARE = 1 / 16


class NotRecordable(Exception):
    """A replay would not do what the model does."""


class _Rehearsal(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Finds what would break a recording. CUDA may not recover from one that breaks halfway."""

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if WAITS_FOR_VALUES & set(func.tags):
            raise NotRecordable(f"its course depends on its data ({func})")
        result = func(*args, **(kwargs or {}))
        tensors = (each for each in tree_leaves((args, result)) if isinstance(each, Tensor))
        devices = {tensor.device for tensor in tensors if tensor.ndim}
        if len(devices) > 1:
            raise NotRecordable(f"it moves tensors between devices ({func})")
        return result


class _CompilingUpdate(Update):
    compiler: str | None = None

    def target(self) -> nn.Module:
        model = super().target()
        return Compiled(model, self.compiler) if self.compiler else model


def state_of(module: nn.Module) -> list[Tensor]:
    return list(module.state_dict().values())


class Slot:
    """A module, its optimiser and a batch at fixed addresses. It serves one client at a time."""

    def __init__(
        self,
        module: nn.Sequential,
        batch: Batch,
        recipe: Recipe,
        tactics: Tactics,
        *,
        bfloat16: bool,
    ) -> None:
        self.recipe, self.tactics, self.bfloat16 = recipe, tactics, bfloat16
        self.module, self.update = self._copy_of(module, bfloat16=bfloat16)
        self.state, self.clients = state_of(self.module), 0
        self.features = self.update.laid_out(batch.inputs).clone()
        self.labels = batch.labels.clone()
        self.noise, self.attacked = (torch.zeros_like(self.features) for _ in range(2))
        self.radius, self.step_size, self.rate = (self.features.new_zeros(()) for _ in range(3))
        self.readings = self.features.new_zeros(2)
        """The step's loss, and how far its attack moved the inputs."""

    def _copy_of(
        self, module: nn.Sequential, *, bfloat16: bool
    ) -> tuple[nn.Sequential, _CompilingUpdate]:
        module = copy.deepcopy(module)
        return module, _CompilingUpdate(module, self.recipe, self.tactics, bfloat16=bfloat16)

    def _step(self) -> None:
        update, attacked = self.update, self.features
        if self.recipe.attack.radius:
            stride = Stride(self.radius, self.step_size)
            attacked = update.attack(self.features, self.labels, self.noise, stride)
        self.attacked.copy_(attacked)
        self.readings[1].copy_(torch.dist(attacked, self.features))
        loss = update.learn(self.features, attacked, self.labels, self.rate, seed=None)
        self.readings[0].copy_(loss)

    def rehearse(self) -> None:
        """Raise NotRecordable if the step cannot be recorded."""
        device = self.features.device
        with seeded_torch(0, device), _Rehearsal():  # type: ignore[no-untyped-call]
            before = generator_of(device).get_state()
            self._step()
            after = generator_of(device).get_state()
        # Graphs that run at once share one generator, so their draws would follow the timing.
        if not torch.equal(before, after):
            raise NotRecordable("it draws random numbers, as dropout does")
        if [t.data_ptr() for t in state_of(self.module)] != [t.data_ptr() for t in self.state]:
            raise NotRecordable("it replaces a buffer, where it could change it in place")

    def compile(self, compiler: str, module: nn.Sequential) -> None:
        """Attack through a backend of `torch.compile`. Raises Mismatch if its gradient is wrong."""
        eager, exact = (self._copy_of(module, bfloat16=b)[1] for b in (self.bfloat16, False))
        inputs, model = in_pieces(self.features, self.tactics.pieces)[0], eager.target()
        self_check.check_gradient(Compiled(model, compiler), model, exact.target(), inputs)
        self.update.compiler = compiler

    def record(self, record: Record) -> None:
        self._replay = record(self._step)

    def check(self, module: nn.Sequential, batch: Batch, recipe: Recipe) -> None:
        """Raise Mismatch unless a replay does what a fresh eager step does. `module` is kept."""
        attack = recipe.attack
        stride = Stride(attack.radius, CHECKED_STEP_SHARE * attack.step_size)
        self._load(state_of(module), stride, recipe.learning_rate)
        loss = self._replayed(batch)

        expected, eager = self._copy_of(module, bfloat16=self.bfloat16)
        eager.compiler = self.update.compiler  # Its gradient has had a check of its own.
        clean, labels = eager.laid_out(batch.inputs), batch.labels
        if attack.radius:
            start, end = (
                eager.attack(clean, labels, noise_like(clean, batch.seed), each)
                for each in (Stride(attack.radius, 0), stride)
            )
            self_check.check_attack(self.attacked, end, start, clean)
        # From the replay's own attack, so that a flipped sign there is not held against the rest.
        right = eager.learn(clean, self.attacked, labels, recipe.learning_rate, batch.seed)
        self_check.check_loss(loss, right.item())
        self_check.check_update(self.module, expected, before=module)

    def train(self, module: nn.Sequential, batches: Iterable[Batch], recipe: Recipe) -> float:
        """As `fast_update`. The recipe may differ from the recorded one in its rate and stride.

        If it raises, `module` is as it was.
        """
        state, attack = state_of(module), recipe.attack
        self._load(state, Stride(attack.radius, attack.step_size), recipe.learning_rate)
        loss = fmean(map(self._replayed, batches))
        if not math.isfinite(self_check.norm(self.state)):
            raise Mismatch("its weights are not finite")
        torch._foreach_copy_(state, self.state)
        self.clients += 1
        return loss

    def _load(self, state: list[Tensor], stride: Stride, rate: float) -> None:
        torch._foreach_copy_(self.state, state)
        self.update.optimiser.restart()
        self.radius.fill_(stride.radius)
        self.step_size.fill_(stride.step_size)
        self.rate.fill_(rate)

    def _replayed(self, batch: Batch) -> float:
        self.features.copy_(batch.inputs)
        self.labels.copy_(batch.labels)
        if attacks := self.recipe.attack.radius > 0:
            # Drawn outside the recording, so that it follows the client and not the slot.
            self.noise.copy_(noise_like(batch.inputs, batch.seed))
        self.readings.fill_(math.nan)  # Which a replay that does nothing leaves there.
        self._replay()
        loss, moved = map(float, self.readings.tolist())
        if not math.isfinite(loss):
            raise Mismatch("its replay gave no finite loss")
        if attacks and not moved > 0:
            raise Mismatch("its replay did not attack")
        return loss
