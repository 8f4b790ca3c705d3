"""A small vision transformer (Dosovitskiy et al., 2021). Its features are signed tokens."""

import math

import torch
from torch import Tensor, nn

from fade_flower.core.data.samples import DataSpec
from fade_flower.core.models.blocks import MeanOverTokens, Residual, Standardise, chain

WIDTH, DEPTH, HEADS, HIDDEN = 192, 6, 3, 384
PATCHES_A_SIDE = 8


class Tokens(nn.Module):
    """Turns a feature map into one token for each place, and marks the place."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.positions = nn.Parameter(torch.empty(count, WIDTH).uniform_(-0.03, 0.03))

    def forward(self, patches: Tensor) -> Tensor:
        return patches.flatten(2).transpose(1, 2).contiguous() + self.positions


class Attention(nn.Module):
    """Computes self-attention in plain steps, since shapes do not show a fused kernel's memory."""

    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.out = nn.Linear(WIDTH, WIDTH)

    def forward(self, tokens: Tensor) -> Tensor:
        query, key, value = self.qkv(tokens).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        weights = (query @ key.mT).div_(math.sqrt(WIDTH // HEADS)).softmax(dim=-1)
        mixed: Tensor = self.out((weights @ value).transpose(1, 2).flatten(2))
        return mixed


def vit(spec: DataSpec, norm: str) -> nn.Sequential:
    """Build the transformer, which always uses LayerNorm, whatever `norm` says."""
    channels, height, width = spec.shape
    patch = math.ceil(height / PATCHES_A_SIDE), math.ceil(width / PATCHES_A_SIDE)
    margins = 0, -width % patch[1], 0, -height % patch[0]
    embed = chain(
        standardise=Standardise(channels),
        pad=nn.ZeroPad2d(margins) if any(margins) else None,
        conv=nn.Conv2d(channels, WIDTH, patch, patch),
        tokens=Tokens(math.ceil(height / patch[0]) * math.ceil(width / patch[1])),
    )
    blocks = {f"block{number}": _block() for number in range(1, DEPTH + 1)}
    classifier = nn.Linear(WIDTH, len(spec.classes))
    fc = chain(norm=nn.LayerNorm(WIDTH), pool=MeanOverTokens(), linear=classifier)
    return chain(embed=embed, **blocks, fc=fc)


def _block() -> nn.Sequential:
    attend = chain(norm=nn.LayerNorm(WIDTH), attention=Attention())
    mix = chain(
        norm=nn.LayerNorm(WIDTH),
        up=nn.Linear(WIDTH, HIDDEN),
        gelu=nn.GELU(),
        down=nn.Linear(HIDDEN, WIDTH),
    )
    return chain(attend=Residual(attend, chain()), mix=Residual(mix, chain()))
