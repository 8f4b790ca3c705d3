"""An update as the change of each tensor, which differential privacy clips."""

from collections.abc import Mapping

import torch

from fade_flower.models.architecture import Tensors

# So that rounding to float32 cannot carry an update back over the norm.
JUST_UNDER = 1 - 1e-6


def as_changes(trained: Tensors, starts: Mapping[str, torch.Tensor]) -> None:
    """In place: what has a start is replaced by how far it has moved, in the start's type."""
    for name in trained.keys() & starts.keys():
        start = starts[name].to(trained[name].device)
        if start.is_floating_point():
            trained[name] = trained[name].sub_(start).to(start.dtype)
        else:  # A change of a flag or of a byte does not fit its type.
            trained[name] = trained[name].long() - start.long()


def clip(changes: Tensors, norm: float) -> bool:
    """Shorten them together to this L2 norm. Returns whether they were within it already."""
    floats = [name for name, change in changes.items() if change.is_floating_point()]
    lengths = [changes[name].flatten().double().norm() for name in floats]
    if (length := float(torch.stack(lengths).norm())) <= norm:
        return True
    for name in floats:
        changes[name] = changes[name].float() * (JUST_UNDER * norm / length)
    return False
