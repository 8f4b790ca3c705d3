"""The shape and range of the features at every cut."""

import copy
from dataclasses import dataclass

import torch

from fade_flower.models.architecture import META, Architecture
from fade_flower.partition.tracing import Bounds, Trace


@dataclass(frozen=True)
class Features:
    shape: tuple[int, ...]
    """Of one sample."""
    bounds: Bounds


def trace_features(architecture: Architecture) -> list[Features]:
    """What enters each layer, and last the logits."""
    found = [Features(architecture.spec.shape, (0.0, 1.0))]
    for layer in architecture.layers:
        inputs = torch.empty(2, *found[-1].shape, device=META)
        model = copy.deepcopy(layer.skeleton).eval()
        with Trace() as trace, torch.no_grad():
            trace.bounds[inputs.untyped_storage()] = found[-1].bounds
            outputs = model(inputs)
        found.append(Features(tuple(outputs.shape[1:]), trace.bounds_of(outputs)))
    return found
