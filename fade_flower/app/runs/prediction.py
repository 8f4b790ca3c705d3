"""Classifying a user's images with a run's model."""

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from os import PathLike, fspath
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import torch
from torch import Tensor, nn

from fade_flower.app.data.inputs import Inputs
from fade_flower.app.data.source import Shape
from fade_flower.app.runs.folder import RunFolder
from fade_flower.app.runs.kept_rounds import folder_at
from fade_flower.app.runs.published import PublishedModel
from fade_flower.app.runs.trained import assembled, read_trained
from fade_flower.core.data.images import as_tensor
from fade_flower.core.evaluation.sizing import BATCH, SHARE, halved_to, shrinking
from fade_flower.core.file_names import printable
from fade_flower.core.models.architecture import Architecture, Tensors
from fade_flower.core.options.budgets import size_text
from fade_flower.core.training.fast.kernels import with_quick_kernels
from fade_flower.core.training.fast.rewrites import ready_to_attack
from fade_flower.errors import FadeError
from fade_flower.federation.settings import Settings
from fade_flower.fleet.device.models import published_at

log = logging.getLogger(__name__)

Name = str | PathLike[str]
BATCH_PIXELS = 2**19  # Ten images of 224 pixels.
KERNEL_BYTES = 32 * 2**20  # Of torch's code, which the first batch maps into memory.


class Prediction(NamedTuple):
    input: str
    label: str
    probability: float


class Given(ABC):
    """Holds the inputs that a user names."""

    problems: list[str]
    """These say what is wrong with the files that cannot be read."""

    @abstractmethod
    def batches(self, most: int) -> Iterator[tuple[list[str], Tensor]]:
        """Yield the names of up to `most` at a time, and those as the model takes them."""


class GivenImages(Given):
    def __init__(self, given: Sequence[str], shape: Shape, decoder: str, threads: int) -> None:
        self._inputs = Inputs(given, shape, decoder, threads)
        self.problems = self._inputs.problems

    def batches(self, most: int) -> Iterator[tuple[list[str], Tensor]]:
        images, pixels = iter(self._inputs), math.prod(self._inputs.shape[1:])
        while batch := list(islice(images, min(most, max(1, BATCH_PIXELS // pixels)))):
            stacked = np.stack([image.pixels for image in batch])
            yield [image.name for image in batch], as_tensor(stacked, torch.device("cpu"))


def predict(run_dir: Name, *inputs: Name | Iterable[Name]) -> list[Prediction]:
    """Classify each input, such as each image in a folder. Raises FadeError.

    `run_dir` may also be a device's folder, or that of its published model.
    Each prediction has the `input`, its likeliest class as `label`, and that class's `probability`.
    """
    groups = ([each] if isinstance(each, str | PathLike) else each for each in inputs)
    given = [fspath(name) for group in groups for name in group]
    return list(predictions(run_dir, given))


def predictions(
    path: Name, given: Sequence[str], server_round: int | None = None
) -> Iterator[Prediction]:
    """Return the predictions of a run's model for these inputs.

    The model is checked at once. What cannot be read is named after the last prediction.
    """
    if on_device := published_at(Path(path).expanduser()):
        if server_round:
            raise FadeError(f"--round: {path} is not a run, and has only its published model.")
        return _with_published(*on_device, given)
    settings = classifier_settings(folder := folder_at(path, server_round))
    if note := folder.read_summary().get("model_note"):
        log.warning("%s", note)
    architecture, tensors = read_trained(folder)
    inputs = given_to(architecture, tensors, settings, given, torch.get_num_threads())
    model = assembled(architecture, tensors, shared=tensors)
    model = with_quick_kernels(ready_to_attack(model))  # It copies only convolutions' weights.
    return _classified(inputs, model, architecture.spec.classes, BATCH)


def classifier_settings(folder: RunFolder) -> Settings:
    if not (settings := folder.read_settings()).traits.is_classifier:
        raise FadeError(
            f"{settings.strategy} trains an encoder, which names no classes. To train a "
            f"classifier on it, give {folder.path} as start-weights."
        )
    return settings


def given_to(
    architecture: Architecture,
    tensors: Tensors,
    settings: Settings,
    given: Sequence[str],
    threads: int = 1,
) -> Given:
    if settings.modality == "text":
        from fade_flower.app.runs.text_prediction import GivenTexts

        return GivenTexts(given, settings, architecture, tensors)
    return GivenImages(given, architecture.spec.shape, settings.decoder, threads)


def _with_published(folder: Path, limit: int, given: Sequence[str]) -> Iterator[Prediction]:
    """Classify in batches that keep this process within `limit` bytes."""
    published = PublishedModel.read(folder)
    architecture, description = published.architecture, published.description
    if description.note:
        log.warning("%s", description.note)
    model = published.model()
    inputs = given_to(architecture, published.tensors, published.settings, given)
    held = psutil.Process().memory_info().rss + KERNEL_BYTES
    held += max(layer.bytes for layer in architecture.layers)
    if (least := held + description.example_bytes) > limit:
        words = "The model may take %s even for one input at a time, above the limit of %s"
        log.warning(words, size_text(least), size_text(limit))
    most = halved_to(int(SHARE * (limit - held)) // description.example_bytes)
    return _classified(inputs, model, description.classes, most)


def _classified(
    inputs: Given, model: nn.Module, classes: Sequence[str], most: int
) -> Iterator[Prediction]:
    for names, batch in inputs.batches(most):
        best = _logits(model, batch).softmax(dim=1).max(dim=1)
        for name, probability, place in zip(names, *map(Tensor.tolist, best), strict=True):
            if math.isnan(probability):
                inputs.problems.append(f"{name}: the model's logits for it are not finite")
            else:
                yield Prediction(name, classes[place], probability)
    if inputs.problems:
        lines = "".join(f"\n  {printable(problem)}" for problem in inputs.problems)
        raise FadeError(f"Cannot classify {len(inputs.problems):,} of the inputs:{lines}")


@torch.no_grad()
def _logits(model: nn.Module, batch: Tensor) -> Tensor:
    return shrinking(lambda size: torch.cat([*map(model, torch.split(batch, size))]), len(batch))
