"""Layers that keep statistics of their inputs, whatever their class."""

from functools import cache
from typing import Self, TypeGuard

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm


class FrozenStatistics(nn.Module):
    """Makes a norm use its running statistics in training too, and never move them."""

    def train(self, mode: bool = True) -> Self:
        return super().train(False)


class FrozenBatchNorm(FrozenStatistics, nn.BatchNorm2d):
    pass


def is_batch_norm(module: nn.Module) -> TypeGuard[_BatchNorm]:
    """Return whether it normalises by its batch, or moves running statistics as BatchNorm does.

    So a tracking InstanceNorm counts, and a BatchNorm whose statistics are frozen does not.
    """
    buffers = dict(module.named_buffers(recurse=False))
    tracks = buffers.keys() >= {"running_mean", "running_var"} and hasattr(module, "momentum")
    return (tracks or isinstance(module, _BatchNorm)) and not isinstance(module, FrozenStatistics)


def freeze_statistics(model: nn.Module) -> None:
    for norm in filter(is_batch_norm, model.modules()):
        if norm.running_mean is not None:
            norm.__class__ = _frozen_class(type(norm))  # type: ignore[assignment,arg-type]
            norm.eval()


@cache
def _frozen_class(plain: type[nn.Module]) -> type[nn.Module]:
    if plain is nn.BatchNorm2d:
        return FrozenBatchNorm
    home = {"__module__": plain.__module__}
    return type(f"Frozen{plain.__name__}", (FrozenStatistics, plain), home)
