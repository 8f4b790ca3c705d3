"""The Flower side of a strategy whose clients train different parts of the model."""

import logging
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy
from numpy.random import Generator

from fade_flower.errors import FadeError
from fade_flower.evaluation.personal import LAST_ROUNDS, last_round
from fade_flower.experiment import Experiment
from fade_flower.federation.aggregation import Updates, rule_for, with_momentum
from fade_flower.federation.arrays import decode, encode
from fade_flower.federation.dispatch import Dispatch, Outcome
from fade_flower.federation.examiner import Examiner
from fade_flower.federation.messages import store_place
from fade_flower.federation.roster import Roster
from fade_flower.federation.sums import not_finite
from fade_flower.models.architecture import MODEL_ONLY, SERVER_STATE, Tensors, under
from fade_flower.partition.planner import Plan
from fade_flower.runs.folder import RunFolder
from fade_flower.seeds import rng
from fade_flower.strategies import attendance
from fade_flower.strategies.census import check_census, take_census
from fade_flower.strategies.ledger import planned_cost, round_metrics, updates_of
from fade_flower.strategies.statistics import check_measurable
from fade_flower.training.job import Job

log = logging.getLogger(__name__)

VELOCITY = "velocity/"
RELEASED = MODEL_ONLY.removeprefix(SERVER_STATE)


class ModularStrategy(Strategy):
    """A subclass says who trains what. The settings choose the other parts, and this class does
    the rest. `docs/strategies.md` lists the methods that a subclass may override."""

    state: Tensors
    """Saved with each checkpoint, and back in place after a resume."""
    norm_sharings: tuple[str, ...] = ("mean", "local", "measured")
    """The values of `norm-sharing` that the strategy works with."""
    dispatcher: type[Dispatch] = Dispatch
    examiner: type[Examiner] = Examiner

    def prepare(self, experiment: Experiment) -> None:
        """Before anything is written. Raises FadeError for settings that make no sense."""
        self.experiment, self.settings, self.state = experiment, experiment.settings, {}
        self.rule, self._attendance = rule_for(self.settings), attendance.Warnings()
        self.require("norm-sharing", *self.norm_sharings)
        if self.settings.norm_sharing != "mean":
            check_measurable(experiment.architecture, self.settings.norm_sharing)
            check_census(experiment)

    def require(self, key: str, *allowed: object, because: str = "") -> None:
        if (value := self.settings.written()[key]) not in allowed:
            raise FadeError(
                f"{key}: {self.settings.strategy} does not work with {value!r}"
                f"{because and ', because '}{because}. Choose {' or '.join(map(repr, allowed))}."
            )

    def connect(self, roster: Roster, folder: RunFolder | None = None) -> None:
        self.roster = roster
        self.store = store_place(self.settings, folder) if folder else None

    def random(self, purpose: str, *numbers: int) -> Generator:
        """The same draws for the same seed, purpose and numbers, such as round and client."""
        return rng(self.settings.seed, purpose, *numbers)

    def plan_of(self, client: int) -> Plan:
        return self.experiment.plan_of(client, *self.roster.means(client))

    def candidates(self) -> Sequence[int]:
        """The clients that may be sampled."""
        return self.roster.clients()

    def cohort(self, server_round: int) -> list[int]:
        if not (clients := self.candidates()):
            raise FadeError(f"budgets: no client here can train under {self.settings.strategy}.")
        size = min(self.settings.clients_per_round, len(clients))
        drawn = self.random("cohort", server_round).choice(len(clients), size, False)
        cohort, gone = {clients[place] for place in drawn}, self.settings.withdrawn_clients
        # Stand-ins are drawn apart, so that a withdrawal leaves the other rounds as they were.
        if missing := len(cohort & gone):
            others = sorted(set(clients) - cohort - gone)
            cohort |= set(
                self.random("stand-in", server_round).permutation(others)[:missing].tolist()
            )
        return sorted(cohort - gone)

    @abstractmethod
    def assign(self, server_round: int, client: int) -> Job:
        """What a sampled client trains."""

    def jobs(self, server_round: int) -> list[Job]:
        gone = self.settings.withdrawn_clients
        return [self.assign(server_round, c) for c in self.cohort(server_round) if c not in gone]

    def outgoing(self, arrays: ArrayRecord, jobs: list[Job]) -> Mapping[str, Array]:
        """All that the jobs need, under the names that `Job.sent_as` gives."""
        return arrays

    def combine(self, server_round: int, current: Tensors, updates: Updates) -> Tensors:
        """The tensors that change."""
        return self.rule.combine(current, updates)

    def conclude(self, server_round: int, tensors: Tensors) -> Mapping[str, float]:
        """Given the round's new model. What it returns joins the round's metrics."""
        return {}

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        self.arrays, self.state = arrays, decode(under(SERVER_STATE, arrays)) or self.state
        attendance.restore_budgets(self.roster, self.state)
        jobs = self.roster.watcher.arrange(self.jobs(server_round))
        if self.rule.needs_singles:
            jobs = [replace(job, group=str(job.client)) for job in jobs]
        self.dispatch = self.dispatch_of(jobs, self.outgoing(arrays, jobs))
        return self.dispatch.messages()

    def dispatch_of(self, jobs: list[Job], arrays: Mapping[str, Array]) -> Dispatch:
        if LAST_ROUNDS in self.state:
            jobs = [replace(job, last_round=self.last_round_for(job)) for job in jobs]
        costs = {job: planned_cost(job, self.experiment) for job in jobs}
        return self.dispatcher(costs, arrays, self.experiment.architecture, self.roster, self.store)

    def last_round_for(self, job: Job) -> int:
        """The round whose state its client is to load."""
        return last_round(self.state[LAST_ROUNDS], job.client)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord, MetricRecord]:
        self.outcome = outcome = self.dispatch.collect(replies)
        attendance.review(server_round, outcome, self.experiment, self.roster, self._attendance)

        current = decode(self.arrays)
        changed = self.step(server_round, current, updates_of(outcome, self.experiment))
        arrays = {n: a for n, a in self.arrays.items() if not n.startswith(SERVER_STATE)}
        arrays |= encode(changed)
        if self.store:
            self._note_last_rounds(server_round, outcome)
        if self.settings.norm_sharing != "mean" and self.settings.validates(server_round):
            norms = take_census(self, server_round, arrays)
            self.state |= {RELEASED + name: tensor for name, tensor in norms.items()}
        metrics = self.metrics(server_round, outcome)
        metrics.update(self.conclude(server_round, current | changed))
        arrays |= encode({SERVER_STATE + name: t for name, t in self.saved_state().items()})
        return ArrayRecord(arrays), metrics

    def metrics(self, server_round: int, outcome: Outcome) -> MetricRecord:
        metrics = round_metrics(outcome, self.experiment, self.plan_of)
        metrics.update(attendance.device_metrics(outcome))
        return metrics

    def saved_state(self) -> Tensors:
        return self.state | attendance.saved_budgets(self.roster)

    def step(self, server_round: int, current: Tensors, updates: Updates) -> Tensors:
        changed = self.combine(server_round, current, updates)
        if momentum := self.settings.server_momentum:
            learnt = changed.keys() & {name for work in updates.work for name in work.learnt}
            moved, velocities = with_momentum(
                current, changed, under(VELOCITY, self.state), sorted(learnt), momentum
            )
            changed |= moved
            self.state |= {VELOCITY + name: velocity for name, velocity in velocities.items()}
        for name in not_finite(changed):
            raise FadeError(
                f"The server's step made {name} infinite in round {server_round}. "
                "Lower learning-rate, or the server's own rate or momentum."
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
        """Nothing: the round loop evaluates, for every strategy alike."""
        return []

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> None:
        return None

    def describe(self, plan: Plan) -> str:
        """What the clients on a budget do."""
        return " | ".join(map(self.experiment.architecture.label, plan.modules))

    def summary(self) -> None:
        settings, spec = self.settings, self.experiment.architecture.spec
        log.info(
            "%s trains %s on %s (%d classes, %s): %d clients, %d a round",
            *(settings.strategy, settings.model, settings.dataset),
            *(len(spec.classes), "x".join(map(str, spec.shape))),
            *(settings.num_clients, settings.clients_per_round),
        )
        plans = list(map(self.plan_of, self.roster.clients()))
        by_budget = {plan.budget: plan for plan in plans}
        for budget, count in Counter(plan.budget for plan in plans).most_common():
            log.info("  %d on %s: %s", count, budget, self.describe(by_budget[budget]))
