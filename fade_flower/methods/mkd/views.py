"""Random views of images, made a batch at a time on tensors."""

from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from numpy.random import Generator
from torch import Tensor

from fade_flower.core.data.batches import batches
from fade_flower.core.data.samples import Samples

LEAST_AREA, MOST_STRETCH = 0.4, 4 / 3
JITTER, CHANCE_OF_JITTER, CHANCE_OF_GREY = 0.4, 0.8, 0.2


def view_pairs(
    images: Samples, size: int, rng: Generator, device: torch.device
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield two views of each batch, without end."""
    for batch in batches(images, size, rng, augment=False, device=device):
        yield view(batch.inputs, rng), view(batch.inputs, rng)


def view(pixels: Tensor, rng: Generator) -> Tensor:
    return _recoloured(_cropped(pixels, rng), rng)


def _cropped(pixels: Tensor, rng: Generator) -> Tensor:
    """Return a part of each image, scaled up to the whole, and mirrored for half of them."""
    count = len(pixels)
    area, stretch = rng.uniform(LEAST_AREA, 1, count), MOST_STRETCH ** rng.uniform(-1, 1, count)
    sides = np.sqrt(np.stack([area * stretch, area / stretch], axis=1)).clip(max=1)
    maps = np.zeros((count, 2, 3))
    maps[:, :, 2] = (1 - sides) * rng.uniform(-1, 1, (count, 2))
    maps[:, 0, 0], maps[:, 1, 1] = sides[:, 0] * rng.choice([-1, 1], count), sides[:, 1]
    grid = F.affine_grid(pixels.new_tensor(maps), list(pixels.shape), align_corners=False)
    return F.grid_sample(pixels, grid, padding_mode="border", align_corners=False)


def _recoloured(pixels: Tensor, rng: Generator) -> Tensor:
    """Change brightness, contrast and saturation, and tint the channels in place of the hue."""
    count, channels = pixels.shape[:2]
    strength = JITTER * (rng.random((count, 1)) < CHANCE_OF_JITTER)
    brightness, contrast, saturation = 1 + strength * rng.uniform(-1, 1, (3, count, 1))
    tint = 1 + strength / 2 * rng.uniform(-1, 1, (count, channels)) * (channels > 1)
    saturation *= rng.random((count, 1)) >= CHANCE_OF_GREY

    def factor(values: np.ndarray) -> Tensor:
        return pixels.new_tensor(values)[..., None, None]

    pixels = pixels * factor(brightness * tint)
    pixels = pixels.mean(dim=(1, 2, 3), keepdim=True).lerp(pixels, factor(contrast))
    return pixels.mean(dim=1, keepdim=True).lerp(pixels, factor(saturation)).clamp_(0, 1)
