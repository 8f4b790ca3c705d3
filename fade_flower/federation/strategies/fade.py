"""FADE: Federated Adversarial Decoupled Learning (Tang et al., 2022, arXiv:2209.03839).

Each sampled client trains one module of its own partition, adversarially, against that module's
own head. The server averages each layer and each head over the clients that trained it.
"""

from fade_flower.core.models.architecture import Span
from fade_flower.core.training.job import Job
from fade_flower.federation.strategies.modular import ModularStrategy


class Fade(ModularStrategy):
    """In this `ModularStrategy`, each client trains one module of its own partition."""

    uses_partitions = supports_privacy = True

    def choose_module(self, server_round: int, client: int, modules: tuple[Span, ...]) -> Span:
        """Return the one of its `modules` that the client trains. The default is a random one."""
        return modules[self.random("module", server_round, client).integers(len(modules))]

    def assign(self, server_round: int, client: int) -> Job:
        plan = self.plan_of(client)
        modules = plan.trainable_modules(self.experiment.costs)
        module = self.choose_module(server_round, client, modules)
        return self.experiment.job(server_round, client, plan, module)


class FadePlus(Fade):
    """This is `Fade` with an attack on the pixels, adjusted logits and momentum on the server."""
