"""How updates combine. Each rule has a client half and a server half, both pure functions."""

from fade_flower.federation.sums import Sum, Sums
from fade_flower.models.architecture import Tensors
from fade_flower.training.local import Trained


def by_samples(trained: Trained) -> Sums:
    return {name: Sum.of(tensor, trained.samples) for name, tensor in trained.tensors.items()}


def weighted_means(current: Tensors, sums: Sums) -> Tensors:
    """New values for the tensors that someone trained, in the types that they had."""
    return {name: total.mean(current[name].dtype) for name, total in sums.items()}
