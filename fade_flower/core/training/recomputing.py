"""A layer that keeps only its input, and runs again in the backward pass (Chen et al., 2016).

torch's own `checkpoint` would import its compiler, and move BatchNorm's statistics twice.
"""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from fade_flower.core.seeds import generator_of, seeded_torch
from fade_flower.core.training.memory_plan import MemoryPlan


class Recomputed(nn.Module):
    """Runs a layer again in the backward pass.

    Its weights' gradients go straight to their `grad`, so `autograd.grad` cannot get them.
    """

    def __init__(self, layer: nn.Module, *, in_eval: bool) -> None:
        super().__init__()
        self.layer, self.training, self.in_eval = layer, layer.training, in_eval

    def forward(self, inputs: Tensor) -> Tensor:
        weights = [each for each in self.layer.parameters() if each.requires_grad]
        has_graph = torch.is_grad_enabled() and (inputs.requires_grad or weights)
        if has_graph and (self.training or self.in_eval):
            return cast(Tensor, _Again.apply(self.layer, inputs, *weights))
        return cast(Tensor, self.layer(inputs))


def recomputing(layers: Iterable[nn.Module], plan: MemoryPlan, first: int = 0) -> list[nn.Module]:
    """Return the layers, of which those that the plan recomputes are wrapped.

    `first` is the place of the first of them in the model.
    """
    return [
        Recomputed(layer, in_eval=plan.recomputes_attack) if at < plan.recomputed else layer
        for at, layer in enumerate(layers, first)
    ]


def _state_of(layer: nn.Module) -> list[Tensor]:
    """Return the buffers that a forward pass may change."""
    return [b for each in layer.modules() if each.training for b in each.buffers(recurse=False)]


def _copy(targets: list[Tensor], values: list[Tensor]) -> None:
    for target, value in zip(targets, values, strict=True):
        target.copy_(value)


@contextmanager
def _drawing_again(state: Tensor | None, device: torch.device) -> Iterator[None]:
    """Draw from an earlier state of the generator, so that dropout drops what it did."""
    with nullcontext() if state is None else seeded_torch(0, device):
        if state is not None:
            generator_of(device).set_state(state)
        yield


def current_autocast(device: torch.device) -> AbstractContextManager[Any]:
    """Return autocast as it is now, to compute again with it: a backward pass runs without."""
    if not (
        torch.amp.is_autocast_available(kind := device.type) and torch.is_autocast_enabled(kind)
    ):
        return nullcontext()
    return torch.autocast(kind, torch.get_autocast_dtype(kind), cache_enabled=False)


class FirstRun:
    """Notes a layer's state before it runs, so that it can run again in just the same way."""

    def __init__(self, layer: nn.Module, device: torch.device) -> None:
        self.layer, self.device = layer, device
        self.draws = generator_of(device).get_state() if layer.training else None
        self.before = [each.clone() for each in _state_of(layer)]

    @contextmanager
    def again(self) -> Iterator[None]:
        """Set the layer up as it was for its first run.

        Afterwards, running statistics are as they were.
        """
        after = [each.clone() for each in _state_of(self.layer)]
        _copy(_state_of(self.layer), self.before)
        with _drawing_again(self.draws, self.device):
            yield
        _copy(_state_of(self.layer), after)


class _Again(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layer: nn.Module, inputs: Tensor, *weights: Tensor) -> Tensor:
        ctx.layer, ctx.autocast = layer, current_autocast(inputs.device)
        ctx.first_run = FirstRun(layer, inputs.device)
        ctx.save_for_backward(inputs)
        outputs: Tensor = layer(inputs.clone())  # A layer may overwrite its input.
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors[0].detach().requires_grad_(ctx.needs_input_grad[1])
        with ctx.first_run.again():
            with ctx.autocast, torch.enable_grad():
                edge = way_back(ctx.layer(inputs.clone()))
            torch.autograd.backward([edge], gradients)
        return None, inputs.grad, *[None] * (len(ctx.needs_input_grad) - 2)


def way_back(outputs: Tensor) -> GradientEdge:
    """Return where a backward pass can start, without keeping the outputs themselves."""
    # At an alias, since in torch 2.7 an edge does not keep the node of an autograd.Function alive.
    return get_gradient_edge(outputs[...])
