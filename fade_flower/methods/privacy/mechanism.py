"""The Gaussian mechanism, with adaptive clipping (Andrew et al., 2021, arXiv:1905.03871).

Its randomness is the operating system's. Whoever could repeat it could take the noise off again.
"""

import math
import os
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from fade_flower.core.updates.sums import Sum, Sums

ADAPTATION_RATE, NORM_LIMITS = 0.2, (1e-6, 1e6)


def _uniform(count: int) -> torch.Tensor:
    """Draw numbers in float64, strictly between 0 and 1."""
    bits = np.frombuffer(os.urandom(8 * count), np.uint64) >> np.uint64(12)
    return torch.from_numpy((bits + 0.5) / 2**52)


def gaussian(shape: Sequence[int], deviation: float) -> torch.Tensor:
    noise: torch.Tensor = torch.special.ndtri(_uniform(math.prod(shape)))
    return noise.mul_(deviation).view(*shape)


def poisson_sample(clients: Sequence[int], rate: float) -> list[int]:
    return [
        clients[place] for place in (_uniform(len(clients)) < rate).nonzero().flatten().tolist()
    ]


def noisy_sums(
    changes: Sums, starts: Mapping[str, torch.Tensor], counts: Mapping[str, float], deviation: float
) -> Sums:
    """Return a noisy sum for each tensor with an expected count, whether or not any trained it."""
    noisy = {}
    for name, count in counts.items():
        total = gaussian([starts[name].numel()], deviation).view_as(starts[name])
        noisy[name] = Sum(total.add_(changes[name].total()) if name in changes else total, 1, count)
    return noisy


def count_deviation(multiplier: float, cohort: int) -> float:
    """Return the deviation of the noise on the count of unclipped updates.

    With the floor, it costs 3% more noise.
    """
    return max(cohort / 20, 2 * multiplier)


def adapted_norm(
    norm: float, unclipped: Sequence[float], quantile: float, cohort: int, deviation: float
) -> float:
    """Return the next round's clipping norm.

    Each client counts as a half, up or down, so that is how far one can move the count.
    """
    count = sum(each - 0.5 for each in unclipped) + gaussian([1], deviation).item()
    share = min(1, max(0, 0.5 + count / cohort))
    least, most = NORM_LIMITS
    return min(most, max(least, norm * math.exp(-ADAPTATION_RATE * (share - quantile))))
