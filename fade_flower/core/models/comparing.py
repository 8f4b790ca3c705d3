"""Holding a cut model to the model that it was cut from."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fade_flower.core.models.graph import Graph
from fade_flower.core.models.program import tensors_in
from fade_flower.core.models.recording import CannotCut, Forward
from fade_flower.core.seeds import seeded_torch

IMAGES = 2


class _OnlyValues(TorchFunctionMode):
    """Refuses meta tensors. As an index, torch takes one in silence, and gives arbitrary values."""

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if any(tensor.is_meta for tensor in tensors_in((args, kwargs))):
            raise CannotCut(
                "it keeps a tensor from an earlier call in a cache that all its copies share. "
                "Keep the tensor in a buffer, or make its device a part of the cache's key"
            )
        return func(*args, **(kwargs or {}))


def check_caches(model: nn.Module, shape: tuple[int, ...]) -> None:
    """Refuse a model for which tracing has cached a tensor without values."""
    try:
        with _OnlyValues():
            _observed(model.eval(), nn.Module.__call__, torch.zeros(IMAGES, *shape), model)
    except CannotCut:
        raise
    except Exception:  # As of a layer that needs a GPU.
        pass
    model.train()


def compare(model: nn.Module, forward: Forward, graph: Graph, shape: tuple[int, ...]) -> None:
    """Check in both modes that the cut model computes what the model does.

    The two share their modules, whose buffers are left as they were.
    """
    pixels = torch.rand(IMAGES, *shape, generator=torch.Generator().manual_seed(0))
    for mode, training in (("in eval mode", False), ("in training", True)):
        with _OnlyValues():
            theirs = _observed(model.train(training), forward, pixels, model)
        try:
            ours = _observed(graph.train(training), Graph.__call__, pixels, model)
        except Exception as error:
            raise CannotCut(f"once cut, it fails {mode} on {IMAGES} images: {error}") from None
        for place in (place for place in ours if place in theirs):
            if not _are_close(ours[place], theirs[place]):
                raise CannotCut(
                    f"once cut, it differs {mode} at {place}. Between its modules, its forward "
                    "may use the batch's size only as a factor, and must keep no state"
                )


def _observed(
    module: nn.Module, forward: Forward, pixels: Tensor, model: nn.Module
) -> dict[str, Tensor]:
    """Return a sample of what first enters each module, in order, and the logits and buffers."""
    seen: dict[str, Tensor] = {}
    paths = {each: path for path, each in model.named_modules() if path}

    def note(called: nn.Module, inputs: object) -> None:
        for tensor in tensors_in(inputs)[:1]:
            seen.setdefault(f"the input of {paths[called]}", tensor.flatten()[::97].clone())

    # Those without tensors may be called in many places, or not at all.
    hooks = [each.register_forward_pre_hook(note) for each in paths if each._parameters]
    before = [(each, dict(each._buffers)) for each in module.modules()]
    for each, buffers in before:
        each._buffers |= {name: b.clone() for name, b in buffers.items() if b is not None}
    try:
        with torch.no_grad(), seeded_torch(0):
            seen["the logits"] = forward(module, pixels.clone())
        return seen | dict(module.named_buffers())
    finally:
        for hook in hooks:
            hook.remove()
        for each, buffers in before:
            each._buffers |= buffers


def _are_close(ours: Tensor, theirs: Tensor) -> bool:
    return ours.shape == theirs.shape and ours.allclose(theirs, 1e-4, 1e-6, equal_nan=True)
