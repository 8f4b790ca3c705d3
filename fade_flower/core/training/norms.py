"""BatchNorm's statistics, where a client does not take the server's. See `docs/strategies.md`."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fade_flower.core.models.architecture import Part, Tensors
from fade_flower.core.models.norms import is_batch_norm
from fade_flower.core.training.fast.rewrites import channels_last
from fade_flower.core.training.prefix import all_take_channels_last, frozen

# FedRBN's k: how far a client's own clean statistics move the adversarial ones that it borrows.
PULL = 0.1
TINY = 1e-10


@contextmanager
def norm_momentum(model: nn.Module, momentum: float) -> Iterator[None]:
    """Have BatchNorm use each batch's statistics, and move its own this far towards them."""
    norms = {m: (m.training, m.momentum) for m in model.modules() if is_batch_norm(m)}
    for norm in norms:
        norm.training, norm.momentum = True, momentum
    try:
        yield
    finally:
        for norm, before in norms.items():
            norm.training, norm.momentum = before


@contextmanager
def norms_in_pieces(model: nn.Module, share: float, norm_batch: int) -> Iterator[None]:
    """Adapt BatchNorm to this share of a batch, or have it take `norm_batch` samples at a time.

    Each piece is normalised by its own statistics, as in ghost BatchNorm (Hoffer et al., 2017).
    Together the pieces move the running ones as far as the whole batch would.
    """
    is_whole = share == 1 and not norm_batch
    norms = [] if is_whole else list(filter(is_batch_norm, model.modules()))
    for norm in norms:
        norm.forward = partial(_in_pieces, norm, share, norm_batch)  # type: ignore[method-assign]
    try:
        yield
    finally:
        for norm in norms:
            del norm.forward


def piece_count(rows: int, size: int) -> int:
    """Return the number of pieces of about this size, none of which is a lone sample."""
    return max(1, min(math.ceil(rows / size), rows // 2))


def _in_pieces(norm: Any, share: float, size: int, inputs: Tensor) -> Tensor:
    forward, momentum, rows = partial(type(norm).forward, norm), norm.momentum, len(inputs)
    count = piece_count(rows, size) if size and norm.training else 1
    norm.momentum = momentum and 1 - (1 - momentum) ** (share / count)
    try:
        outputs: list[Tensor] = list(
            map(forward, inputs.tensor_split(count) if count > 1 else [inputs])
        )
    finally:
        norm.momentum = momentum
    return torch.cat(outputs) if count > 1 else outputs[0]


@torch.no_grad()
def measure(parts: Sequence[Part], tensors: Tensors, pixels: Tensor, *, sliced: bool) -> Tensors:
    """Return the statistics of one batch in these layers, which are unpacked one at a time."""
    device = pixels.device
    found: Tensors = {}
    features = channels_last(pixels) if all_take_channels_last(parts) else pixels
    for part in parts:
        own = {name: tensors[name].to(device, copy=True) for name in part.statistics}
        with norm_momentum(layer := frozen(part, tensors | own, device, sliced=sliced), 1):
            features = layer(features)
        found |= own
    return found


def withheld(part: Part, sharing: str, *, attacks: bool) -> frozenset[str]:
    """Return the names of the tensors that a client trains, but does not upload."""
    if sharing == "mean":
        return frozenset()
    own = part.norms if sharing.startswith("local") else part.statistics
    return own - part.statistics if sharing.endswith("dual") and attacks else own


def borrowed(donated: Tensors, clean: Tensors) -> Tensors:
    """Return FedRBN's adversarial statistics for a client with these clean ones."""
    return _moved(donated, clean, PULL)


def donation(adversarial: Tensors, clean: Tensors) -> Tensors:
    """Return the donor's half of FedRBN's formula, which the server can average for borrowers."""
    return _moved(adversarial, clean, -PULL)


def _moved(statistics: Tensors, clean: Tensors, pull: float) -> Tensors:
    pairs = [(name, statistics[name].to(own.device), own) for name, own in clean.items()]
    means = {n: theirs + pull * own for n, theirs, own in pairs if n.endswith("running_mean")}
    return means | {
        n: theirs * (own + TINY) ** pull for n, theirs, own in pairs if n.endswith("running_var")
    }
