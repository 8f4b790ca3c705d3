"""A local step that is recorded once, and then replayed for any client with the same kind of job.

On a GPU the recording is a CUDA graph, which spares a thousand launches of kernels in each step.
Nothing here is particular to CUDA.
"""

import copy
import math
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fade_flower.core.data.batches import Batch
from fade_flower.core.seeds import generator_of, seeded_torch
from fade_flower.core.training.attacks import Loss, in_chunks, noise_like
from fade_flower.core.training.fast import self_check
from fade_flower.core.training.fast.compiling import Compiled
from fade_flower.core.training.fast.self_check import Mismatch
from fade_flower.core.training.fast.update import FastUpdate
from fade_flower.core.training.memory_plan import MemoryPlan
from fade_flower.core.training.recipe import RoundRecipe
from fade_flower.core.training.update import Rates

Step = Callable[[], None]
Record = Callable[[Step], Step]
"""Runs a step a few times, and returns what repeats its work on the same buffers."""

WAITS_FOR_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
# A checked attack takes short steps. Over long ones, two sound attacks drift apart.
CHECKED_STEP_SHARE = 1 / 16


class NotRecordable(Exception):
    """This is raised if a replay would not do what the model does."""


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


class _CompilingUpdate(FastUpdate):
    compiler: str | None = None
    last_attack: tuple[Tensor, Tensor] | None = None
    """These are the last attack's inputs and its result."""

    def for_attack(self) -> nn.Module:
        model = super().for_attack()
        return Compiled(model, self.compiler) if self.compiler else model

    def attack(self, inputs: Tensor, *rest: Any) -> Tensor:
        self.last_attack = inputs, super().attack(inputs, *rest)
        return self.last_attack[1]


def state_of(module: nn.Module) -> list[Tensor]:
    return list(module.state_dict().values())


class RecordedStep:
    """Holds a module, its optimiser and a batch at fixed addresses.

    It serves one client at a time.
    """

    def __init__(
        self,
        module: nn.Sequential,
        batch: Batch,
        recipe: RoundRecipe,
        memory_plan: MemoryPlan,
        *,
        bfloat16: bool,
    ) -> None:
        self.recipe, self.memory_plan, self.bfloat16 = recipe, memory_plan, bfloat16
        self.module, self.update = self._copy_of(module, bfloat16=bfloat16)
        self.state, self.clients = state_of(self.module), 0
        self.features = self.update.laid_out(batch.inputs).clone()
        self.labels = batch.labels.clone()
        self.noise, self.attacked = (torch.zeros_like(self.features) for _ in range(2))
        self.rates = [self.features.new_zeros(()) for _ in Rates._fields]
        self.readings = self.features.new_zeros(2)
        """The step's loss, and how far its attack moved the inputs."""

    def _copy_of(
        self, module: nn.Sequential, *, bfloat16: bool
    ) -> tuple[nn.Sequential, _CompilingUpdate]:
        module = copy.deepcopy(module)
        return module, _CompilingUpdate(
            module, self.recipe, self.memory_plan, bfloat16=bfloat16, copies_frozen=True
        )

    def _step(self) -> None:
        loss = self.update.step(self.features, self.labels, [self.noise], Rates(*self.rates), None)
        self.readings[0].copy_(loss.squeeze())
        if self.update.last_attack:
            clean, attacked = self.update.last_attack
            self.attacked.copy_(attacked)
            self.readings[1].copy_(torch.dist(attacked, clean))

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
        inputs, model = in_chunks(self.features, self.memory_plan.chunks)[0], eager.for_attack()
        self_check.check_gradient(Compiled(model, compiler), model, exact.for_attack(), inputs)
        self.update.compiler = compiler

    def record(self, record: Record) -> None:
        self._replay = record(self._step)

    def check(self, module: nn.Sequential, batch: Batch, recipe: RoundRecipe) -> None:
        """Raise Mismatch unless a replay does what a fresh eager step does. `module` is kept."""
        rates = Rates.of(recipe)._replace(step_size=CHECKED_STEP_SHARE * recipe.attack.step_size)
        self._load(state_of(module), rates)
        loss = self._replayed(batch)

        expected, eager = self._copy_of(module, bfloat16=self.bfloat16)
        eager.compiler = self.update.compiler  # Its gradient has had a check of its own.

        def checked_attack(
            clean: Tensor, targets: Tensor, loss: Loss, noise: Tensor, *_: Any
        ) -> Tensor:
            start, end = (
                FastUpdate.attack(eager, clean, targets, loss, noise.clone(), each, nullcontext)
                for each in (rates._replace(step_size=0), rates)
            )
            self_check.check_attack(self.attacked, end, start, clean)
            return self.attacked  # So that a flipped sign there is not held against the rest.

        inputs = eager.laid_out(batch.inputs)
        noise = noise_like(inputs, batch.seed)
        eager.attack = checked_attack  # type: ignore[method-assign, assignment]
        try:
            right = eager.step(inputs, batch.labels, [noise], rates, batch.seed)
        finally:
            del eager.attack  # A cycle, which would keep both copies on the GPU.
        self_check.check_loss(loss, right.item())
        self_check.check_update(self.module, expected, before=module)

    def train(self, module: nn.Sequential, batches: Iterable[Batch], recipe: RoundRecipe) -> float:
        """Train the module by replays, as `Update.run` would.

        The recipe may differ from the recorded one in its `Rates`.

        If it raises, `module` is as it was.
        """
        self._load(state := state_of(module), Rates.of(recipe))
        loss = fmean(map(self._replayed, batches))
        if not math.isfinite(self_check.norm(self.state)):
            raise Mismatch("its weights are not finite")
        torch._foreach_copy_(state, self.state)
        self.clients += 1
        return loss

    def _load(self, state: list[Tensor], rates: Rates) -> None:
        torch._foreach_copy_(self.state, state)
        self.update.optimiser.restart()
        for held, value in zip(self.rates, rates, strict=True):
            held.fill_(value)

    def _replayed(self, batch: Batch) -> float:
        self.features.copy_(batch.inputs)
        self.labels.copy_(batch.labels)
        if attacks := self.update.last_attack is not None:
            # Drawn outside the recording, so that it follows the client and not the graph.
            self.noise.copy_(noise_like(batch.inputs, batch.seed))
        self.readings.fill_(math.nan)  # Which a replay that does nothing leaves there.
        self._replay()
        loss, moved = map(float, self.readings.tolist())
        if not math.isfinite(loss):
            raise Mismatch("its replay gave no finite loss")
        if attacks and not moved > 0:
            raise Mismatch("its replay did not attack")
        return loss
