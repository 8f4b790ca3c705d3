"""A client's batches in one round."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.random import Generator

from fade_flower.data.images import Images, as_tensor
from fade_flower.seeds import draw_seed


class Batch(NamedTuple):
    inputs: torch.Tensor
    labels: torch.Tensor
    seed: int
    """For all that is random in this step: the attack's start, and dropout."""


def batches(
    shard: Images, size: int, rng: Generator, *, augment: bool, device: torch.device
) -> Iterator[Batch]:
    """Reshuffled passes over the shard, without end.

    A pass drops its remainder and a lone image is doubled, so BatchNorm never sees a batch of one.
    """
    pool = np.arange(max(2, len(shard))) % len(shard)
    size = min(size, len(pool))
    while True:
        for chosen in rng.permutation(pool)[: len(pool) // size * size].reshape(-1, size):
            images = shard[chosen]
            pixels = images.pixels_on(device)
            pixels = crop_and_flip(pixels, rng) if augment else pixels
            labels = torch.from_numpy(images.labels).to(device)
            yield Batch(as_tensor(pixels, device), labels, draw_seed(rng))


def crop_and_flip(pixels: torch.Tensor, rng: Generator) -> torch.Tensor:
    """Shift each image by up to an eighth of its side (4 pixels for CIFAR), and mirror half."""
    count, height, width, _ = pixels.shape
    margin = min(height, width) // 8
    padded = F.pad(pixels, (0, 0, margin, margin, margin, margin))
    corners = rng.integers(2 * margin + 1, size=(count, 2))
    is_mirrored = rng.choice([False, True], (count, 1))
    rows = corners[:, :1] + np.arange(height)
    columns = corners[:, 1:] + np.where(is_mirrored, np.arange(width)[::-1], np.arange(width))
    places = np.arange(count)[:, None, None], rows[:, :, None], columns[:, None]
    return padded[tuple(torch.from_numpy(each).to(pixels.device) for each in places)]
