"""Low-rank adapters (Hu et al., 2021): a frozen matrix W acts as W + BA, and A and B train."""

import math
from collections.abc import Mapping
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

DOWN, UP = "lora_A", "lora_B"
MATRICES = ("weight", "in_proj_weight")


def _sum(matrix: Tensor, down: Tensor, up: Tensor) -> Tensor:
    return matrix + (up.flatten(1) @ down.flatten(1)).view(matrix.shape)


class Adapted(nn.Module):
    """Marks a module that has an adapter.

    Whatever code reads the matrix gets W + BA. The tensor that is saved under its name is W.
    """

    lora_A: nn.Parameter
    lora_B: nn.Parameter

    def __getattr__(self, name: str) -> Any:
        found = super().__getattr__(name)
        is_matrix = name in MATRICES and isinstance(found, Tensor)
        return _sum(found, self.lora_A, self.lora_B) if is_matrix else found  # type: ignore[arg-type]

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        # Torch's would read the matrix, while some of its three tensors are not loaded yet.
        self._parameters[name] = param


class AdaptedLinear(Adapted, nn.Linear):
    """Runs the adapter beside W, so that neither W + BA nor its gradient is ever held."""

    def forward(self, input: Tensor) -> Tensor:
        matrix: Any = self._parameters["weight"]
        change = F.linear(F.linear(input, self.lora_A), self.lora_B)
        return change + F.linear(input, matrix, self.bias)


class AdaptedConv(Adapted, nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        matrix: Any = self._parameters["weight"]
        change = F.conv2d(self._conv_forward(input, self.lora_A, None), self.lora_B)
        output: Tensor = self._conv_forward(input, matrix, self.bias)
        return output.add_(change)


@cache
def _adapted_class(plain: type[nn.Module]) -> type[nn.Module]:
    own = {nn.Linear: AdaptedLinear, nn.Conv2d: AdaptedConv}.get(plain)
    home = {"__module__": plain.__module__}
    return own or type(f"Adapted{plain.__name__}", (Adapted, plain), home)


def can_adapt(module: nn.Module) -> bool:
    """Return whether the module can take an adapter.

    A grouped convolution has no single matrix, and few weights anyway.
    """
    is_kind = isinstance(module, nn.Linear | nn.Conv2d | nn.MultiheadAttention)
    return is_kind and getattr(module, "groups", 1) == 1 and _matrix(module) is not None


def _matrix(module: nn.Module) -> Tensor | None:
    return next((m for name in MATRICES if (m := module._parameters.get(name)) is not None), None)


def adapt(module: nn.Module, rank: int) -> None:
    """Give the module an adapter, in place.

    B starts as zeros, so the module computes what it did.
    """
    matrix = _matrix(module)
    assert matrix is not None
    outputs, *inputs = matrix.shape
    rank, bound = min(rank, outputs, math.prod(inputs)), math.prod(inputs) ** -0.5
    down = matrix.new_empty(rank, *inputs).uniform_(-bound, bound)
    up = matrix.new_zeros(outputs, rank, *[1] * len(inputs[1:]))
    module.register_parameter(DOWN, nn.Parameter(down))
    module.register_parameter(UP, nn.Parameter(up))
    module.__class__ = _adapted_class(type(module))  # type: ignore[arg-type]


@torch.no_grad()
def merged(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors of the model without adapters that computes the same."""
    result = dict(tensors)
    for owner in (name.removesuffix(DOWN) for name in tensors if name.endswith(DOWN)):
        name = next(owner + each for each in MATRICES if owner + each in tensors)
        result[name] = _sum(tensors[name], result.pop(owner + DOWN), result.pop(owner + UP))
    return result
