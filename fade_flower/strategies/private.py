"""Client-level differential privacy, as a part that stacks on a strategy.

DP-FedAvg (McMahan et al., 2018) for each layer. `docs/privacy.md` says what it protects.
"""

import logging
from collections import Counter, defaultdict
from dataclasses import replace

import torch
from flwr.app import MetricRecord

from fade_flower.errors import FadeError
from fade_flower.experiment import Experiment
from fade_flower.federation.aggregation import Updates, Work
from fade_flower.federation.dispatch import Outcome
from fade_flower.federation.roster import Roster
from fade_flower.federation.rounds import NoMoreRounds
from fade_flower.models.architecture import Span, Tensors
from fade_flower.privacy import mechanism
from fade_flower.privacy.accounting import PrivacyAccountant, Spent
from fade_flower.runs.folder import RunFolder
from fade_flower.strategies import attendance
from fade_flower.strategies.fade import Fade
from fade_flower.strategies.ledger import expected_metrics
from fade_flower.strategies.modular import ModularStrategy
from fade_flower.strategies.statistics import check_no_statistics
from fade_flower.training.job import Job

log = logging.getLogger(__name__)

NORM = "clipping-norm"


class Private(ModularStrategy):
    def prepare(self, experiment: Experiment) -> None:
        super().prepare(experiment)
        check_no_statistics(experiment.architecture)
        self.accountant, self._failures = PrivacyAccountant(self.settings), 0
        self.denominators = self._denominators()

    def expected_jobs(self, server_round: int) -> dict[Job, float]:
        """How many of each a round has on average, by the settings alone."""
        experiment, counts = self.experiment, defaultdict[Job, float](float)
        for client, clients in experiment.typical_clients.items():
            own = experiment.plan_of(client) if isinstance(self, Fade) else experiment.whole_plan
            for module in own.modules:
                job = experiment.job(server_round, 0, own, module)
                counts[job] += self.accountant.rate * clients / len(own.modules)
        return counts

    def _denominators(self) -> dict[str, float]:
        """A head that no budget foresees is noised too, since a device may cut there."""
        experiment, expected = self.experiment, defaultdict[str, float](float)
        for job, count in self.expected_jobs(1).items():
            for name in job.learnt(experiment.architecture):
                expected[name] += count
        stops = range(1, experiment.costs.whole.stop + 1)
        parts = (part for stop in stops for part in experiment.costs.parts(Span(stop - 1, stop)))
        cohort = self.settings.clients_per_round
        return {name: expected.get(name, cohort) for part in parts for name in part.learnt}

    def connect(self, roster: Roster, folder: RunFolder | None = None) -> None:
        super().connect(roster, folder)
        assert folder
        has_begun = folder.privacy.exists() or folder.rounds_done()
        self.folder, self.spent = folder, Spent.read(folder.privacy) if has_begun else Spent()
        self._publish()

    def _publish(self) -> None:
        accountant = self.accountant
        self.spent.write(self.folder.privacy)
        privacy = {
            "epsilon": accountant.epsilon(self.spent),
            "delta": accountant.delta,
            "noise_multiplier": accountant.multiplier,
            "sampling_rate": accountant.rate if accountant.is_sampling_secret else None,
            "rounds": self.spent.rounds,
        }
        self.folder.update_summary(privacy=privacy)

    @property
    def clipping_norm(self) -> float:
        return float(self.state.get(NORM, self.settings.dp_clipping_norm))

    def cohort(self, server_round: int) -> list[int]:
        accountant, limit = self.accountant, self.settings.dp_epsilon
        if accountant.is_sampling_secret:
            cohort = mechanism.poisson_sample(self.candidates(), accountant.rate)
            self._then_spent = self.spent.after([])
        else:
            self._then_spent = self.spent.after(cohort := super().cohort(server_round))
        if 0 < limit < accountant.epsilon(self._then_spent):
            raise NoMoreRounds(f"round {server_round} would pass dp-epsilon, {limit:g}")
        return cohort

    def jobs(self, server_round: int) -> list[Job]:
        return [replace(j, clipping_norm=self.clipping_norm) for j in super().jobs(server_round)]

    def step(self, server_round: int, current: Tensors, updates: Updates) -> Tensors:
        """The spending is on disk before there is anything to see. Momentum moves every layer."""
        self.spent = self._then_spent
        self._publish()
        everything = Work(frozenset(self.denominators), samples=1, reach=1)
        return super().step(server_round, current, replace(updates, work=[everything]))

    def combine(self, server_round: int, current: Tensors, updates: Updates) -> Tensors:
        norm, multiplier = self.clipping_norm, self.accountant.multiplier
        if quantile := self.settings.dp_clipping_quantile:
            cohort = self.settings.clients_per_round
            unclipped = [report.unclipped for report in self.outcome.trained.values()]
            deviation = mechanism.count_deviation(multiplier, cohort)
            adapted = mechanism.adapted_norm(norm, unclipped, quantile, cohort, deviation)
            self.state[NORM] = torch.tensor(adapted, dtype=torch.float64)
        return mechanism.noisy_step(current, updates.merged(), self.denominators, multiplier * norm)

    def metrics(self, server_round: int, outcome: Outcome) -> MetricRecord:
        """Nothing that depends on who was sampled, or on their images."""
        self._failures = 0 if outcome.trained else self._failures + len(outcome.failed)
        if self._failures >= max(3, self.settings.clients_per_round):
            reason = Counter(outcome.failed.values()).most_common(1)[0][0]
            raise FadeError(f"Every client failed in round {server_round}: {reason}")
        metrics = expected_metrics(self.expected_jobs(server_round), self.experiment)
        metrics["privacy_epsilon"] = self.accountant.epsilon(self.spent)
        metrics["clipping_norm"] = self.clipping_norm
        return metrics

    def saved_state(self) -> Tensors:
        """A lowered budget would show that its client was sampled."""
        return {n: t for n, t in super().saved_state().items() if n != attendance.LOWERED}

    def summary(self) -> None:
        super().summary()
        log.info("  with differential privacy, at noise %g", self.accountant.multiplier)
