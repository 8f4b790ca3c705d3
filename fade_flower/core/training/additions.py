"""What a strategy may put around a module. The update then trains the result like any other."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fade_flower.core.training.attacks import in_chunks


class Frozen(nn.Module):
    """Holds the prefix as a module's first child, which is attacked through but not trained."""

    def __init__(self, body: nn.Module, chunks: int) -> None:
        super().__init__()
        self.body, self.chunks = body, chunks
        self.train(False)

    def train(self, mode: bool = True) -> "Frozen":
        return super().train(False)

    def forward(self, pixels: Tensor) -> Tensor:
        if pixels.requires_grad or self.chunks == 1:  # An attack is in pieces already.
            features: Tensor = self.body(pixels)
            return features
        return torch.cat([self.body(chunk) for chunk in in_chunks(pixels, self.chunks)])


class LabelShares(nn.Module):
    """Adds tau times the log of the client's label shares to the logits (Menon et al., 2021).

    The weights then need not learn which classes this client happens to have.
    """

    offsets: Tensor

    def __init__(self, labels: NDArray[np.int64], classes: int, tau: float) -> None:
        super().__init__()
        self.tau = tau
        self.register_buffer("offsets", torch.zeros(classes))
        self.count(labels)

    def count(self, labels: NDArray[np.int64]) -> None:
        """Take the shares from this client's labels."""
        counts = np.bincount(labels, minlength=len(self.offsets)) + 1  # No class is impossible.
        self.offsets.copy_(torch.from_numpy(self.tau * np.log(counts / counts.sum())))

    def forward(self, logits: Tensor) -> Tensor:
        return logits + self.offsets


class OutputDecay(nn.Module):
    """Passes features on, and adds the gradient of the batch's mean of `mu/2 * ||features||^2`."""

    def __init__(self, mu: float) -> None:
        super().__init__()
        self.mu = mu

    def forward(self, features: Tensor) -> Tensor:
        if not features.requires_grad:  # Only the head trains.
            return features
        # The hook lives as long as the graph, so it lets go of the values when it has used them.
        values, alpha = [features.detach()], self.mu / len(features)
        features.register_hook(lambda gradient: gradient.add(values.pop(), alpha=alpha))  # type: ignore[no-untyped-call]
        return features
