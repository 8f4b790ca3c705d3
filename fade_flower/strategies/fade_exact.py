"""FADE without heads: a client runs the whole model, and updates one module of it.

So the module gets the gradient that joint training would give it. The preset asks for that, and
this class shares the modules out evenly.
"""

import numpy as np

from fade_flower.models.architecture import Span
from fade_flower.strategies.fade import Fade


class FadeExact(Fade):
    supports_privacy = True
    """Under privacy each client draws its own module, since no other's may depend on it."""

    def cohort(self, server_round: int) -> list[int]:
        cohort, costs = super().cohort(server_round), self.experiment.costs
        choices = {client: self.plan_of(client).trainable_modules(costs) for client in cohort}
        # Shuffled, so that a layer meets every client's images. Fine partitions fill the gaps.
        shuffled = self.random("modules", server_round).permutation(cohort).tolist()
        counts, self._modules = np.zeros(costs.whole.stop), {}
        for client in sorted(shuffled, key=lambda client: len(choices[client])):
            # On a tie, go on where the last round stopped.
            first = (server_round - 1) * len(cohort) % len(modules := choices[client])
            in_turn = modules[first:] + modules[:first]
            module = min(in_turn, key=lambda span: counts[span.start : span.stop].mean())
            counts[module.start : module.stop] += 1
            self._modules[client] = module
        return cohort

    def choose_module(self, server_round: int, client: int, modules: tuple[Span, ...]) -> Span:
        if self.settings.is_private:
            return super().choose_module(server_round, client, modules)
        return self._modules[client]
