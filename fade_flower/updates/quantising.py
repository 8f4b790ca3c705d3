"""A tensor in 8 or 4 bits a value. Each block of values is a row: its step, and then its codes."""

import math

import torch
import torch.nn.functional as F
from numpy.random import Generator
from torch import Tensor

BLOCK, STEP_BYTES = 128, 2
# bfloat16 has float32's range, which small changes need. It rounds a step by less than this.
ROOM_FOR_ROUNDING = 1 + 2**-7


def packed_shape(blank: Tensor, bits: int) -> tuple[int, int]:
    return math.ceil(blank.numel() / BLOCK), STEP_BYTES + BLOCK * bits // 8


def quantised(tensor: Tensor, bits: int, draws: Generator | None = None) -> Tensor:
    """Rounded to the nearest code or, with `draws`, up or down so that the mean is exact."""
    most = 2 ** (bits - 1) - 1
    blocks = F.pad(tensor.reshape(-1), (0, -tensor.numel() % BLOCK)).view(-1, BLOCK)
    least, greatest = blocks.aminmax(dim=1, keepdim=True)
    steps = (greatest.maximum(-least) * (ROOM_FOR_ROUNDING / most)).bfloat16()
    codes = blocks / steps.float().clamp_(min=torch.finfo(torch.float32).tiny)
    del blocks
    if draws is None:
        codes.round_()
    else:
        codes.add_(torch.from_numpy(draws.random(codes.shape, "float32")).to(codes.device)).floor_()
    codes = codes.clamp_(-most, most).add_(most).to(torch.uint8)
    if bits == 4:
        codes = codes[:, : BLOCK // 2] * 16 + codes[:, BLOCK // 2 :]
    return torch.cat([steps.view(torch.uint8), codes], dim=1)


def restored(packed: Tensor, blank: Tensor) -> Tensor:
    steps = packed[:, :STEP_BYTES].flatten().clone().view(torch.bfloat16)
    codes, most = packed[:, STEP_BYTES:], 127
    if codes.shape[1] < BLOCK:
        codes, most = torch.cat([codes >> 4, codes & 15], dim=1), 7
    blocks = codes.float().sub_(most).mul_(steps.float()[:, None])
    return blocks.view(-1)[: blank.numel()].view(blank.shape)
