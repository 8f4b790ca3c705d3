"""FADE: Federated Adversarial Decoupled Learning (Tang et al., 2022, arXiv:2209.03839).

Each sampled client trains one module of its own partition, adversarially, against that module's
own head. The server averages each layer and each head over the clients that trained it.
"""

from fade_flower.federation.sums import Sums
from fade_flower.models.architecture import Tensors
from fade_flower.seeds import rng
from fade_flower.strategies.aggregation import by_samples, weighted_means
from fade_flower.strategies.modular import ModularStrategy
from fade_flower.training.local import Job, Trained


class Fade(ModularStrategy):
    def assign(self, server_round: int, client: int) -> Job:
        plan = self.experiment.plan_of(client, self.roster.own_budget(client))
        drawn = rng(self.settings.seed, "module", server_round, client).integers(len(plan.modules))
        return self.experiment.job(server_round, client, plan, plan.modules[drawn])

    @staticmethod
    def contribute(trained: Trained) -> Sums:
        return by_samples(trained)

    def combine(self, current: Tensors, sums: Sums) -> Tensors:
        return weighted_means(current, sums)
