"""The auxiliary head that gives a module its own loss: averaging, then one linear layer."""

import math

from torch import nn

from fade_flower.models.blocks import MeanOverTokens, chain

# Feature maps keep as much of their layout as this many weights allow.
HEAD_WEIGHTS = 8192


def build_head(features: tuple[int, ...], classes: int) -> nn.Sequential:
    """`features` is one sample's shape: a map (C, H, W), tokens (..., D) or a vector (D,)."""
    if len(features) != 3:
        pool = MeanOverTokens() if len(features) > 1 else None
        return chain(pool=pool, linear=nn.Linear(features[-1], classes))
    channels, height, width = features
    side = max(1, math.isqrt(HEAD_WEIGHTS // (channels * classes)))
    window = math.ceil(height / side), math.ceil(width / side)
    cells = math.ceil(height / window[0]) * math.ceil(width / window[1])
    return chain(
        pool=nn.AvgPool2d(window, ceil_mode=True) if window != (1, 1) else None,
        flatten=nn.Flatten(),
        linear=nn.Linear(channels * cells, classes),
    )
