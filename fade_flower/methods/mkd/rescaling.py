"""An encoder with weights of the size that a fresh model has, and the same features.

BYOL's loss is blind to scale, and its weights grow to several times their first size. Training
with labels from there diverges at the usual learning rates.
"""

from itertools import pairwise

import torch
from torch import nn

from fade_flower.core.models.narrowing import Mixer
from fade_flower.core.models.norms import is_batch_norm


@torch.no_grad()
def rescale(encoder: nn.Sequential) -> None:
    """Rescale the weights in place, wherever that leaves the features as they are.

    That is where a norm undoes it, and before a last ReLU, which scales all features alike.
    """
    *_, last = encoder.modules()
    chains = (module for module in encoder.modules() if isinstance(module, nn.Sequential))
    for step, after in (pair for chain in chains for pair in pairwise(chain)):
        is_normed = is_batch_norm(after) or isinstance(after, nn.GroupNorm)
        is_end = after is last and isinstance(after, nn.ReLU)
        if not (isinstance(step, Mixer) and (is_normed or is_end)):
            continue
        if not all(weights.requires_grad for weights in step.parameters()):
            continue
        fresh = (3 * step.weight[0].numel()) ** -0.5  # The deviation of torch's default.
        scale = (fresh / step.weight.square().mean().sqrt()).clamp(max=1)
        for weights in step.parameters():
            weights.mul_(scale)
        for statistic, power in (("running_mean", 1), ("running_var", 2)):
            if (values := getattr(after, statistic, None)) is not None:
                values.mul_(scale**power)
