"""Adversarial training of the whole model, and the optimisers that differ from it by one part.

FedAvg (McMahan et al., 2017), FedProx (Li et al., 2020), FedNova (Wang et al., 2020), SCAFFOLD
(Karimireddy et al., 2020) and FedBN (Li et al., 2021). `settings/presets.py` gives each its part.
"""

from collections.abc import Sequence

from fade_flower.core.partition.plans import Plan
from fade_flower.core.training.job import Job
from fade_flower.errors import FadeError
from fade_flower.federation.experiment import Experiment
from fade_flower.federation.strategies.modular import ModularStrategy


class FedAvg(ModularStrategy):
    """In this `ModularStrategy`, each client trains the whole model, whatever its budget.

    A real device that says that it lacks the memory is never sampled.
    """

    supports_privacy = True

    def candidates(self) -> Sequence[int]:
        clients, roster = self.roster.clients(), self.roster
        if not roster.devices:
            return clients
        return [c for c in clients if roster.own_budget(c) is None or self.plan_of(c).is_whole]

    def assign(self, server_round: int, client: int) -> Job:
        return self.job_for(server_round, client, self.plan_of(client))

    def possible_jobs(self, server_round: int, client: int, plan: Plan) -> list[Job]:
        return [self.job_for(server_round, client, plan)]

    def job_for(self, server_round: int, client: int, plan: Plan) -> Job:
        plan = plan if plan.is_whole else self.experiment.whole_plan
        return self.experiment.job(server_round, client, plan, plan.modules[0])

    def describe(self, plan: Plan) -> str:
        return "the whole model" + ("" if plan.is_whole else ", which is over the budget")


class FedProx(FedAvg):
    """This is `FedAvg` with a penalty on the distance from the server's weights."""

    def prepare(self, experiment: Experiment) -> None:
        super().prepare(experiment)
        if not self.settings.proximal_mu:
            raise FadeError("proximal-mu: with 0, fedprox is fedavg. Raise it, or choose that.")


class FedNova(FedAvg):
    """This is `FedAvg` with a mean that corrects for unequal numbers of steps."""

    def prepare(self, experiment: Experiment) -> None:
        super().prepare(experiment)
        self.require("aggregation", "fednova", because="that rule is all that sets it apart")


class Scaffold(FedAvg):
    """This is `FedAvg` in which control variates correct each client's drift."""

    def prepare(self, experiment: Experiment) -> None:
        super().prepare(experiment)
        if self.settings.objective != "scaffold":
            raise FadeError(
                "objective: the strategy scaffold has its own, which is all that sets it apart. "
                "Leave the objective out, or choose the strategy fedavg."
            )


class FedBN(FedAvg):
    """This is `FedAvg` in which each client keeps its own BatchNorm."""

    norm_sharings = ("local",)
