"""What the shipped backbones are made of."""

import math
from collections import OrderedDict

import torch
from torch import nn

# ImageNet's statistics, which pretrained weights expect. They suit other photographs as well.
COLOUR_MEAN, COLOUR_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
GREY_MEAN, GREY_STD = 0.3, 0.35
NORM_GROUPS = 8


class Standardise(nn.Module):
    """Standardises pixels inside the first layer, so that a model takes them in [0, 1]."""

    mean: torch.Tensor
    std: torch.Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        mean, std = (COLOUR_MEAN, COLOUR_STD) if channels == 3 else (GREY_MEAN, GREY_STD)
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(std).view(-1, 1, 1))

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return (pixels - self.mean).div_(self.std)


class Residual(nn.Module):
    def __init__(self, body: nn.Module, shortcut: nn.Module) -> None:
        super().__init__()
        self.body, self.shortcut = body, shortcut

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        outputs: torch.Tensor = self.body(inputs) + self.shortcut(inputs)
        return outputs


class MeanOverTokens(nn.Module):
    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return tokens.flatten(1, -2).mean(dim=1)


class MeanOverPlaces(nn.Module):
    """Gives one vector for each image: of a map its channels' means, and of tokens their mean."""

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        if features.ndim == 4:
            return features.mean(dim=(2, 3))
        return features if features.ndim == 2 else features.flatten(1, -2).mean(dim=1)


def chain(**steps: nn.Module | None) -> nn.Sequential:
    """Return the named steps in order, without those that are None."""
    return nn.Sequential(OrderedDict((n, s) for n, s in steps.items() if s is not None))


def conv(inputs: int, outputs: int, norm: str, *, kernel: int = 3, stride: int = 1) -> nn.Conv2d:
    layer = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=norm == "none")
    if norm == "none":
        # With torch's default scale, the signal of a deep stack dies out when nothing rescales it.
        nn.init.kaiming_uniform_(layer.weight, nonlinearity="relu")
    return layer


def norm_layer(channels: int, norm: str) -> nn.Module | None:
    if norm == "batch":
        return nn.BatchNorm2d(channels)
    if norm == "group":
        return nn.GroupNorm(math.gcd(NORM_GROUPS, channels // 2), channels)
    return None
