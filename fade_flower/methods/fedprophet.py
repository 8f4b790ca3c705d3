"""FedProphet (Tang et al., MLSys 2025, arXiv:2409.08372).

All clients share one partition, whose modules are trained one after another. A module's features
are attacked in L2, as far as an attack on the module before can move them, times alpha.
The warm-up of each stage, the steps of alpha and the score of a stage's best model follow the
authors' code. `docs/strategies.md` lists the differences.
"""

from collections.abc import Mapping
from dataclasses import astuple, replace
from functools import cache, cached_property
from typing import Annotated

import torch
from pydantic import Field
from pydantic.dataclasses import dataclass

from fade_flower.core.evaluation.accuracy import Score
from fade_flower.core.evaluation.sizing import TooLittleMemory, bytes_per_image, fitting_batch
from fade_flower.core.evaluation.stages import displacement, stage_score
from fade_flower.core.models.architecture import SERVER_STATE, Span, Tensors, names_of, under
from fade_flower.core.partition.cuts import Partition, packed_greedily
from fade_flower.core.partition.plans import Plan
from fade_flower.core.training.job import Job
from fade_flower.core.training.recipe import RoundRecipe, attack_step_share, radius_share
from fade_flower.core.updates.aggregation import Updates
from fade_flower.core.updates.server_optimisers import STATE
from fade_flower.errors import FadeError
from fade_flower.federation.experiment import Experiment
from fade_flower.federation.settings import Settings
from fade_flower.federation.strategies.modular import ModularStrategy

ALPHA_STEP, RATIO_TOLERANCE, SCORES_IN_A_MEAN = 0.1, 0.05, 5
BEST, SCORES = "best/", "scores"


@dataclass(frozen=True)
class Stage:
    """Holds the state of a stage.

    A checkpoint has the fields in their order, so new ones go last.
    """

    number: int = 0
    first_round: int = 1
    alpha: float = 0
    shift: float = 0
    """d: the mean displacement that an attack can cause in this module's input."""
    ratio: float = 0
    """This is clean over robust accuracy, in the best model of the stage before."""
    best: float = 0
    stale_rounds: int = 0
    best_ratio: float = 1

    def scored(self, clean: int, robust: int) -> "Stage":
        if (merit := clean + (self.ratio or 1) * robust) > self.best:
            return replace(self, best=merit, stale_rounds=0, best_ratio=clean / max(1, robust))
        return replace(self, stale_rounds=self.stale_rounds + 1)

    def adapted(self, ratio: float, least_alpha: float) -> "Stage":
        """Attack harder if robustness lags behind the last stage's, and softer if accuracy does."""
        direction = (ratio > self.ratio * (1 + RATIO_TOLERANCE)) - (
            ratio < self.ratio * (1 - RATIO_TOLERANCE)
        )
        return replace(self, alpha=max(least_alpha, self.alpha + direction * ALPHA_STEP))


@dataclass(config={"extra": "forbid"})
class FedProphet(ModularStrategy):
    """All clients train one module after another, in stages."""

    alpha: Annotated[float, Field(ge=0.1, allow_inf_nan=False)] = 0.3
    """Where it starts in each stage, and the least that it becomes."""
    patience: Annotated[int, Field(ge=0)] = 0
    """Rounds without a better validation, after which a module is frozen. 0: a tenth of a stage."""
    validation_samples: Annotated[int, Field(ge=1)] = 200

    def prepare(self, experiment: Experiment) -> None:
        super().prepare(experiment)
        self.require("norm-sharing", "mean", because="the server validates each module")
        self.require("module-loss", "head", because="each stage trains against its head")
        self.require("attack-on", "features", because="its radii on features are its method")
        self.require("collapse-guard", False, because="it goes back to each stage's best by itself")
        if experiment.data is None:
            raise FadeError("data-dir: fedprophet validates each module on the server's images.")
        self.images = experiment.data.validation.sample(self.validation_samples)
        self.failure: TooLittleMemory | None = None
        if self.settings.schedule_length < len(self.modules):
            raise FadeError(
                f"num-server-rounds: fedprophet needs {len(self.modules)}, one for each module."
            )

    @cached_property
    def modules(self) -> Partition:
        """Return the modules, one for each stage."""
        experiment = self.experiment
        plans, costs = experiment.plans_in_use, experiment.costs
        fits_all = cache(lambda module: all(plan.fit(module, costs) for plan in plans))
        if not (modules := packed_greedily(costs.whole.stop, fits_all)):
            raise FadeError(
                "budgets: fedprophet needs one partition that fits them all, and there is none. "
                "Give them all in bytes."
            )
        return tuple(filter(experiment.architecture.trains, modules))

    @property
    def stage(self) -> Stage:
        saved = self.state.get("stage")
        return Stage() if saved is None else Stage(*saved.tolist())

    def allowance(self, stage: Stage) -> int:
        """Return the rounds that are left, shared evenly among the modules that are."""
        rounds = self.settings.schedule_length - stage.first_round + 1
        return max(1, rounds // (len(self.modules) - stage.number))

    def own_schedule(self, server_round: int) -> tuple[Settings, int]:
        """Return the stage's settings, and the round within it.

        Each stage has the whole schedule, with its warm-up.
        """
        stage = self.stage
        settings = self.settings.model_copy(update={"schedule_rounds": self.allowance(stage)})
        return settings, server_round - stage.first_round + 1

    def recipe(self, server_round: int, module: Span) -> RoundRecipe:
        stage, schedule = self.stage, self.own_schedule(server_round)
        recipe = self.experiment.recipe(*schedule, module)
        if stage.number == 0:
            return recipe
        radius = stage.alpha * stage.shift * radius_share(*schedule)
        step_size = radius * max(0.25, attack_step_share(self.settings, recipe.attack.steps))
        attack = replace(recipe.attack, norm="l2", radius=radius, step_size=step_size)
        return replace(recipe, attack=attack)

    def assign(self, server_round: int, client: int) -> Job:
        if self.failure:
            raise self.failure
        job = self._job(server_round, client, self.plan_of(client), self.stage.number)
        return replace(job, recipe=self.recipe(server_round, job.module))

    def possible_jobs(self, server_round: int, client: int, plan: Plan) -> list[Job]:
        return [self._job(server_round, client, plan, stage) for stage in range(len(self.modules))]

    def _job(self, server_round: int, client: int, plan: Plan, stage: int) -> Job:
        """Return the client's job in this stage.

        A client with room to spare adds the modules that follow.
        """
        ahead = self.modules[stage:]
        for last in reversed(ahead):
            module = Span(ahead[0].start, last.stop)
            if memory_plan := plan.fit(module, self.experiment.costs):
                return self.experiment.job(server_round, client, plan, module, memory_plan)
        raise FadeError(
            f"budgets: client {client} has {plan.budget}, too little for fedprophet's modules. "
            "They are cut for the least of the run's budgets, so list this one there."
        )

    def step(self, server_round: int, current: Tensors, updates: Updates) -> Tensors:
        changed = super().step(server_round, current, updates)
        self._metrics = {"stage": self.stage.number, "alpha": self.stage.alpha}
        try:
            return changed | self._validate(server_round, current | changed)
        except TooLittleMemory as error:  # It ends the next round, by when this one is saved.
            self.failure = error
            return changed

    def conclude(self, server_round: int, tensors: Tensors) -> Mapping[str, float]:
        return self._metrics

    def _validate(self, server_round: int, tensors: Tensors) -> Tensors:
        """Validate the stage's module, and return the stage's best tensors if it ends here."""
        stage, (settings, own_round) = self.stage, self.own_schedule(server_round)
        rounds = settings.schedule_length
        if own_round < rounds and radius_share(settings, own_round) < 1:
            return {}
        costs, device = self.experiment.costs, self.experiment.device
        module, batch = self.modules[stage.number], fitting_batch(bytes_per_image(costs), device)
        parts = costs.parts(Span(0, module.stop))
        images = self.images.for_model(tensors)
        score = stage_score(parts, tensors, images, self.settings, device, batch)
        if not (stage := stage.scored(score.clean, score.robust)).stale_rounds:
            self.state |= {BEST + name: t for name, t in self._changing(tensors, module).items()}
        ratio, tenth = self._mean_ratio(score), max(1, rounds // 10)
        if stage.number and own_round % tenth == 0:
            stage = stage.adapted(ratio, self.alpha)

        # The last stage has all the rounds that are left, and a run that is extended carries it on.
        best, is_last = Tensors(), module == self.modules[-1]
        has_stalled = stage.stale_rounds >= (self.patience or max(tenth, SCORES_IN_A_MEAN))
        if server_round == self.settings.schedule_length and is_last:
            best = self._take_best()
        elif not is_last and (own_round >= rounds or has_stalled):
            tensors = tensors | (best := self._take_best())
            attack, layers = self.recipe(server_round, module).attack, costs.architecture.layers
            shift = displacement(layers, module, tensors, images, attack, device, batch)
            stage = Stage(stage.number + 1, server_round + 1, self.alpha, shift, stage.best_ratio)
        self.state["stage"] = torch.tensor(astuple(stage), dtype=torch.float64)
        return best

    def _changing(self, tensors: Tensors, module: Span) -> Tensors:
        """Return the tensors that any client may train in this module's stage."""
        layers = self.experiment.architecture.layers
        fixed = set(names_of(layers[: module.start])).union(*(layer.frozen for layer in layers))
        return {
            n: t for n, t in tensors.items() if n not in fixed and not n.startswith(SERVER_STATE)
        }

    def _mean_ratio(self, score: Score) -> float:
        """Return the ratio of clean to robust accuracy, over this validation and the last few."""
        latest = torch.tensor([[score.clean, score.robust]])
        scores = torch.cat([self.state.get(SCORES, latest[:0]), latest])[-SCORES_IN_A_MEAN:]
        self.state[SCORES] = scores
        clean, robust = scores.sum(dim=0).tolist()
        return float(clean / max(1, robust))

    def _take_best(self) -> Tensors:
        """Take the stage's best tensors out of the state.

        The state of the server's optimiser goes too, since it belongs to the model that is given
        up.
        """
        best, spent = under(BEST, self.state), (BEST, SCORES, *STATE)
        self.state = {name: t for name, t in self.state.items() if not name.startswith(spent)}
        return best

    def describe(self, plan: Plan) -> str:
        labels = ", then ".join(map(self.experiment.architecture.label, self.modules))
        return labels + (", each with all that follow" if plan.is_whole else "")
