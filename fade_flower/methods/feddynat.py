"""FedDynAT (Shah et al., 2021, arXiv:2103.01319), as the FADE paper compares with it.

Adversarial training of the whole model over FedNova, with local steps that fall as rounds pass.
The three forms differ in what becomes of a client that cannot afford that.
"""

from collections.abc import Sequence
from dataclasses import replace

from fade_flower.core.options.client import LEAST_FOR_A_MEDIAN
from fade_flower.core.partition.plans import Plan
from fade_flower.core.training.job import Job
from fade_flower.errors import FadeError
from fade_flower.federation.experiment import Experiment
from fade_flower.federation.settings.clashes import ROBUST_AGGREGATIONS
from fade_flower.federation.strategies.fedavg import FedAvg


class FedDynAT(FedAvg):
    """A small client trains the whole model, over its budget."""


class FedDynATPartial(FedAvg):
    """A small client trains the whole model on clean images."""

    supports_privacy = True

    def job_for(self, server_round: int, client: int, plan: Plan) -> Job:
        job = super().job_for(server_round, client, plan)
        if plan.is_whole:
            return job
        return replace(job, recipe=job.recipe.without_attack())

    def describe(self, plan: Plan) -> str:
        return super().describe(plan) + ("" if plan.is_whole else ", on clean images")


class FedDynATDrop(FedAvg):
    """A small client is never sampled."""

    def prepare(self, experiment: Experiment) -> None:
        super().prepare(experiment)
        require_whole_client(experiment, "nobody would train")
        counts, rule = experiment.typical_clients, self.settings.aggregation
        able = sum(n for client, n in counts.items() if experiment.plan_of(client).is_whole)
        if rule in ROBUST_AGGREGATIONS and able < LEAST_FOR_A_MEDIAN:
            raise FadeError(
                f"aggregation: only {able} of the clients can afford the whole model, and of so "
                f"few {rule!r} is the mean. Give {LEAST_FOR_A_MEDIAN} or more the budget 'full'."
            )

    def candidates(self) -> Sequence[int]:
        return [client for client in self.roster.clients() if self.plan_of(client).is_whole]

    def possible_jobs(self, server_round: int, client: int, plan: Plan) -> list[Job]:
        return super().possible_jobs(server_round, client, plan) if plan.is_whole else []

    def describe(self, plan: Plan) -> str:
        return super().describe(plan) if plan.is_whole else "never sampled"


def require_whole_client(experiment: Experiment, otherwise: str) -> None:
    if not any(plan.is_whole for plan in experiment.plans_in_use):
        raise FadeError(
            f"budgets: no client can afford the whole model, so under "
            f"{experiment.settings.strategy} {otherwise}. Give some the budget 'full'."
        )
