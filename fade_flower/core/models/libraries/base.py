"""What every library of models offers, and how its failures and its logs are handled."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from pydantic import JsonValue
from torch import Tensor, nn

from fade_flower.core.data.samples import DataSpec
from fade_flower.errors import FadeError, did_you_mean, missing_extra

Config = dict[str, Any]
MOST_QUOTED = 500


@dataclass(frozen=True)
class Description:
    config: dict[str, JsonValue]
    """What the library makes the model from."""
    mean: tuple[float, ...] = ()
    """This is the mean of the pixels that it expects, and is empty if it takes them as they are."""
    std: tuple[float, ...] = ()
    is_bgr: bool = False
    """It takes the channels in reverse, and `mean` and `std` are in that order."""


class Weights(NamedTuple):
    tensors: dict[str, Tensor]
    source: str
    files: list[Path]


class Library(ABC):
    package: ClassVar[str]
    decided: ClassVar[tuple[str, ...]]
    """Options that the settings decide."""
    forbidden: ClassVar[tuple[str, ...]]
    """Options that no config may pass on, such as those that would read files or code."""

    def __init__(self, name: str, options: Config) -> None:
        if find_spec(self.package) is None:
            raise missing_extra(f"A model from {self.package}", self.package)
        for key in options.keys() & {*self.decided, *self.forbidden}:
            raise FadeError(f"model-options: {key} is not yours to set.")
        self.name, self.options = name, options

    @abstractmethod
    def image_size(self) -> tuple[int, int]:
        """Return the height and width that the model was trained on."""

    @abstractmethod
    def describe(self, spec: DataSpec) -> Description: ...

    @abstractmethod
    def create(self, config: Config) -> nn.Module:
        """Create the model with fresh weights."""

    @abstractmethod
    def weights(self, config: Config) -> Weights:
        """Return the pretrained weights, under the names that `create` gives them."""

    def created(self, config: Config) -> nn.Module:
        """Call `create`, and raise FadeError if it fails, as wrong options can make it do in any
        way.
        """
        with failing_as(f"{self.package} cannot make {self.name}", "Check model-options."):
            return self.create(config)

    def read_weights(self, config: Config) -> Weights:
        """Call `weights`, and raise FadeError if it fails, as a damaged file can make it do in any
        way.
        """
        with failing_as(f"cannot read the weights of {self.name}"):
            return self.weights(config)

    def _allowed(self, config: Config) -> Config:
        return {key: value for key, value in config.items() if key not in self.forbidden}

    def _unknown(self, names: list[str]) -> FadeError:
        hint = did_you_mean(self.name, names)
        return FadeError(f"model: {self.package} has no image classifier {self.name!r}.{hint}")


@contextmanager
def failing_as(what: str, advice: str = "") -> Iterator[None]:
    try:
        yield
    except FadeError:
        raise
    except Exception as error:
        reason = " ".join(str(error).split())[:MOST_QUOTED]
        raise FadeError(f"model: {what}: {reason}\n{advice}".strip()) from None


def downloading(what: str) -> AbstractContextManager[None]:
    return failing_as(f"cannot get {what}", "Check the name, and that the hub can be reached.")


@contextmanager
def quiet(package: str) -> Iterator[None]:
    """Silence a library for the while.

    The libraries report each request and each fresh classifier, and draw bars in the log.
    """
    from huggingface_hub.utils import disable_progress_bars

    disable_progress_bars()
    if package == "transformers":
        from transformers.utils.logging import disable_progress_bar

        disable_progress_bar()
    logger = logging.getLogger(package)
    before = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(before)
