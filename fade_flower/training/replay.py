"""A local step that is recorded once, and then replayed for any client with the same kind of job.

On a GPU the recording is a CUDA graph, which spares a thousand launches of kernels in each step.
Nothing here is particular to CUDA, so tests record on a CPU.
"""

import copy
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from statistics import fmean
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fade_flower.data.batches import Batch
from fade_flower.seeds import generator_of, seeded_torch
from fade_flower.training.pgd import Stride, noise_like
from fade_flower.training.recipe import Recipe
from fade_flower.training.tactics import Tactics
from fade_flower.training.update import Update

Step = Callable[[], None]
Record = Callable[[Step], Step]
"""Runs a step a few times, and returns what repeats its work on the same buffers."""

WAITS_FOR_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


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


def _call(model: nn.Module, inputs: Tensor) -> Tensor:
    logits: Tensor = model(inputs)
    return logits


def _many_variants() -> AbstractContextManager[None]:
    """All kinds of module go through one function, which torch would compile only 8 times."""
    from torch._dynamo import config  # Slow to import.

    return cast(AbstractContextManager[None], config.patch(recompile_limit=256))


class _Compiled(nn.Module):
    """Compiles a function of the model, so that each step's fresh copy finds the same code."""

    def __init__(self, model: nn.Module, compiled_call: Callable[[nn.Module, Tensor], Tensor]):
        super().__init__()
        self.model, self.compiled_call = model, compiled_call

    def forward(self, inputs: Tensor) -> Tensor:
        return self.compiled_call(self.model, inputs)


class _CompilingUpdate(Update):
    compiled_call: Callable[[nn.Module, Tensor], Tensor] | None = None

    def target(self) -> nn.Module:
        model = super().target()
        return _Compiled(model, self.compiled_call) if self.compiled_call else model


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
        self.update = _CompilingUpdate(copy.deepcopy(module), recipe, tactics, bfloat16=bfloat16)
        self.features = self.update.laid_out(batch.inputs).clone()
        self.labels, self.noise = batch.labels.clone(), torch.zeros_like(self.features)
        self.radius, self.step_size, self.rate, self.loss = (
            self.features.new_zeros(()) for _ in range(4)
        )

    def _step(self) -> None:
        update, attacked = self.update, self.features
        if update.recipe.attack.radius:
            stride = Stride(self.radius, self.step_size)
            attacked = update.attack(self.features, self.labels, self.noise, stride)
        self.loss.copy_(update.learn(self.features, attacked, self.labels, self.rate, seed=None))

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

    def record(self, record: Record, *, compiler: str | None) -> None:
        """`compiler` is a backend of `torch.compile`."""
        self.update.compiled_call = (
            torch.compile(_call, backend=compiler, dynamic=False) if compiler else None
        )
        with _many_variants() if compiler else nullcontext():
            self._replay = record(self._step)

    def train(self, module: nn.Sequential, batches: Iterable[Batch], recipe: Recipe) -> float:
        """As `fast_update`. The recipe may differ from the recorded one in its rate and stride."""
        self.update.module.load_state_dict(module.state_dict())
        self.update.optimiser.restart()
        self.radius.fill_(recipe.attack.radius)
        self.step_size.fill_(recipe.attack.step_size)
        self.rate.fill_(recipe.learning_rate)
        losses = []
        for features, labels, seed in batches:
            self.features.copy_(features)
            self.labels.copy_(labels)
            # Drawn outside the recording, so that it follows the client and not the slot.
            self.noise.copy_(noise_like(features, seed))
            self._replay()
            losses.append(self.loss.item())
        module.load_state_dict(self.update.module.state_dict())
        return fmean(losses)
