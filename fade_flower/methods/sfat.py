"""SFAT: Slack Federated Adversarial Training (Zhu et al., 2023, arXiv:2303.00250).

The clients with the least adversarial loss count for more. Losses of different modules do not
compare, so a client is ranked among those that trained the same one.
"""

import math
from typing import Annotated

from pydantic import Field
from pydantic.dataclasses import dataclass

from fade_flower.strategies import Fade


@dataclass
class SFAT(Fade):
    """This is `Fade` in which the clients with the least loss count for more."""

    alpha: Annotated[float, Field(ge=0, lt=1)] = 1 / 6
    top_share: Annotated[float, Field(gt=0, le=0.5)] = 0.2
    """This is a share of a module's clients, rounded up."""

    def choose_weight(self, server_round: int, client: int) -> float:
        own = self.client_reports[client]
        peers = {
            c: report for c, report in self.client_reports.items() if report.module == own.module
        }
        ranked = sorted(peers, key=lambda c: peers[c].samples * peers[c].loss)
        top = ranked[: min(math.ceil(round(self.top_share * len(ranked), 9)), len(ranked) // 2)]
        return own.samples * ((1 + self.alpha) / (1 - self.alpha) if client in top else 1)
