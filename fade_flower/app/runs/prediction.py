"""Classifying a user's images with a run's model."""

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from os import PathLike, fspath
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fade_flower.app.data.inputs import Inputs
from fade_flower.app.data.source import Shape
from fade_flower.app.runs.folder import RunFolder
from fade_flower.app.runs.kept_rounds import folder_at
from fade_flower.app.runs.trained import assembled, read_trained
from fade_flower.core.data.images import as_tensor
from fade_flower.core.evaluation.sizing import BATCH, shrinking
from fade_flower.core.file_names import printable
from fade_flower.errors import FadeError

log = logging.getLogger(__name__)

Name = str | PathLike[str]
BATCH_PIXELS = 2**19  # Ten images of 224 pixels.


class Prediction(NamedTuple):
    input: str
    label: str
    probability: float


class Given(ABC):
    """The inputs that a user names."""

    problems: list[str]
    """With those that cannot be read."""

    @abstractmethod
    def batches(self) -> Iterator[tuple[list[str], Tensor]]:
        """The names of some, and those as the model takes them."""


class GivenImages(Given):
    def __init__(self, given: Sequence[str], shape: Shape, decoder: str) -> None:
        self._inputs = Inputs(given, shape, decoder)
        self.problems = self._inputs.problems

    def batches(self) -> Iterator[tuple[list[str], Tensor]]:
        images, pixels = iter(self._inputs), math.prod(self._inputs.shape[1:])
        while batch := list(islice(images, min(BATCH, max(1, BATCH_PIXELS // pixels)))):
            stacked = np.stack([image.pixels for image in batch])
            yield [image.name for image in batch], as_tensor(stacked, torch.device("cpu"))


def predict(run_dir: Name, *inputs: Name | Iterable[Name]) -> list[Prediction]:
    """Classify each input, such as each image in a folder. Raises FadeError.

    Each prediction has the `input`, its likeliest class as `label`, and that class's `probability`.
    """
    groups = ([each] if isinstance(each, str | PathLike) else each for each in inputs)
    given = [fspath(name) for group in groups for name in group]
    return list(predictions(folder_at(run_dir), given))


def predictions(folder: RunFolder, given: Sequence[str]) -> Iterator[Prediction]:
    """The run is checked at once. What cannot be read is named after the last prediction."""
    settings = folder.read_settings()
    if not settings.traits.is_classifier:
        raise FadeError(
            f"{settings.strategy} trains an encoder, which names no classes. To train a "
            f"classifier on it, give {folder.path} as start-weights."
        )
    if note := folder.read_summary().get("model_note"):
        log.warning("%s", note)
    architecture, tensors = read_trained(folder)
    inputs: Given
    if settings.modality == "text":
        from fade_flower.app.runs.text_prediction import GivenTexts

        inputs = GivenTexts(given, settings, architecture, tensors)
    else:
        inputs = GivenImages(given, architecture.spec.shape, settings.decoder)
    return _classified(inputs, assembled(architecture, tensors), architecture.spec.classes)


def _classified(inputs: Given, model: nn.Module, classes: Sequence[str]) -> Iterator[Prediction]:
    for names, batch in inputs.batches():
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
