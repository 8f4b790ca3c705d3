"""Client-level differential privacy: DP-FedAvg (McMahan et al., 2018) for each layer.

Its noise is the server half of a transform, so a strategy sees only noised sums.
`docs/privacy.md` says what it protects.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence

from flwr.app import MetricRecord
from torch import Tensor

from fade_flower.core.models.architecture import Span
from fade_flower.core.training.job import Job
from fade_flower.core.updates.sums import Sums
from fade_flower.errors import FadeError
from fade_flower.federation.experiment import Experiment
from fade_flower.federation.server.collector import Outcome
from fade_flower.federation.server.failures import NoMoreRounds
from fade_flower.federation.server.protection import Folder, Noise
from fade_flower.federation.server.round_metrics import expected_metrics
from fade_flower.methods.privacy import mechanism
from fade_flower.methods.privacy.accounting import PrivacyAccountant, Spent


class PrivateRounds(Noise):
    def __init__(self, experiment: Experiment, *, uses_partitions: bool) -> None:
        self.experiment, self.settings = experiment, experiment.settings
        self.uses_partitions, self.clipping_norm = uses_partitions, self.settings.dp_clipping_norm
        self.accountant, self._failures = PrivacyAccountant(self.settings), 0
        self.multiplier, self.denominators = self.accountant.multiplier, self._denominators()

    def expected_jobs(self, server_round: int) -> dict[Job, float]:
        """Return how many of each job a round has on average, by the settings alone."""
        experiment, counts = self.experiment, defaultdict[Job, float](float)
        for client, clients in experiment.typical_clients.items():
            own = experiment.plan_of(client) if self.uses_partitions else experiment.whole_plan
            for module in (modules := own.trainable_modules(experiment.costs)):
                job = experiment.job(server_round, 0, own, module)
                counts[job] += self.accountant.rate * clients / len(modules)
        return counts

    def _denominators(self) -> dict[str, float]:
        """Return how many clients are expected to train each tensor.

        A head that no budget foresees is noised too, since a device may cut there.
        """
        experiment, expected = self.experiment, defaultdict[str, float](float)
        for job, count in self.expected_jobs(1).items():
            for name in job.trainable(experiment.architecture):
                expected[name] += count
        stops = range(1, experiment.costs.whole.stop + 1)
        parts = (part for stop in stops for part in experiment.costs.parts(Span(stop - 1, stop)))
        cohort = self.settings.clients_per_round
        return {name: expected.get(name, cohort) for part in parts for name in part.trainable}

    def open(self, folder: Folder) -> None:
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

    def cohort(
        self, server_round: int, candidates: Sequence[int], public: Callable[[int], list[int]]
    ) -> list[int]:
        accountant, limit = self.accountant, self.settings.dp_epsilon
        if accountant.is_sampling_secret:
            cohort = mechanism.poisson_sample(candidates, accountant.rate)
            self._then_spent = self.spent.after([])
        else:
            self._then_spent = self.spent.after(cohort := public(server_round))
        if 0 < limit < accountant.epsilon(self._then_spent):
            raise NoMoreRounds(f"round {server_round} would pass dp-epsilon, {limit:g}")
        return cohort

    def decode(self, sums: Sums, starts: Mapping[str, Tensor]) -> None:
        """Add the noise to the sums. The spending is on disk before there is anything to see."""
        self.spent = self._then_spent
        self._publish()
        deviation = self.accountant.multiplier * self.clipping_norm
        noisy = mechanism.noisy_sums(sums, starts, self.denominators, deviation)
        sums.clear()
        sums |= noisy

    def conclude(self, server_round: int, outcome: Outcome) -> MetricRecord:
        """Adapt the clipping norm, and return the round's metrics.

        The metrics hold nothing of who was sampled, or of their images.
        """
        cohort = self.settings.clients_per_round
        is_well = outcome.trained or outcome.held_back
        self._failures = 0 if is_well else self._failures + len(outcome.failed)
        if self._failures >= max(3, cohort):
            reason = Counter(outcome.failed.values()).most_common(1)[0][0]
            raise FadeError(f"Every client failed in round {server_round}: {reason}")
        if quantile := self.settings.dp_clipping_quantile:
            unclipped = [report.unclipped for report in outcome.trained.values()]
            deviation = mechanism.count_deviation(self.accountant.multiplier, cohort)
            norm = mechanism.adapted_norm(
                self.clipping_norm, unclipped, quantile, cohort, deviation
            )
            self.clipping_norm = norm
        metrics = expected_metrics(self.expected_jobs(server_round), self.experiment)
        metrics["privacy_epsilon"] = self.accountant.epsilon(self.spent)
        metrics["clipping_norm"] = self.clipping_norm
        return metrics
