"""Whether a model's answer for an image depends on chance, or on the other images in its batch."""

from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fade_flower.core.data.samples import Samples
from fade_flower.core.evaluation.causes import Cause
from fade_flower.core.evaluation.sizing import shrinking
from fade_flower.core.seeds import seeded_torch

IMAGES, REPEATS = 4, 8
# In shares of the largest logit. Rounding changes with the size of a batch, but not in a repeat.
REPEAT_TOLERANCE, BATCH_TOLERANCE = 1e-6, 1e-4


def dependence(
    model: nn.Module, shape: Sequence[int], images: Samples | None = None
) -> list[Cause]:
    """Return what the model's answers depend on, beside the image itself.

    The model is in eval mode and on the CPU, which rounds too finely to raise a false alarm.

    It is shown made-up images, so it needs none of the run's. Chance hides any other cause.
    """
    with seeded_torch(0), torch.no_grad():
        pixels = _made_up(shape)
        if images:
            real = images.sample(IMAGES).inputs(torch.device("cpu"))
            pixels = torch.cat([pixels, real])
        return shrinking(partial(_causes, model, pixels), IMAGES)


def _made_up(shape: Sequence[int]) -> Tensor:
    """Return made-up images, from smooth and dark to grainy and bright."""
    channels, *size = shape
    patterns = (torch.rand(1, channels, 2 * 3**at, 2 * 3**at) for at in range(IMAGES))
    resized = torch.cat([F.interpolate(each, size, mode="bilinear") for each in patterns])
    return resized * torch.linspace(0.4, 1, IMAGES).view(-1, 1, 1, 1)


def _causes(model: nn.Module, pixels: Tensor, batch: int) -> list[Cause]:
    def answers(size: int) -> Tensor:
        return torch.cat([model(chunk) for chunk in torch.split(pixels, size)])

    def differs(other: Tensor, tolerance: float) -> bool:
        return bool((other - first).abs().max() > tolerance * first.abs().max())

    first = answers(batch)
    if any(differs(answers(batch), REPEAT_TOLERANCE) for _ in range(REPEATS)):
        return ["chance"]
    return ["batch"] if differs(answers(1), BATCH_TOLERANCE) else []
