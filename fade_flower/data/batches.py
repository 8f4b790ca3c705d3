"""A client's batches in one round."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray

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
            pixels = crop_and_flip(images.pixels(), rng) if augment else images.pixels()
            labels = torch.from_numpy(images.labels).to(device)
            yield Batch(as_tensor(pixels, device), labels, draw_seed(rng))


def crop_and_flip(pixels: NDArray[np.uint8], rng: Generator) -> NDArray[np.uint8]:
    """Shift each image by up to an eighth of its side (4 pixels for CIFAR), and mirror half."""
    count, height, width, _ = pixels.shape
    margin = min(height, width) // 8
    padded = np.pad(pixels, ((0, 0), (margin, margin), (margin, margin), (0, 0)))
    corners = rng.integers(2 * margin + 1, size=(count, 2))
    directions = rng.choice([1, -1], count)
    return np.stack(
        [
            image[top : top + height, left : left + width][:, ::direction]
            for image, (top, left), direction in zip(padded, corners, directions, strict=True)
        ]
    )
