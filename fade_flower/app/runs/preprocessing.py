"""How images become a model's input, as an exported file tells those who load it."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from fade_flower.app.data import pictures
from fade_flower.core.models.architecture import Architecture
from fade_flower.core.models.blocks import Standardise


@dataclass(frozen=True, kw_only=True)
class Preprocessing:
    channels: int
    height: int
    width: int
    decoder: str = pictures.STANDARD
    crop: str = "center"
    interpolation: str = "bicubic"
    pixel_range: tuple[int, int] = (0, 1)
    channel_order: str = "RGB"
    mean: tuple[float, ...]
    std: tuple[float, ...]
    includes_resize: bool = False
    includes_normalization: bool = True

    @classmethod
    def of(cls, architecture: Architecture, model: nn.Module, decoder: str) -> Self:
        """Return the preprocessing of the run's own `model`.

        What a user's code does to its pixels is unknown.
        """
        channels, height, width = architecture.spec.shape
        mean, std = (0.0,) * channels, (1.0,) * channels
        order = "RGB"
        if (blueprint := architecture.backbone.blueprint) and blueprint.description.mean:
            mean, std = blueprint.description.mean, blueprint.description.std
            order = "BGR" if blueprint.description.is_bgr else order
        for first in (each for each in model.modules() if isinstance(each, Standardise)):
            mean, std = (
                tuple(round(value, 6) for value in each.flatten().expand(channels).tolist())
                for each in (first.mean, first.std)
            )
        return cls(
            channels=channels,
            height=height,
            width=width,
            decoder=decoder,
            channel_order=order,
            mean=mean,
            std=std,
        )

    def standardised(self, pixels: Tensor) -> Tensor:
        """Return a batch of pixels in [0, 1] as the export takes it."""
        if self.includes_normalization:
            return pixels
        mean, std = (torch.tensor(each).view(-1, 1, 1) for each in (self.mean, self.std))
        return ((pixels.flip(1) if self.channel_order == "BGR" else pixels) - mean) / std

    def steps(self) -> list[str]:
        """Return all that is done to an image, in order, from its file to the export's input."""
        steps = pictures.steps_in_words((self.channels, self.height, self.width), self.decoder)
        steps.append("Divide by 255, and order the axes as batch, channel, height, width.")
        if self.includes_normalization:
            return steps
        if self.channels < len(self.mean):
            steps.append(f"Repeat the grey channel {len(self.mean)} times.")
        elif self.channel_order == "BGR":
            steps.append("Reverse the order of the channels, to BGR.")
        return [*steps, f"Subtract {self.mean} from the channels, and divide by {self.std}."]

    def in_words(self) -> str:
        steps = (f"  {number}. {step}" for number, step in enumerate(self.steps(), 1))
        what = "pixels in [0, 1]" if self.includes_normalization else "standardised pixels"
        shape = f"{self.channels}x{self.height}x{self.width}"
        return "\n".join([f"{what}, {shape} for each image. Prepare an image so:", *steps])
