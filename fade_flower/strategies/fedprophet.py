"""FedProphet (Tang et al., MLSys 2025, arXiv:2409.08372).

All clients share one partition, whose modules are trained one after another. A module's features
are attacked in L2, as far as an attack on the module before can move them, times alpha.
"""

from collections.abc import Mapping
from dataclasses import astuple, replace
from functools import cache

import torch
from pydantic import Field
from pydantic.dataclasses import dataclass

from fade_flower.errors import FadeError
from fade_flower.evaluation.cascade import cascade_score, displacement
from fade_flower.evaluation.sizing import TooLittleMemory, bytes_per_image, fitting_batch
from fade_flower.experiment import Experiment
from fade_flower.models.architecture import Span, Tensors
from fade_flower.partition.cuts import packed_greedily
from fade_flower.partition.plans import Plan
from fade_flower.strategies.modular import ModularStrategy
from fade_flower.training.job import Job
from fade_flower.training.recipe import Recipe

ALPHA_STEP, LEAST_ALPHA, RATIO_TOLERANCE = 0.1, 0.1, 0.05


@dataclass(frozen=True)
class Stage:
    number: int = 0
    first_round: int = 1
    alpha: float = 0
    shift: float = 0
    """d: the mean displacement that an attack can cause in this module's input."""
    ratio: float = 0
    """Of clean to robust accuracy, when the stage before ended."""
    best: float = 0
    stale_rounds: int = 0

    def adapted(self, ratio: float) -> "Stage":
        """Attack harder if robustness lags behind the last stage's, and softer if accuracy does."""
        direction = (ratio > self.ratio * (1 + RATIO_TOLERANCE)) - (
            ratio < self.ratio * (1 - RATIO_TOLERANCE)
        )
        return replace(self, alpha=min(1, max(LEAST_ALPHA, self.alpha + direction * ALPHA_STEP)))


@dataclass(config={"extra": "forbid"})
class FedProphet(ModularStrategy):
    alpha: float = Field(0.3, ge=LEAST_ALPHA, le=1)
    patience: int = Field(20, ge=1)
    """Rounds without a better validation, after which a module is frozen."""
    validation_samples: int = Field(200, ge=1)

    def prepare(self, experiment: Experiment) -> None:
        super().prepare(experiment)
        self.require("norm-sharing", "mean", because="the server validates each module")
        self.require("module-loss", "head", because="each stage trains against its head")
        self.require("attack-on", "features", because="its radii on features are its method")
        if experiment.data is None:
            raise FadeError("data-dir: fedprophet validates each module on the server's images.")
        self.images = experiment.data.validation.sample(self.validation_samples)
        self.failure: TooLittleMemory | None = None
        plans, costs = experiment.plans_in_use, experiment.costs
        fits_all = cache(lambda module: all(plan.fit(module, costs) for plan in plans))
        self.modules = packed_greedily(costs.whole.stop, fits_all) or ()
        if not self.modules:
            raise FadeError(
                "budgets: fedprophet needs one partition that fits them all, and there is none. "
                "Give them all in bytes."
            )
        self.modules = tuple(filter(experiment.architecture.trains, self.modules))
        if self.settings.schedule_length < len(self.modules):
            raise FadeError(
                f"num-server-rounds: fedprophet needs {len(self.modules)}, one for each module."
            )

    @property
    def stage(self) -> Stage:
        saved = self.state.get("stage")
        return Stage() if saved is None else Stage(*saved.tolist())

    def allowance(self, stage: Stage) -> int:
        """The rounds that are left, shared evenly among the modules that are."""
        rounds = self.settings.schedule_length - stage.first_round + 1
        return max(1, rounds // (len(self.modules) - stage.number))

    def recipe(self, server_round: int, module: Span) -> Recipe:
        """Each stage has the learning rate's whole schedule. Only the first has the ramp."""
        stage = self.stage
        own = {"schedule_rounds": self.allowance(stage)}
        settings = self.settings.model_copy(update=own)
        recipe = self.experiment.recipe(settings, server_round - stage.first_round + 1, module)
        if stage.number == 0:
            return recipe
        radius = stage.alpha * stage.shift
        step_size = radius * max(0.25, min(1.25, 2.5 / recipe.attack.steps))
        attack = replace(recipe.attack, norm="l2", radius=radius, step_size=step_size)
        return replace(recipe, attack=attack)

    def assign(self, server_round: int, client: int) -> Job:
        """A client with room to spare adds the modules that follow."""
        if self.failure:
            raise self.failure
        plan, ahead = self.plan_of(client), self.modules[self.stage.number :]
        for last in reversed(ahead):
            module = Span(ahead[0].start, last.stop)
            if memory_plan := plan.fit(module, self.experiment.costs):
                job = self.experiment.job(server_round, client, plan, module, memory_plan)
                return replace(job, recipe=self.recipe(server_round, module))
        raise FadeError(
            f"budgets: client {client} has {plan.budget}, too little for fedprophet's modules. "
            "They are cut for the least of the run's budgets, so list this one there."
        )

    def conclude(self, server_round: int, tensors: Tensors) -> Mapping[str, float]:
        metrics = {"stage": self.stage.number, "alpha": self.stage.alpha}
        try:
            self._validate(server_round, tensors)
        except TooLittleMemory as error:  # It ends the next round, by when this one is saved.
            self.failure = error
        return metrics

    def _validate(self, server_round: int, tensors: Tensors) -> None:
        stage, costs = self.stage, self.experiment.costs
        module, device = self.modules[stage.number], self.experiment.device
        parts, batch = (
            costs.parts(Span(0, module.stop)),
            fitting_batch(bytes_per_image(costs), device),
        )
        score = cascade_score(parts, tensors, self.images, self.settings, device, batch)
        ratio, merit = score.clean / max(1, score.robust), score.clean + score.robust
        stale_rounds = 0 if merit > stage.best else stage.stale_rounds + 1
        is_over = server_round - stage.first_round + 1 >= self.allowance(stage)
        if module != self.modules[-1] and (is_over or stale_rounds >= self.patience):
            attack, layers = self.recipe(server_round, module).attack, costs.architecture.layers
            shift = displacement(layers, module, tensors, self.images, attack, device, batch)
            stage = Stage(stage.number + 1, server_round + 1, self.alpha, shift, ratio)
        else:
            stage = stage.adapted(ratio) if stage.number else stage
            stage = replace(stage, best=max(merit, stage.best), stale_rounds=stale_rounds)
        self.state["stage"] = torch.tensor(astuple(stage), dtype=torch.float64)

    def describe(self, plan: Plan) -> str:
        labels = ", then ".join(map(self.experiment.architecture.label, self.modules))
        return labels + (", each with all that follow" if plan.is_whole else "")
