"""CalFAT: Calibrated Federated Adversarial Training (Chen et al., 2022, arXiv:2205.14926).

The logits get the logarithm of the client's label shares, which is `logit-adjustment = 1`. The
attack moves them away from the clean prediction, and the loss is their cross-entropy.
"""

import torch.nn.functional as F
from torch import Tensor

from fade_flower.parts import Objective, Trainee
from fade_flower.strategies import Fade


class Calibrated(Objective):
    def loss(self, model: Trainee, inputs: Tensor, labels: Tensor) -> Tensor:
        adversarial = model.attack(inputs, model.predict(inputs).softmax(dim=1))
        return F.cross_entropy(model(adversarial), labels)


class CalFAT(Fade):
    """This is `Fade` with logits that are calibrated by each client's label shares."""
