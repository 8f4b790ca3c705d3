"""A client's batches in one round."""

import math
from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.random import Generator

from fade_flower.core.data.datasets import TO_MODEL, checked_pixels
from fade_flower.core.data.samples import Rows, Samples
from fade_flower.core.options.own_code import import_own, with_place
from fade_flower.core.seeds import draw_seed, seeded_libraries, seeded_torch
from fade_flower.errors import FadeError


class Piece(NamedTuple):
    """Says which part of a step's batch some samples are."""

    place: int = 0
    share: float = 1
    is_last: bool = True


ALL = Piece()


class Batch(NamedTuple):
    inputs: torch.Tensor
    labels: torch.Tensor
    seed: int
    """It seeds all that is random in this step: the attack's start, and dropout."""
    piece: Piece = ALL


def batches(
    shard: Samples,
    size: int,
    rng: Generator,
    *,
    augment: bool | str,
    device: torch.device,
    steps: int | None = None,
    micro_batch: int = 0,
) -> Iterator[Batch]:
    """Yield batches from reshuffled passes over the shard, whole or in pieces of `micro_batch`.

    A pass drops its remainder and a lone image is doubled, so BatchNorm never sees a batch of one.
    """
    for chosen in islice(_rows(len(shard), size, rng), steps):
        count = math.ceil(len(chosen) / micro_batch) if micro_batch else 1
        change = partial(crop_and_flip, rng=rng) if augment is True else None
        pieces, seed = shard[chosen].pieces(count, device, change), draw_seed(rng)
        for place, (own, truth) in enumerate(pieces):
            piece = Piece(place, len(own) / len(chosen), place + 1 == count)
            if len(own) == 1 < micro_batch:
                own, truth = torch.cat([own, own]), torch.cat([truth, truth])
            if isinstance(augment, str):
                yield Batch(
                    augmented(augment, shard.as_inputs(own), seed + place + 1), truth, seed, piece
                )
            else:
                yield Batch(shard.as_inputs(own), truth, seed, piece)
        del pieces, own


def _rows(count: int, size: int, rng: Generator) -> Iterator[Rows]:
    pool = np.arange(max(2, count)) % count
    size = min(size, len(pool))
    while True:
        yield from rng.permutation(pool)[: len(pool) // size * size].reshape(-1, size)


def augmented(name: str, images: torch.Tensor, seed: int) -> torch.Tensor:
    """Return what the user's function makes of these images. Its draws follow the seed."""
    function = import_own("augment", name, "function")
    try:
        with seeded_libraries(seed), seeded_torch(seed, images.device), torch.no_grad():
            changed = function(images)
    except Exception as error:
        reason = with_place(error, name.partition(":")[0])
        raise FadeError(f"augment: {name} fails on a batch: {reason}") from None
    if not (isinstance(changed, torch.Tensor) and changed.shape == images.shape):
        raise FadeError(f"augment: {name} must return a tensor of the shape {tuple(images.shape)}.")
    return checked_pixels(images.copy_(changed.clone()), f"Clamp its result. {TO_MODEL}", "augment")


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
