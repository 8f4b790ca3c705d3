"""FeDepth (Zhang et al., 2023, arXiv:2303.04887), with adversarial training.

In each round a client trains all the modules of its partition, one after another, and uploads the
whole model. Each module has a head, as in FADE.
"""

from dataclasses import replace
from functools import cache

from fade_flower.core.hardware import Gpu
from fade_flower.core.options.budgets import Budget, size_text
from fade_flower.core.partition.plans import Plan, Room
from fade_flower.core.partition.savings import savings_for
from fade_flower.core.training.job import Job
from fade_flower.core.training.ways import HEADS_IN_TURN
from fade_flower.errors import FadeError
from fade_flower.federation.experiment import Experiment
from fade_flower.federation.strategies.modular import ModularStrategy


class FeDepth(ModularStrategy):
    """Each client trains all its modules, one after another."""

    norm_sharings = ("mean",)

    def attach(self, experiment: Experiment) -> None:
        super().attach(experiment)
        self._smaller = cache(self._beside_the_model)

    def prepare(self, experiment: Experiment) -> None:
        super().prepare(experiment)
        self.require("module-loss", "head", because="each module trains against its head")
        for key, value in (("secure-aggregation", False), ("encryption", "none")):
            self.require(key, value, because="clients would upload different heads")
        for each in experiment.plans_in_use:
            self.stages_of(each)

    def stages_of(self, dealt: Plan) -> Plan:
        """Return the plan whose modules a client trains in turn.

        A budget such as `2-modules` gives the cut, and takes the memory that it then needs.
        """
        if dealt.is_whole or dealt.has_given_cut:
            return dealt if dealt.is_whole else replace(dealt, way=HEADS_IN_TURN)
        smaller = self._smaller(dealt.budget, dealt.budget_bytes, dealt.sized_for)
        return replace(smaller, gpu=dealt.gpu)

    def _beside_the_model(self, budget: Budget, size: int, gpu: Gpu | None) -> Plan:
        costs = self.experiment.costs.on(gpu)
        for savings in savings_for(costs):
            if made := HEADS_IN_TURN.plan(Room(budget, size, costs, savings)):
                return made
        raise FadeError(
            "budgets: under fedepth a client holds the whole model, beside a module or its reply, "
            f"and {size_text(size)} is too little for that. Raise it, or choose fade-auto."
        )

    def assign(self, server_round: int, client: int) -> Job:
        return self.possible_jobs(server_round, client, self.plan_of(client))[0]

    def possible_jobs(self, server_round: int, client: int, plan: Plan) -> list[Job]:
        experiment, stages = self.experiment, self.stages_of(plan)
        return [experiment.job(server_round, client, stages, experiment.costs.whole)]

    def describe(self, plan: Plan) -> str:
        return ", then ".join(map(self.experiment.architecture.label, self.stages_of(plan).modules))
