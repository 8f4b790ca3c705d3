"""Tensors of an update that lie on a disk, and take memory only one at a time."""

from collections.abc import Callable

import torch
from torch import Tensor

from fade_flower.core.training.stored import Stored


def loaded(tensor: Tensor) -> Tensor:
    """Return a stored tensor's values as a new tensor on the CPU, and any other as it is."""
    if not isinstance(tensor, Stored):
        return tensor
    return torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor)


def applied(
    change: Callable[[Tensor], Tensor],
    tensor: Tensor,
    dtype: torch.dtype,
    shape: tuple[int, ...] | None = None,
) -> Tensor:
    """Return `change(tensor)`. For a stored tensor, that is computed each time that it is read."""
    if not isinstance(tensor, Stored):
        return change(tensor)
    blank = torch.empty(shape or tensor.shape, dtype=dtype, device="meta")
    return Stored.made_by(lambda: change(loaded(tensor)), blank)
