"""Frozen weights, which are sent and stored once."""

import torch


def is_unchanged(tensor: torch.Tensor, known: torch.Tensor) -> bool:
    """A round passes on the very bytes that it does not change, so this seldom reads them."""
    return tensor.data_ptr() == known.data_ptr() or tensor.equal(known)
