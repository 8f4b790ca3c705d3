"""Checking a model's running statistics against the settings that treat them specially."""

import logging

import torch

from fade_flower.core.models.architecture import Architecture, Tensors
from fade_flower.core.models.backbones import SHIPPED
from fade_flower.core.seeds import seeded_torch
from fade_flower.errors import FadeError

log = logging.getLogger(__name__)


def input_statistics(architecture: Architecture) -> list[str]:
    """Return the names of the buffers in which training leaves a trace of the images."""
    layers = architecture.layers
    buffers = [name for layer in layers for name in sorted(layer.buffers)]
    if architecture.model in SHIPPED or architecture.backbone.library or not buffers:
        return [name for layer in layers for name in sorted(layer.statistics)]

    @torch.no_grad()
    def after_training_on(brightness: float) -> Tensors:
        with seeded_torch(0):
            model = architecture.build()
            model(brightness * torch.rand(2, *architecture.spec.shape))
        return {name: model.state_dict()[name] for name in buffers}

    dark, bright = after_training_on(0.5), after_training_on(1)
    return [name for name in buffers if not dark[name].equal(bright[name])]


def check_no_statistics(architecture: Architecture) -> None:
    """Refuse a model with running statistics, which differential privacy would not cover."""
    norms = [name for layer in architecture.layers for name in sorted(layer.norms)]
    for name in norms or input_statistics(architecture):
        raise FadeError(
            "norm: BatchNorm's statistics, and any like them, would go round the noise of "
            f"differential privacy. This model has some in {name.rpartition('.')[0]}. Set norm "
            "to 'group', start from pretrained weights, or choose a model with GroupNorm or "
            "LayerNorm."
        )


def check_measurable(architecture: Architecture, sharing: str) -> None:
    """Refuse statistics that clients cannot measure, under a `norm-sharing` that has them do so."""
    known = {name for layer in architecture.layers for name in layer.norms}
    for name in sorted(set(input_statistics(architecture)) - known):
        raise FadeError(
            f"norm-sharing: {sharing!r} cannot measure the running statistics in {name}. Give "
            "that layer BatchNorm's running_mean, running_var and momentum, or choose 'mean'."
        )
    if not known and sharing != "measured":
        log.warning(
            "%s has no BatchNorm or other running statistics, so under norm-sharing = %r the "
            "clients keep nothing of their own",
            *(architecture.model, sharing),
        )
