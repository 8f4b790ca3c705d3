"""SCAFFOLD (Karimireddy et al., 2020, arXiv:1910.06378), which corrects each client's drift.

A client's control, c_i, is the mean gradient of its last round, and the server's, c, is the mean of
all clients' controls. Each step follows the gradient plus c - c_i.

The paper's option II works that mean gradient out from how far the weights have moved. Adding the
gradients up gives the same under plain SGD, and stays right under momentum, clipping or Adam.

The server's control is the mean of the clients' only while their number stays the same, and no
update is shortened.
"""

import torch
from torch import Tensor

from fade_flower.parts import Client, Method

CONTROL = "control"


class Scaffold(Method):
    shared = kept = (CONTROL,)
    copies = 1

    def begin(self, client: Client) -> None:
        self.sums = {name: torch.zeros_like(weights) for name, weights in client.weights.items()}

    def on_gradient(self, client: Client, name: str, gradient: Tensor) -> None:
        self.sums[name] += gradient
        gradient.add_(client.shared[CONTROL][name]).sub_(client.kept[CONTROL][name])

    def end(self, client: Client) -> None:
        for name, total in self.sums.items():
            control = total.div_(client.steps)
            client.shared[CONTROL][name].add_(control).sub_(client.kept[CONTROL][name])
            client.kept[CONTROL][name] = control

    def combine(self, kind: str, old: Tensor, mean: Tensor, share: float) -> Tensor:
        """Move the control by this share, since the clients that did not train have kept theirs."""
        return old.lerp(mean, share)
