"""A user's model, cut into layers."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from weakref import WeakSet

import torch
from torch import Tensor, nn

from fade_flower.core.data.samples import DataSpec
from fade_flower.core.models.architecture import Architecture, Tensors
from fade_flower.core.models.backbones import Choices
from fade_flower.core.models.blueprint import logits_in
from fade_flower.core.seeds import seeded_torch
from fade_flower.errors import FadeError

CPU = torch.device("cpu")
NORMALISED = WeakSet[nn.Module]()
"""The models that were last cut with a mean and std."""


class Layers:
    """Holds a model that `cut` has divided into layers. It shares the model's weights.

    `model` is the model itself, and `names` lists its layers. `rounds` counts the rounds that
    `train` has taken, and `state` holds its other tensors: those of heads, and of a method.
    """

    def __init__(self, model: nn.Module, architecture: Architecture) -> None:
        self.model, self.architecture = model, architecture
        self.names = tuple(layer.name for layer in architecture.layers)
        self.rounds, self.state = 0, Tensors()

    def __repr__(self) -> str:
        return f"Layers({self.architecture.model}: {', '.join(self.names)})"

    def with_heads(self, kind: str) -> Architecture:
        """Return the architecture whose heads are of this kind."""
        own, choices = self.architecture, replace(self.architecture.choices, head=kind)
        if choices == own.choices:
            return own
        return Architecture(own.model, own.spec, own.norm, choices=choices, blueprint=own.blueprint)


def cut(
    model: nn.Module,
    example: Tensor,
    *,
    mean: float | Sequence[float] = (),
    std: float | Sequence[float] = (),
) -> Layers:
    """Divide a model into layers, at the places where only one activation is live.

    - `model` is any classifier. It is not changed. Weights without `requires_grad` stay frozen,
      and so do the statistics of a BatchNorm that has only such weights.
    - `example` is a batch of its inputs, of which only the shape counts.
    - `mean` and `std` have a number, or one for each channel, if the model expects normalised
      images. The layers then normalise them, and all datasets give pixels in [0, 1].
    """
    if not isinstance(model, nn.Module):
        raise FadeError(f"model: a {type(model).__name__} is no nn.Module.")
    if not (isinstance(example, Tensor) and example.ndim > 1):
        raise FadeError("example: give a batch of inputs, such as torch.rand(1, 3, 32, 32).")
    mean, std = (_per_channel(each, example.shape[1]) for each in (mean, std))
    if len(mean) != len(std) or not all(each > 0 for each in std):
        raise FadeError("mean and std: give both, with a number for each channel and std above 0.")
    shape = (len(mean) or example.shape[1], *example.shape[2:])
    spec = replace(spec_of(model, shape), shape=tuple(example.shape[1:]))
    if not any(weights.requires_grad for weights in model.parameters()):
        raise FadeError("model: it has no weights to train.")
    choices = Choices(create=partial(twin_of, model), mean=mean, std=std)
    architecture = Architecture(type(model).__name__, spec, "batch", choices=choices)
    with seeded_torch(0):
        architecture.build()  # This checks that the layers compute what the model does.
    (NORMALISED.add if mean else NORMALISED.discard)(model)
    return Layers(model, architecture)


def _per_channel(given: float | Sequence[float], channels: int) -> tuple[float, ...]:
    values = torch.as_tensor(given, dtype=torch.float64).flatten().tolist()
    return tuple(values * channels if len(values) == 1 else values)


def spec_of(model: nn.Module, shape: tuple[int, ...]) -> DataSpec:
    """Run the model once, to count its classes."""
    for name, weights in model.named_parameters():
        if nn.parameter.is_lazy(weights):
            raise FadeError(f"model: {name} has no shape yet. Run the model on a batch first.")
        if weights.is_floating_point() and weights.dtype != torch.get_default_dtype():
            raise FadeError(f"model: {name} is of {weights.dtype}. Give model.float().")
    twin, inputs = twin_of(model), torch.zeros(2, *shape)
    try:
        with seeded_torch(0), torch.no_grad():
            logits = logits_in(twin.eval()(inputs))
    except Exception as error:
        raise FadeError(f"model: it fails on a batch of {tuple(inputs.shape)}: {error}") from error
    if logits.ndim != 2 or logits.shape[1] < 2:
        raise FadeError(
            f"model: for 2 inputs it gives {tuple(logits.shape)}, and not a row of two or more "
            "logits for each."
        )
    return DataSpec(shape, tuple(map(str, range(logits.shape[1]))))


def twin_of(model: nn.Module) -> nn.Module:
    """Return a copy of the model on the CPU, which shares its weights where that is safe."""
    # Such a module may write to its weights when its mode changes, as LoRA's layers do.
    switching = (each for each in model.modules() if type(each).train is not nn.Module.train)
    written = {id(weights) for module in switching for weights in module.parameters()}
    shared: dict[int, object] = {id(b): b.detach().to(CPU, copy=True) for b in model.buffers()}
    for weights in model.parameters():
        values = weights.detach().to(CPU, copy=id(weights) in written)
        shared[id(weights)] = nn.Parameter(values, weights.requires_grad)
    try:
        return copy.deepcopy(model, shared)
    except Exception as error:
        raise FadeError(f"model: copy.deepcopy fails on it: {error}") from error
