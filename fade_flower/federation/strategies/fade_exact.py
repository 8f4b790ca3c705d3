"""FADE without heads: a client runs the whole model, and updates one module of it.

So the module gets the gradient that joint training would give it. The preset asks for that, and
this class shares the modules out evenly.
"""

from collections import defaultdict

import numpy as np

from fade_flower.core.models.architecture import Span
from fade_flower.federation.strategies.fade import Fade


class FadeExact(Fade):
    """Each client updates one module, by the whole model's loss."""

    supports_privacy = True
    """Under privacy each client draws its own module, since no other's may depend on it."""

    def deal_modules(self, server_round: int, cohort: list[int]) -> None:
        costs = self.experiment.costs
        by_partition = defaultdict[tuple[Span, ...], list[int]](list)
        # Shuffled, so that a layer meets every client's images.
        for client in self.random("modules", server_round).permutation(cohort).tolist():
            by_partition[self.plan_of(client).trainable_modules(costs)].append(client)
        # A hidden sum opens only if enough clients trained the same module.
        least = self.roster.least_group if self.settings.hidden_by else 1
        counts = np.zeros(costs.whole.stop)
        self._modules: dict[int, Span] = {}
        for modules in sorted(by_partition, key=len):  # Fine partitions fill the gaps.
            clients = by_partition[modules]
            groups = np.array_split(clients, max(1, len(clients) // least))
            # On a tie, go on where the last round stopped.
            first = (server_round - 1) * len(groups) % len(modules)
            in_turn = modules[first:] + modules[:first]
            for group in groups:
                module = min(in_turn, key=lambda span: counts[span.start : span.stop].mean())
                counts[module.start : module.stop] += len(group)
                self._modules |= dict.fromkeys(group.tolist(), module)

    def choose_module(self, server_round: int, client: int, modules: tuple[Span, ...]) -> Span:
        if self.settings.is_private:
            return super().choose_module(server_round, client, modules)
        return self._modules[client]
