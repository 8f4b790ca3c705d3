"""The Flower side of a strategy whose clients train different parts of the model."""

import logging
import math
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy
from numpy.random import Generator

from fade_flower.core.models.architecture import MODEL_ONLY, SERVER_STATE, Span, Tensors, under
from fade_flower.core.options.values import MAX_STEPS
from fade_flower.core.partition.plans import Plan
from fade_flower.core.seeds import rng
from fade_flower.core.training.job import Job
from fade_flower.core.training.methods import SHARED
from fade_flower.core.training.recipe import rate_share
from fade_flower.core.updates.aggregation import Updates, Work, rule_for
from fade_flower.core.updates.bounding import BOUNDED
from fade_flower.core.updates.server_optimisers import server_optimiser_for
from fade_flower.core.updates.sums import not_finite
from fade_flower.core.updates.transforms import BASE, lacking_bases, transforms_for
from fade_flower.errors import FadeError
from fade_flower.federation.experiment import Experiment
from fade_flower.federation.personal import LAST_ROUNDS, last_round
from fade_flower.federation.server import failures
from fade_flower.federation.server.collector import Collector, Outcome
from fade_flower.federation.server.evaluator import Evaluator
from fade_flower.federation.server.methods import ServerHalf
from fade_flower.federation.server.protection import Folder, Protection, store_place
from fade_flower.federation.server.roster import Roster
from fade_flower.federation.server.round_metrics import planned_cost, round_metrics
from fade_flower.federation.settings import Settings
from fade_flower.federation.strategies.announcing import announce
from fade_flower.federation.strategies.norm_calibration import calibrate_norms, check_calibration
from fade_flower.federation.strategies.statistics import check_measurable
from fade_flower.federation.wire.arrays import decode, encode, record_of

log = logging.getLogger(__name__)

UNPROTECTED = Protection(None, Collector)
CLIPPING_NORM = "clipping-norm"
RELEASED = MODEL_ONLY.removeprefix(SERVER_STATE)


def _is_state(name: str) -> bool:
    """Return whether the name is that of a strategy's state.

    Bases are not: they stay as they are for the whole run, whatever it does with its own.
    """
    return name.startswith(SERVER_STATE) and not name.startswith(BASE)


class ClientReport(NamedTuple):
    """Says what a client did in a round. `self.client_reports` has one for each that trained."""

    module: Span
    samples: int
    steps: int
    loss: float
    """The mean of its objective over those steps."""


class ModularStrategy(Strategy):
    """This is the base of all strategies here, and a Flower `Strategy`.

    A subclass says who trains what.

    Extend `Fade` or `FedAvg`, and override any of the methods below but `random`. Tensors that you
    put in the dict `self.state` are saved with each checkpoint, and are back after a resume.
    """

    state: Tensors
    """Saved with each checkpoint, and back in place after a resume."""
    norm_sharings: tuple[str, ...] = ("mean", "local", "measured")
    """The values of `norm-sharing` that the strategy works with."""
    uses_partitions = False
    """Each client trains a module of its own partition, and any of those would do."""
    needs_single_updates = False
    supports_privacy = False
    """What one client trains never depends on another. See `hooks.supports_privacy`."""
    evaluator: type[Evaluator] = Evaluator
    client_reports: Mapping[int, ClientReport] = MappingProxyType({})
    """These are from the round that is being combined. Under differential privacy, there are
    none."""

    def start(self, *args: Any, **kwargs: Any) -> Result:
        """Run Flower's own loop, once a run or `fade_flower.strategy` has named the model."""
        if hasattr(self, "experiment"):
            return super().start(*args, **kwargs)
        raise FadeError(
            f"{type(self).__name__} does not know the model yet. In a Flower app of your own, "
            f"start fade_flower.strategy({type(self).__name__}(), layers, recipe)."
        )

    def attach(self, experiment: Experiment) -> None:
        """Give the strategy its experiment.

        This is all that `possible_jobs` and `describe` need, so `fade plan` reads no data.
        """
        self.experiment, self.settings, self.state = experiment, experiment.settings, {}

    def prepare(self, experiment: Experiment) -> None:
        """Check the settings before anything is written. Call `super()`, then raise FadeError."""
        self.attach(experiment)
        settings = self.settings
        self.rule, self._warnings = rule_for(self.settings.sharing), failures.Warnings()
        self.optimiser = server_optimiser_for(
            *(settings.server_optimizer, settings.server_learning_rate, settings.server_momentum),
            *(experiment.classifiers(), settings.classifier_rate),
        )
        self._weighs = type(self).choose_weight is not ModularStrategy.choose_weight
        if self._weighs:
            self.require("aggregation", "mean", "fednova", because="that ignores weights")
        if self._weighs or self.needs_single_updates:
            self.rule = replace(self.rule, needs_singles=True)
        self._method = ServerHalf(experiment)
        self.keeps_state = settings.keeps_state or self._method.clients_keep_state
        self._privacy, self._collector_kind = experiment.protection(self) or UNPROTECTED
        self.require("norm-sharing", *self.norm_sharings)
        if self.settings.norm_sharing != "mean":
            check_measurable(experiment.architecture, self.settings.norm_sharing)
            check_calibration(experiment)

    def require(self, key: str, *allowed: object, because: str = "") -> None:
        if (value := self.settings.written()[key]) not in allowed:
            raise FadeError(
                f"{key}: {self.settings.strategy} does not work with {value!r}"
                f"{because and ', because '}{because}. Choose {' or '.join(map(repr, allowed))}."
            )

    def connect(self, roster: Roster, folder: Folder | None = None) -> None:
        """Give the strategy its nodes, and the folder in which it may keep records."""
        self.roster = roster
        self.store = store_place(folder) if folder and self.keeps_state else None
        self._make_collector = self._collector_kind.connect(roster, folder)
        if self._privacy and folder:
            self._privacy.open(folder)

    def random(self, purpose: str, *numbers: int) -> Generator:
        """Return a NumPy generator that depends only on the seed, the purpose and these numbers."""
        return rng(self.settings.seed, purpose, *numbers)

    def plan_of(self, client: int) -> Plan:
        return self.own_plan(self.experiment.plan_of(client, *self.roster.means(client)))

    def own_plan(self, dealt: Plan) -> Plan:
        """Return what the planner's plan for a budget comes to under this strategy."""
        return dealt

    def candidates(self) -> Sequence[int]:
        """Return the clients that may be sampled."""
        return self.roster.clients()

    def cohort(self, server_round: int) -> list[int]:
        """Return the clients that train in this round. The first round is number 1."""
        if not (clients := self.candidates()):
            raise FadeError(f"budgets: no client here can train under {self.settings.strategy}.")
        joined = max(0, len(clients) - self.settings.num_clients) * self.settings.growing_cohort
        size = min(self.settings.clients_per_round + joined, len(clients))
        drawn = self.random("cohort", server_round).choice(len(clients), size, False)
        cohort, gone = {clients[place] for place in drawn}, self.settings.withdrawn_clients
        # Stand-ins are drawn apart, so that a withdrawal leaves the other rounds as they were.
        if missing := len(cohort & gone):
            others = sorted(set(clients) - cohort - gone)
            cohort |= set(
                self.random("stand-in", server_round).permutation(others)[:missing].tolist()
            )
        return sorted(cohort - gone)

    def deal_modules(self, server_round: int, cohort: list[int]) -> None:
        """Decide for the whole cohort at once, before `assign` is asked about each client."""

    @abstractmethod
    def assign(self, server_round: int, client: int) -> Job:
        """Return the job that a sampled client trains."""

    def possible_jobs(self, server_round: int, client: int, plan: Plan) -> list[Job]:
        """Return each job that a client on this plan may be given in the course of a run."""
        modules = plan.trainable_modules(self.experiment.costs)
        return [self.experiment.job(server_round, client, plan, module) for module in modules]

    def choose_steps(self, server_round: int, client: int) -> int | None:
        """Return the client's local steps, or None to leave them to the settings."""
        return None

    def choose_objective_options(self, server_round: int, client: int) -> Mapping[str, object]:
        """Return options of the objective for this client, which win over `objective-options`."""
        return {}

    def choose_weight(self, server_round: int, client: int) -> float:
        """Return the weight of its update in each layer's mean: by default its sample count."""
        return self.client_reports[client].samples

    def log_round(self, metrics: Mapping[str, Any]) -> None:
        """Receive each round's line of `metrics.jsonl` on another thread, once it is saved."""

    def jobs(self, server_round: int) -> list[Job]:
        """Sample the round's cohort, and return a job for each of its clients."""
        experiment, privacy = self.experiment, self._privacy
        if privacy:
            cohort = privacy.cohort(server_round, self.candidates(), public=self.cohort)
        else:
            cohort = self.cohort(server_round)

        def move(job: Job, module: Span) -> Job | None:
            plan = self.plan_of(job.client)
            memory_plan = plan.memory_plan.get(module) or plan.fit(module, experiment.costs)
            return (
                experiment.job(server_round, job.client, plan, module, memory_plan)
                if memory_plan
                else None
            )

        self.deal_modules(server_round, cohort)
        gone = self.settings.withdrawn_clients
        jobs = [self.assign(server_round, client) for client in cohort if client not in gone]
        if self.uses_partitions:
            draws = self.random("groups", server_round)
            jobs = self._collector_kind.arrange(jobs, move, self.roster.least_group, draws)
        return list(map(self._as_chosen, jobs))

    def _as_chosen(self, job: Job) -> Job:
        steps = self.choose_steps(job.server_round, job.client)
        if steps is not None and steps not in range(1, MAX_STEPS + 1):
            raise FadeError(f"strategy: choose_steps gave {steps}, not from 1 to {MAX_STEPS:,}.")
        if steps and steps > self.settings.local_steps.most and job.memory_plan.features_first:
            job = replace(job, memory_plan=replace(job.memory_plan, features_first=False))
            if self.experiment.memory_of(job) > self.plan_of(job.client).budget_bytes:
                raise FadeError(
                    f"strategy: choose_steps gave {steps}, more than the budget {job.budget} was "
                    "planned for. Set local-steps to the most that it gives."
                )
        if options := self.choose_objective_options(job.server_round, job.client):
            objective = job.recipe.objective.with_options(options)
            job = replace(job, recipe=replace(job.recipe, objective=objective))
        norm = self._privacy.clipping_norm if self._privacy else 0
        return replace(job, steps=int(steps or job.steps), clipping_norm=norm)

    def outgoing(self, arrays: ArrayRecord, jobs: list[Job]) -> Mapping[str, Array]:
        """Return all the arrays that the jobs need, under the names that `Job.sent_as` gives."""
        return arrays

    def combine(self, server_round: int, current: Tensors, updates: Updates) -> Tensors:
        """Return the tensors that change, by name. `super()` gives those of `aggregation`."""
        return self.rule.combine(current, updates)

    def conclude(self, server_round: int, tensors: Tensors) -> Mapping[str, float]:
        """Receive the round's new model, and return numbers to add to the round's metrics."""
        return {}

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        """Begin a round, and return a message for each node with its jobs and their tensors."""
        own = {name: array for name, array in arrays.items() if _is_state(name)}
        self.state = decode(under(SERVER_STATE, own)) or self.state
        if self.settings.sharing.has_bases:
            layers = self.experiment.architecture.layers
            bases = lacking_bases(layers, self.settings.sharing, decode(arrays))
            arrays = ArrayRecord({**arrays, **encode(bases)})
        self.arrays = arrays
        failures.restore_budgets(self.roster, self.state)
        if self._privacy and CLIPPING_NORM in self.state:
            self._privacy.clipping_norm = float(self.state[CLIPPING_NORM])
        jobs = self.roster.hook.arrange(self.jobs(server_round))
        if self.rule.needs_singles:
            jobs = [replace(job, group=str(job.client)) for job in jobs]
        if zeros := self._method.lacking(jobs, arrays):
            self.arrays = arrays = record_of({**arrays, **encode(zeros)})
            self.state |= under(SERVER_STATE, zeros)
        self.collector = self.collector_of(jobs, self.outgoing(arrays, jobs))
        return self.collector.messages()

    def collector_of(self, jobs: list[Job], arrays: Mapping[str, Array]) -> Collector:
        if LAST_ROUNDS in self.state:
            jobs = [replace(job, last_round=self.last_round_for(job)) for job in jobs]
        costs = {job: planned_cost(job, self.experiment) for job in jobs}
        for job in (j for j in jobs if j.client in self.roster.devices and j.memory_plan.stores):
            costs[job] = costs[job]._replace(disk=self.experiment.disk_of(job))
        architecture, robust_from = self.experiment.architecture, self.rule.robust_from
        return self._make_collector(
            costs, arrays, architecture, self.roster, self.store, robust_from
        )

    def last_round_for(self, job: Job) -> int:
        """Return the round whose state the job's client is to load."""
        return last_round(self.state[LAST_ROUNDS], job.client)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord, MetricRecord]:
        """End a round, and return the new model with the strategy's state, and the metrics."""
        self.outcome = outcome = self.collector.collect(replies)
        failures.review(server_round, outcome, self.experiment, self.roster, self._warnings)

        privacy, current = self._privacy, decode(self.arrays)
        self.collector.decode(
            outcome, [*transforms_for(self.settings.sharing), *filter(None, [privacy])]
        )
        if privacy:  # The noise has moved every layer.
            updates = Updates(outcome.sums, [Work(frozenset(privacy.denominators), 1, 1)])
            metrics = privacy.conclude(server_round, outcome)
        else:
            updates = self._updates(server_round, outcome)
            metrics = round_metrics(outcome, self.experiment, self.plan_of)
            metrics.update(failures.device_metrics(outcome))
        changed = self.step(server_round, current, updates)
        arrays = {n: a for n, a in self.arrays.items() if not _is_state(n)}
        arrays |= encode(changed)
        if self.store:
            self._note_last_rounds(server_round, outcome)
        is_used = self.settings.validates(server_round) or self.settings.keeps(server_round)
        if self.settings.norm_sharing != "mean" and is_used:
            norms = calibrate_norms(self, server_round, arrays)
            self.state |= {RELEASED + name: tensor for name, tensor in norms.items()}
        if outcome.bounded:
            metrics[BOUNDED] = sorted(outcome.bounded)
        metrics.update(self.conclude(server_round, current | changed))
        arrays |= encode({SERVER_STATE + name: t for name, t in self.saved_state().items()})
        return record_of(arrays), metrics

    def _updates(self, server_round: int, outcome: Outcome) -> Updates:
        settings, work = self.settings, []
        self.client_reports = {
            job.client: ClientReport(
                job.module, r.samples, job.local_steps(settings, r.samples), r.loss
            )
            for job, r in outcome.done
        }
        for job, report in outcome.done:
            if not 0 <= (weight := self.choose_weight(server_round, job.client)) < math.inf:
                raise FadeError(f"strategy: choose_weight gave {weight} for client {job.client}.")
            if (factor := float(weight) / report.samples) != 1:
                own = outcome.sums.pop(job.group)
                shared = {name: own.pop(name) for name in list(own) if name.startswith(SHARED)}
                weighed = {name: each.times(factor) for name, each in own.items() if factor}
                outcome.sums[job.group] = weighed | shared
            effective_steps = job.recipe.effective_steps(self.client_reports[job.client].steps)
            work += (
                [Work(job.trainable(self.experiment.architecture), weight, effective_steps)]
                if weight
                else []
            )
        return Updates(outcome.sums, work)

    def saved_state(self) -> Tensors:
        if not self._privacy:
            return self.state | failures.saved_budgets(self.roster)
        # Without the lowered budgets, which would show that their clients were sampled.
        norm = torch.tensor(self._privacy.clipping_norm, dtype=torch.float64)
        return self.state | ({CLIPPING_NORM: norm} if self.settings.dp_clipping_quantile else {})

    def own_schedule(self, server_round: int) -> tuple[Settings, int]:
        """Return the settings whose schedule this round follows, and its number within that."""
        return self.settings, server_round

    def step(self, server_round: int, current: Tensors, updates: Updates) -> Tensors:
        """Combine the updates, take the server's step, and return the tensors that change."""
        changed = self.combine(server_round, current, updates)
        self.state |= self._method.take(changed, current, self.outcome, len(self.roster.devices))
        trainable = frozenset().union(*(work.trainable for work in updates.work))
        means = {name: tensor for name, tensor in changed.items() if name in trainable}
        share = rate_share(*self.own_schedule(server_round))
        moved, state = self.optimiser.step(current, means, self.state, share)
        changed |= moved
        self.state |= state
        for name in not_finite(changed):
            raise FadeError(
                f"The server's step made {name} infinite in round {server_round}. "
                "Lower learning-rate, server-learning-rate or server-momentum."
            )
        return changed

    def _note_last_rounds(self, server_round: int, outcome: Outcome) -> None:
        rounds = self.state.get(LAST_ROUNDS, torch.zeros(0, dtype=torch.int32))
        size = max(len(rounds), self.settings.num_clients, max(outcome.trained) + 1)
        self.state[LAST_ROUNDS] = rounds = F.pad(rounds, (0, size - len(rounds)))
        rounds[list(outcome.trained)] = server_round

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        """Return no messages, since the round loop evaluates for every strategy alike."""
        return []

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> None:
        return None

    def describe(self, plan: Plan) -> str:
        """Say what the clients on a budget do."""
        return " | ".join(map(self.experiment.architecture.label, plan.modules))

    def summary(self) -> None:
        announce(self)
        if self._privacy:
            log.info("  with differential privacy, at noise %g", self._privacy.multiplier)
