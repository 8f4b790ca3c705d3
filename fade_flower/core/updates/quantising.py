"""A tensor in 8 or 4 bits a value. Each block of values is a row: its step, and then its codes.

Noise is added before rounding, and the receiver takes the same noise off again (subtractive dither;
Roberts, 1962). So the error has no bias, and is no larger than that of rounding to the nearest.
"""

import math
import zlib

import torch
import torch.nn.functional as F
from numpy.random import PCG64
from torch import Tensor

BLOCK, STEP_BYTES = 128, 2
# bfloat16 has float32's range, which small changes need. It rounds a step by less than this.
ROOM_FOR_ROUNDING = 1 + 2**-7


def packed_shape(blank: Tensor, bits: int) -> tuple[int, int]:
    return math.ceil(blank.numel() / BLOCK), STEP_BYTES + BLOCK * bits // 8


def quantised(tensor: Tensor, bits: int) -> Tensor:
    top = 2**bits - 1
    blocks = F.pad(tensor.reshape(-1), (0, -tensor.numel() % BLOCK)).view(-1, BLOCK)
    least, greatest = blocks.aminmax(dim=1, keepdim=True)
    steps = (greatest.maximum(-least) * (2 * ROOM_FOR_ROUNDING / top)).bfloat16()
    codes = blocks / steps.float().clamp_(min=torch.finfo(torch.float32).tiny)
    del blocks
    codes = _dithered(codes.add_(top / 2), steps, 1).round_().clamp_(0, top).to(torch.uint8)
    if bits == 4:
        codes = codes[:, : BLOCK // 2] * 16 + codes[:, BLOCK // 2 :]
    return torch.cat([steps.view(torch.uint8), codes], dim=1)


def restored(packed: Tensor, blank: Tensor) -> Tensor:
    steps = packed[:, :STEP_BYTES].flatten().clone().view(torch.bfloat16)
    codes, top = packed[:, STEP_BYTES:], 255
    if codes.shape[1] < BLOCK:
        codes, top = torch.cat([codes >> 4, codes & 15], dim=1), 15
    blocks = _dithered(codes.float(), steps, -1).sub_(top / 2).mul_(steps.float()[:, None])
    return blocks.view(-1)[: blank.numel()].view(blank.shape)


def _dithered(codes: Tensor, steps: Tensor, sign: int) -> Tensor:
    """Dither the codes in place, by up to half a code.

    The seed is the steps, which both sides have.
    """
    # Unlike its distributions, the raw stream is the same in every version of numpy.
    stream = PCG64(zlib.crc32(steps.view(torch.uint8).cpu().numpy().tobytes()))
    for rows in torch.split(codes, 1024):
        noise = torch.from_numpy(stream.random_raw(rows.numel() // 8).view("u1")).to(rows)
        rows.add_(noise.view_as(rows).sub_(127.5), alpha=sign / 256)
    return codes
