"""The shape and range of the features at every cut."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from fade_flower.core.models.architecture import META, Architecture, Part
from fade_flower.core.models.own import cannot_cut
from fade_flower.core.partition.shapes import described
from fade_flower.core.partition.tracing import Trace
from fade_flower.core.training.attacks import PIXELS, UNBOUNDED, Bounds
from fade_flower.errors import FadeError


@dataclass(frozen=True)
class Features:
    shape: tuple[int, ...]
    """This is one sample's shape."""
    bounds: Bounds
    work: Hashable = field(default=None, compare=False)
    """This stands for the work of the layer that gives them. Layers with equal work, such as a
    ViT's, cost the same."""


class _Listing(Trace):  # type: ignore[no-untyped-call]
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Hashable] = []

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        self.calls.append((func, described((args, *(kwargs or {}).items()))))
        return super().__torch_dispatch__(func, types, args, kwargs)


def trace_features(architecture: Architecture) -> list[Features]:
    """Return what enters each layer, and last the logits. Refuse a model that is no plain chain."""
    model, spec = architecture.model, architecture.spec
    found = [
        Features(architecture.input_shape, PIXELS if architecture.has_plain_inputs else UNBOUNDED)
    ]
    for layer in architecture.layers:
        try:
            _after(layer, found[-1], batch=1)
            in_training = _after(layer, found[-1], batch=2, training=True)
            in_eval = _after(layer, found[-1], batch=3)
            found.append(replace(in_eval, work=(in_eval.work, in_training.work, _kinds(layer))))
        except Exception as error:
            reason = str(error).strip().partition("\n")[0].rstrip(".")
            given = "x".join(map(str, found[-1].shape))
            raise cannot_cut(
                model, f"layer {layer.name} fails on {given} inputs: {reason}"
            ) from None
    if found[-1].shape != (classes := len(spec.classes),):
        raise FadeError(
            f"model: {model} gives outputs of shape {found[-1].shape}, but the data has {classes} "
            "classes. Let its function take `classes`, and end in that many logits."
        )
    return found


def _after(layer: Part, features: Features, batch: int, *, training: bool = False) -> Features:
    inputs = torch.empty(batch, *features.shape, device=META)
    model = layer.traceable().train(training)
    with _Listing() as trace, torch.no_grad():
        trace.bounds[inputs.untyped_storage()] = features.bounds
        outputs = model(inputs)
    if not isinstance(outputs, torch.Tensor):
        raise TypeError(f"it gives a {type(outputs).__name__}, not one tensor")
    if outputs.ndim < 2 or len(outputs) != batch:
        raise TypeError("its output does not have the batch as the first of its dimensions")
    if inputs._version:
        raise TypeError("it overwrites its input. Remove inplace=True from its first step")
    return Features(tuple(outputs.shape[1:]), trace.bounds_of(outputs), tuple(trace.calls))


def _kinds(layer: Part) -> Hashable:
    """Return what the fast paths and the gradients go by in a layer, and operators do not show."""
    modules = [type(each) for each in layer.skeleton.modules() if type(each) is not nn.Module]
    return *modules, *(weights.requires_grad for weights in layer.skeleton.parameters())
