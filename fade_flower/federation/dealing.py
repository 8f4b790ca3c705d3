"""Which client has which budget, and is which kind of device."""

import numpy as np
from numpy.typing import NDArray

from fade_flower.core.seeds import rng
from fade_flower.errors import FadeError
from fade_flower.federation.settings import Settings
from fade_flower.federation.settings.fleet_file import Fleet


def deal_budgets(settings: Settings) -> NDArray[np.int64]:
    """Return for each client the place of its budget in `budgets`."""
    shares = [share for share, _ in settings.budgets.shares]
    return _dealt(shares, rng(settings.seed, "budgets").permutation(settings.num_clients))


def deal_kinds(fleet: Fleet, settings: Settings) -> NDArray[np.int64]:
    """Return for each client the place of its kind in the fleet file."""
    places = np.full(settings.num_clients, -1)
    for place, kind in enumerate(fleet.kinds.values()):
        if (last := max(kind.clients, default=0)) >= settings.num_clients:
            raise FadeError(f"fleet-file: it lists client {last}, which is not below num-clients.")
        places[list(kind.clients)] = place
    if len(rest := np.flatnonzero(places < 0)):
        if not any(fleet.shares):
            raise FadeError(f"fleet-file: client {rest[0]} has no kind. List it, or give shares.")
        places[rest] = _dealt(fleet.shares, rng(settings.seed, "kinds").permutation(len(rest)))
    return places


def _dealt(shares: list[float], ranks: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return the place of each rank's share. Shares round to whole clients."""
    edges = np.round(np.cumsum(shares) / np.sum(shares) * len(ranks))
    return np.searchsorted(edges, ranks, side="right")
