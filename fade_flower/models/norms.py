"""Layers that keep statistics of their inputs, whatever their class."""

from typing import TypeGuard

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm


def is_batch_norm(module: nn.Module) -> TypeGuard[_BatchNorm]:
    """It normalises by its batch, or moves running statistics by a momentum as BatchNorm does.

    So a tracking InstanceNorm counts, and a BatchNorm whose statistics are frozen does not.
    """
    buffers = dict(module.named_buffers(recurse=False))
    tracks = buffers.keys() >= {"running_mean", "running_var"} and hasattr(module, "momentum")
    return tracks or isinstance(module, _BatchNorm)
