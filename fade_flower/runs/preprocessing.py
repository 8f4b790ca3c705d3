"""How images become a model's input, as an exported file tells those who load it."""

from dataclasses import dataclass
from typing import Self

from torch import nn

from fade_flower.models.architecture import Architecture
from fade_flower.models.blocks import Standardise


@dataclass(frozen=True, kw_only=True)
class Preprocessing:
    channels: int
    height: int
    width: int
    crop: str = "center"
    interpolation: str = "bicubic"
    pixel_range: tuple[int, int] = (0, 1)
    mean: tuple[float, ...]
    std: tuple[float, ...]
    includes_resize: bool = False
    includes_normalization: bool = True

    @classmethod
    def of(cls, architecture: Architecture, model: nn.Module) -> Self:
        """For the run's own `model`. What a user's code does to its pixels is unknown."""
        channels, height, width = architecture.spec.shape
        mean, std = (0.0,) * channels, (1.0,) * channels
        if (blueprint := architecture.backbone.blueprint) and blueprint.description.mean:
            mean, std = blueprint.description.mean, blueprint.description.std
        for first in (each for each in model.modules() if isinstance(each, Standardise)):
            mean, std = (
                tuple(round(value, 6) for value in each.flatten().expand(channels).tolist())
                for each in (first.mean, first.std)
            )
        return cls(channels=channels, height=height, width=width, mean=mean, std=std)

    def in_words(self) -> str:
        plain = f"pixels in [0, 1], {self.channels}x{self.height}x{self.width} for each image."
        if self.includes_normalization:
            return plain
        return f"{plain}\nFirst subtract {self.mean} from them, and divide by {self.std}."
