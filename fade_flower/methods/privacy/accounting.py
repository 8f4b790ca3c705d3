"""How much privacy a run has spent, by the Rényi accountant of dp-accounting."""

import logging
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path
from typing import Self

import numpy as np
from pydantic import BaseModel, NonNegativeInt, ValidationError

from fade_flower.core.files import write_whole
from fade_flower.errors import FadeError, missing_extra
from fade_flower.federation.settings import Settings
from fade_flower.methods.privacy.mechanism import count_deviation

LEAST_MULTIPLIER, MOST_MULTIPLIER = 0.05, 1e4


class Spent(BaseModel):
    """Holds `privacy.json`.

    It also counts rounds that a kill lost, since clients may have seen them.
    """

    rounds: NonNegativeInt = 0
    by_client: dict[int, NonNegativeInt] = {}
    """The rounds of each, where the cohorts are public."""

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            return cls.model_validate_json(path.read_bytes())
        except (OSError, ValidationError):
            raise FadeError(
                f"{path} is lost or damaged, so the privacy spent is unknown."
            ) from None

    def write(self, path: Path) -> None:
        write_whole(path, self.model_dump_json().encode() + b"\n")

    def after(self, public_cohort: Iterable[int]) -> "Spent":
        counts = {client: self.by_client.get(client, 0) + 1 for client in public_cohort}
        return Spent(rounds=self.rounds + 1, by_client=self.by_client | counts)


class PrivacyAccountant:
    """Works out the privacy that rounds spend.

    Masking and encryption form groups from the whole cohort, so there the cohort is public.

    Sampling then hides nobody, and what counts is the most rounds that any one client was in.
    """

    def __init__(self, settings: Settings) -> None:
        if find_spec("dp_accounting") is None:
            raise missing_extra("Differential privacy", "privacy")
        self.settings, self.is_sampling_secret = settings, not settings.hidden_by
        self.rate = settings.clients_per_round / settings.num_clients
        self.delta: float = settings.dp_delta or min(1e-5, settings.num_clients**-1.1)
        self.multiplier = settings.dp_noise_multiplier or self._calibrated()
        self._orders, self._of_a_round = self._divergences(self.multiplier)
        if 0 < settings.dp_epsilon < (first := self.epsilon(Spent().after([0]))):
            raise FadeError(
                f"dp-epsilon: one round alone spends {first:.3g}. Raise it, or raise "
                "dp-noise-multiplier, or leave that out to have it chosen."
            )

    def epsilon(self, spent: Spent) -> float:
        rounds = spent.rounds if self.is_sampling_secret else max([0, *spent.by_client.values()])
        return self._epsilon(self._orders, rounds * self._of_a_round)

    def _epsilon(self, orders: np.ndarray, divergences: np.ndarray) -> float:
        from dp_accounting.rdp import compute_epsilon

        return float(compute_epsilon(orders, divergences, self.delta)[0])

    def _divergences(self, multiplier: float) -> tuple[np.ndarray, np.ndarray]:
        """Return a round's divergence at each order. Those of several rounds add up."""
        import dp_accounting

        logging.getLogger("absl").setLevel(logging.ERROR)  # It warns of each order that it skips.
        noises = [multiplier]
        if self.settings.dp_clipping_quantile:  # One client moves that count by a half.
            noises.append(2 * count_deviation(multiplier, self.settings.clients_per_round))
        event = dp_accounting.GaussianDpEvent(sum(noise**-2 for noise in noises) ** -0.5)
        if self.is_sampling_secret:
            event = dp_accounting.PoissonSampledDpEvent(self.rate, event)
        accountant = dp_accounting.rdp.RdpAccountant().compose(event)
        return accountant.orders, np.nan_to_num(accountant.rdp, posinf=1e100)

    def _calibrated(self) -> float:
        """Return the least noise with which the whole schedule stays within `dp-epsilon`."""
        from scipy.optimize import brentq  # Most runs need no SciPy.
        from scipy.stats import binom

        settings = self.settings
        rounds = settings.schedule_length
        if not self.is_sampling_secret:  # As many as the busiest client is in, 99 times in 100.
            rounds = max(1, int(binom.isf(0.01 / settings.num_clients, rounds, self.rate)))

        def excess(multiplier: float) -> float:
            orders, divergences = self._divergences(multiplier)
            return self._epsilon(orders, rounds * divergences) - settings.dp_epsilon

        if excess(MOST_MULTIPLIER) > 0:
            raise FadeError("dp-epsilon: no noise reaches so little. Raise it, or raise dp-delta.")
        if excess(LEAST_MULTIPLIER) < 0:
            return LEAST_MULTIPLIER
        return round(float(brentq(excess, LEAST_MULTIPLIER, MOST_MULTIPLIER, xtol=1e-5)) + 1e-4, 4)
