"""The auxiliary head that gives a module its own loss: averaging, then one linear layer."""

import math
from typing import Any

from torch import nn

from fade_flower.core.models.blocks import MeanOverTokens, chain

# Feature maps keep as much of their layout as this many weights allow.
HEAD_WEIGHTS = 8192
# Vectors are averaged in runs of neighbours, but not below this width, however many classes.
LEAST_WIDTH = 512
# The last window may overhang. There is no padding to count, but inductor's gradient would count
# the overhang (pytorch/pytorch#198119).
RAGGED: dict[str, Any] = {"ceil_mode": True, "count_include_pad": False}


def build_head(features: tuple[int, ...], classes: int, kind: str = "grid") -> nn.Sequential:
    """Build a head for these features.

    `features` is one sample's shape: a map (C, H, W), tokens (..., D) or a vector (D,).
    """
    if len(features) == 1:
        run = math.ceil(features[0] / max(LEAST_WIDTH, HEAD_WEIGHTS // classes))
        return chain(
            pool=nn.AvgPool1d(run, **RAGGED) if run > 1 else None,
            linear=nn.Linear(math.ceil(features[0] / run), classes),
        )
    if len(features) != 3:
        return chain(pool=MeanOverTokens(), linear=nn.Linear(features[-1], classes))
    channels, height, width = features
    side = 1 if kind == "global" else max(1, math.isqrt(HEAD_WEIGHTS // (channels * classes)))
    window = math.ceil(height / side), math.ceil(width / side)
    cells = math.ceil(height / window[0]) * math.ceil(width / window[1])
    return chain(
        pool=nn.AvgPool2d(window, **RAGGED) if window != (1, 1) else None,
        flatten=nn.Flatten(),
        linear=nn.Linear(channels * cells, classes),
    )


def classifier_in(model: nn.Module) -> nn.Linear | None:
    """Return the last linear layer."""
    return next((m for m in reversed([*model.modules()]) if isinstance(m, nn.Linear)), None)
