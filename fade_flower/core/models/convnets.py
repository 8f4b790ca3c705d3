"""Plain stacks of convolutions: CNN-7 and VGG."""

import math
from collections.abc import Collection, Sequence

from torch import nn

from fade_flower.core.data.samples import DataSpec
from fade_flower.core.models.blocks import Standardise, chain, conv, norm_layer

# Larger feature maps are averaged down to this side, or the first linear layer would grow with
# the image.
LARGEST_GRID = 4


def convnet(
    spec: DataSpec,
    norm: str,
    *,
    widths: Sequence[int],
    pool_after: Collection[int],
    hidden: int | None = None,
) -> nn.Sequential:
    channels, height, width = spec.shape
    layers: dict[str, nn.Module] = {}
    for number, outputs in enumerate(widths, start=1):
        pools = number in pool_after and min(height, width) > 1
        # Pooling before the ReLU is the same function, on a quarter of the values.
        layers[f"conv{number}"] = chain(
            standardise=Standardise(channels) if number == 1 else None,
            conv=conv(channels, outputs, norm),
            norm=norm_layer(outputs, norm),
            pool=nn.MaxPool2d(2) if pools else None,
            relu=nn.ReLU(inplace=True),
        )
        channels = outputs
        if pools:
            height, width = height // 2, width // 2

    grid = min(height, LARGEST_GRID), min(width, LARGEST_GRID)
    layers["fc1"] = chain(
        pool=nn.AdaptiveAvgPool2d(grid) if grid != (height, width) else None,
        flatten=nn.Flatten(),
        linear=nn.Linear(channels * math.prod(grid), hidden or len(spec.classes)),
        relu=nn.ReLU(inplace=True) if hidden else None,
    )
    if hidden:
        layers["fc2"] = chain(linear=nn.Linear(hidden, len(spec.classes)))
    return chain(**layers)
