"""Weighted sums of named tensors: begun on each node, merged and finished on the server."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Sum:
    """Holds one tensor's weighted sum.

    `scale * values` is the sum of `weight * tensor` over clients; `weight` is its denominator.

    One client's tensor travels as it is, with its weight as the scale. Several are added in
    float64, where float32 values add up all but exactly. So the way that clients are grouped on
    nodes does not show in the model.
    """

    values: torch.Tensor
    scale: float
    weight: float

    @classmethod
    def of(cls, tensor: torch.Tensor, weight: float) -> "Sum":
        return cls(tensor, weight, weight)

    def total(self) -> torch.Tensor:
        return self.values.to(torch.float64, copy=True).mul_(self.scale)

    def times(self, factor: float) -> "Sum":
        return Sum(self.values, factor * self.scale, factor * self.weight)

    def added_to(self, start: torch.Tensor) -> "Sum":
        """Return the sum of the tensors, if this is the sum of their changes from `start`."""
        return Sum(self.total().add_(start, alpha=self.weight), 1, self.weight)

    def narrowed(self) -> "Sum":
        """Return the sum in float32, and as a mean, since a sum might not fit."""
        if self.values.dtype != torch.float64:
            return self
        return Sum.of(self.mean(torch.float32), self.weight)

    def mean(self, dtype: torch.dtype) -> torch.Tensor:
        if self.scale == self.weight and self.values.dtype == dtype == torch.float32:
            # The way through float64 would round back to these very values.
            return self.values.clone(memory_format=torch.contiguous_format)
        mean = self.total().div_(self.weight)
        return (mean if dtype.is_floating_point else mean.round_()).to(dtype).contiguous()


class _Running(Sum):
    """Marks a sum whose values belong to the sums that hold it, and may be added to in place."""


Sums = dict[str, Sum]


def add_into(sums: Sums, more: Mapping[str, Sum]) -> None:
    """Add `more` to the sums, without ever changing the tensors of `more`."""
    by_scale = defaultdict[float, list[str]](list)
    for name, addend in more.items():
        if (held := sums.get(name)) is None:
            sums[name] = Sum(addend.values, addend.scale, addend.weight)
        else:
            total = held.values if isinstance(held, _Running) else held.total()
            sums[name] = _Running(total, 1, held.weight + addend.weight)
            by_scale[addend.scale].append(name)
    for scale, names in by_scale.items():  # One call, during which other threads may run Python.
        totals, addends = ([each[name].values for name in names] for each in (sums, more))
        torch._foreach_add_(totals, addends, alpha=scale)


class BadUpdate(Exception):
    """This is raised for an update that must not reach the model."""


def _ranges(tensors: Mapping[str, torch.Tensor]) -> dict[str, list[float]]:
    """Return each tensor's least and greatest value.

    A GPU gets all the work before it is waited for.
    """
    pairs = {name: torch.stack(tensor.aminmax()) for name, tensor in tensors.items()}
    return {name: pair.tolist() for name, pair in pairs.items()}


def not_finite(tensors: Mapping[str, torch.Tensor]) -> list[str]:
    """Return the names of the tensors that are not finite.

    This goes by each one's range, which is several times as quick as `isfinite`.
    """
    ranges = _ranges({name: tensor for name, tensor in tensors.items() if tensor.numel()})
    return [name for name, ends in ranges.items() if not all(map(math.isfinite, ends))]


def is_variance(name: str) -> bool:
    return name.rpartition(".")[2] == "running_var"


def check_sums(
    sums: Mapping[str, Sum], blanks: Mapping[str, torch.Tensor], *, of_changes: bool = False
) -> None:
    """Raise BadUpdate unless these are the expected tensors, and their means are sound."""
    if extra := sums.keys() - blanks.keys():
        raise BadUpdate(f"it holds {min(extra)!r}, which was not assigned")
    if missing := blanks.keys() - sums.keys():
        raise BadUpdate(f"it lacks {min(missing)!r}")
    ranges = _ranges({name: part.values for name, part in sums.items() if part.values.numel()})
    for name, part in sums.items():
        blank = blanks[name]
        if part.values.shape != blank.shape:
            raise BadUpdate(
                f"{name} has shape {tuple(part.values.shape)}, not {tuple(blank.shape)}"
            )
        if not 0 < part.scale < 2**53 or not 0 < part.weight < 2**53:
            raise BadUpdate(f"{name} has a weight that is not a positive count")
        if part.values.numel() == 0:
            continue
        low, high = (end * part.scale / part.weight for end in ranges[name])
        limit = torch.finfo(blank.dtype).max if blank.is_floating_point() else 2.0**62
        if not -limit <= low <= high <= limit:
            raise BadUpdate(f"{name} is not finite; if training diverged, lower learning-rate")
        if is_variance(name) and low < 0 and not of_changes:
            raise BadUpdate(f"{name} is negative")
