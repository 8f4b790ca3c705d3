"""Texts as the one tensor that a model takes, and that an attack can move.

For each token it holds the token's number, and a shift that is added to its embedding, which is
zero until an attack moves it. Padding is all zeros, here and between the layers.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from fade_flower.core.training.attacks import is_padding

PADDING = -1
# The number is written in digits that lie so far apart that an attack's random start rounds away.
DIGITS, BASE, SPACING = 5, 16, 16


def as_inputs(tokens: Tensor, width: int) -> Tensor:
    """Turn a row of token numbers for each text into the model's input.

    That is no longer than the longest of them needs.
    """
    tokens = tokens[:, : int((tokens != PADDING).sum(dim=1).max())]
    digits = (tokens[..., None] + 1) // _places(tokens) % BASE
    return F.pad(SPACING * digits.to(torch.get_default_dtype()), (0, width))


def tokens_in(inputs: Tensor) -> Tensor:
    digits = (inputs[..., :DIGITS].detach() / SPACING).round().long()
    return (digits * _places(inputs)).sum(dim=-1) - 1


def shifts_in(inputs: Tensor) -> Tensor:
    return inputs[..., DIGITS:]


def is_token(features: Tensor) -> Tensor:
    """Return for each place of each text whether it is more than padding."""
    return ~is_padding(features)[..., 0]


def _places(like: Tensor) -> Tensor:
    return BASE ** torch.arange(DIGITS, device=like.device)
