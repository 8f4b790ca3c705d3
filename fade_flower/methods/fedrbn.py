"""FedRBN: Federated Robustness Propagation (Hong et al., 2021, arXiv:2106.10196).

Clients that can afford it train on attacked and clean images, with a set of BatchNorm statistics
for each. The others train on clean images, and borrow the first set. See `core/training/norms.py`.
"""

from fade_flower.errors import FadeError
from fade_flower.federation.experiment import Experiment
from fade_flower.methods.feddynat import FedDynATPartial, require_whole_client


class FedRBN(FedDynATPartial):
    """Small clients train on clean images, and borrow the others' adversarial statistics."""

    norm_sharings = ("local-dual", "dual")

    def prepare(self, experiment: Experiment) -> None:
        super().prepare(experiment)
        require_whole_client(experiment, "there would be no adversarial statistics to borrow")
        if not self.settings.training_radius:
            raise FadeError("epsilon: with 0, fedrbn has no robustness to pass on. Choose fedbn.")
