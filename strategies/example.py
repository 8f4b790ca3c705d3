"""A strategy of your own: `fade run example`. docs/strategies.md walks through it."""

from dataclasses import dataclass

import torch

from fade_flower.strategies import Fade, Span


@dataclass
class Stalest(Fade):
    """FADE, but a client takes the module whose layers have been trained least so far."""

    luck: float = 0.0
    """The chance that a client draws its module as in FADE instead."""

    def choose_module(self, server_round: int, client: int, modules: tuple[Span, ...]) -> Span:
        # What is in `self.state` goes into each checkpoint, and is back after a resume.
        layers = modules[-1].stop
        counts = self.state.get("counts", torch.zeros(layers)).clone()
        if self.random("luck", server_round, client).random() < self.luck:
            module = super().choose_module(server_round, client, modules)
        else:
            module = min(modules, key=lambda span: float(counts[span.start : span.stop].mean()))
        counts[module.start : module.stop] += 1
        self.state["counts"] = counts
        return module
