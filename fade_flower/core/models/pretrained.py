"""Putting pretrained weights into a model for other classes, and perhaps another image size."""

import hashlib
import math
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fade_flower.core.models.libraries import Weights
from fade_flower.errors import FadeError


@dataclass(frozen=True)
class Origin:
    """Says where the pretrained weights came from."""

    source: str
    sha256: str
    """This is the hash of the file, or of its shards one after the other."""

    @classmethod
    def of(cls, weights: Weights) -> Self:
        digest = hashlib.sha256()
        for path in weights.files:
            with path.open("rb") as file:
                hashlib.file_digest(file, lambda: digest)
        return cls(weights.source, digest.hexdigest())


def load_into(
    model: nn.Module, weights: Weights, classifier: list[str], size: tuple[int, ...]
) -> None:
    """Load the pretrained tensors into all modules but the `classifier`'s.

    `size` is the images' own.
    """
    taken = {}
    for name, own in model.state_dict().items():
        if name.rpartition(".")[0] in classifier:
            continue
        if (given := weights.tensors.get(name)) is None:
            if name.endswith("num_batches_tracked"):
                continue
            raise FadeError(f"model: {weights.source} has no {name}. {_ADVICE}")
        if given.shape != own.shape and given.ndim == 3 and "pos" in name.rpartition(".")[2]:
            given = _resampled(given, _patches(model, size))
        if given.shape != own.shape:
            raise FadeError(
                f"model: {name} is {tuple(given.shape)} in {weights.source}, but "
                f"{tuple(own.shape)} in the model. {_ADVICE}"
            )
        if not given.isfinite().all():
            raise FadeError(f"model: {name} is not finite in {weights.source}.")
        taken[name] = given
    model.load_state_dict(taken, strict=False)


_ADVICE = "Leave image-size and model-options as the weights need them, or set pretrained to false."


def _patches(model: nn.Module, size: tuple[int, ...]) -> list[int]:
    patch = next(each.stride for each in model.modules() if isinstance(each, nn.Conv2d))
    return [side // step for side, step in zip(size, patch, strict=True)]


def _resampled(positions: Tensor, patches: list[int]) -> Tensor:
    """Return positions for another grid of patches.

    Those of the class tokens come first, and stay.
    """
    side = math.isqrt(positions.shape[1])
    tokens, grid = positions.float().tensor_split([positions.shape[1] - side**2], dim=1)
    grid = F.interpolate(grid.mT.reshape(1, -1, side, side), patches, mode="bicubic")
    return torch.cat([tokens, grid.flatten(2).mT], dim=1)
