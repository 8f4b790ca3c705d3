"""The Flower side of a strategy whose clients train different parts of the model."""

import logging
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from fade_flower.errors import FadeError
from fade_flower.experiment import Experiment
from fade_flower.federation.dispatch import Dispatch, Outcome
from fade_flower.federation.messages import decode, encode
from fade_flower.federation.roster import Roster
from fade_flower.federation.sums import Sums
from fade_flower.models.architecture import Tensors
from fade_flower.seeds import rng
from fade_flower.training.local import Job, Trained

log = logging.getLogger(__name__)


class ModularStrategy(Strategy):
    """A subclass says who trains what, and how updates combine. This class does the rest."""

    def __init__(self, experiment: Experiment, roster: Roster) -> None:
        self.experiment, self.settings, self.roster = experiment, experiment.settings, roster
        self._dispatch: Dispatch

    @abstractmethod
    def assign(self, server_round: int, client: int) -> Job:
        """What a sampled client trains."""

    @staticmethod
    @abstractmethod
    def contribute(trained: Trained) -> Sums:
        """On the node: one client's terms of the sums."""

    @abstractmethod
    def combine(self, current: Tensors, sums: Sums) -> Tensors:
        """On the server: the tensors that change, from the finished sums."""

    def cohort(self, server_round: int) -> list[int]:
        clients = self.roster.clients()
        size = min(self.settings.clients_per_round, len(clients))
        drawn = rng(self.settings.seed, "cohort", server_round).choice(len(clients), size, False)
        return sorted(clients[place] for place in drawn)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        self.roster.refresh()
        if not self.roster.nodes:
            self.roster.gather()
        jobs = [self.assign(server_round, client) for client in self.cohort(server_round)]
        self._dispatch = Dispatch(jobs, arrays, self.experiment.architecture, self.roster)
        return self._dispatch.messages()

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord, MetricRecord]:
        outcome = self._dispatch.collect(replies)
        if not outcome.trained:
            reason, _ = Counter(outcome.failed.values()).most_common(1)[0]
            raise FadeError(f"Every client failed in round {server_round}: {reason}")
        for client, reason in sorted(outcome.failed.items()):
            log.warning("Round %d goes on without client %d: %s", server_round, client, reason)
        arrays = self._dispatch.arrays
        changed = self.combine(decode(arrays), outcome.sums)
        return ArrayRecord({**arrays, **encode(changed)}), self._metrics(outcome)

    def _metrics(self, outcome: Outcome) -> MetricRecord:
        done = [job for job in outcome.jobs if job.client in outcome.trained]
        reports = [outcome.trained[job.client] for job in done]
        samples = sum(report.samples for report in reports)
        layers = range(len(self.experiment.architecture.layers))
        return MetricRecord(
            {
                "loss": sum(report.loss * report.samples for report in reports) / samples,
                "clients": [job.client for job in done],
                "module_starts": [job.module.start for job in done],
                "module_stops": [job.module.stop for job in done],
                "layer_clients": [sum(at in range(*job.module) for job in done) for at in layers],
                "failed_clients": sorted(outcome.failed),
            }
        )

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        """Nothing: the round loop evaluates, for every strategy alike."""
        return []

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> None:
        return None

    def summary(self) -> None:
        settings, architecture = self.settings, self.experiment.architecture
        log.info(
            "%s trains %s on %s (%d classes, %s): %d clients, %d a round",
            *(type(self).__name__, settings.model, settings.dataset),
            *(len(architecture.spec.classes), "x".join(map(str, architecture.spec.shape))),
            *(settings.num_clients, settings.clients_per_round),
        )
        clients = range(settings.num_clients)
        plans = [self.experiment.plan_of(c, self.roster.own_budget(c)) for c in clients]
        by_budget = {plan.budget: plan for plan in plans}
        for budget, count in Counter(plan.budget for plan in plans).most_common():
            modules = " | ".join(map(architecture.label, by_budget[budget].modules))
            log.info("  %d on %s: %s", count, budget, modules)
