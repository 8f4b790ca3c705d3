"""The experiment of a run, whose settings name its data, its model and its starting weights."""

import logging
import math
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from fade_flower.app.data.loading import load_data
from fade_flower.app.run_model.layout import architecture_of, resumed_blueprint, sized
from fade_flower.app.run_model.start_weights import StartWeights, read_start_weights
from fade_flower.core.data.batches import augmented
from fade_flower.core.data.samples import DataSpec
from fade_flower.core.models.architecture import Span, Tensors
from fade_flower.federation.experiment import Experiment
from fade_flower.federation.settings import Settings

if TYPE_CHECKING:
    from fade_flower.federation.server.protection import Protection
    from fade_flower.federation.strategies.modular import ModularStrategy

log = logging.getLogger(__name__)


class RunExperiment(Experiment):
    def __init__(
        self,
        settings: Settings,
        ask_devices: Callable[[], DataSpec] | None = None,
        ask_budgets: Callable[[], dict[int, int]] = dict,
    ) -> None:
        """Load the data and the model that the settings name.

        `ask_devices` is called only if the server has no images of its own.
        """
        if settings.data_is_on_devices and ask_devices:
            data, spec = None, ask_devices()
        else:
            spec = (data := load_data(sized(settings))).spec
        if isinstance(settings.augment, str):  # A mistake in it shows before the run begins.
            augmented(
                settings.augment,
                torch.linspace(0, 1, 2 * math.prod(spec.shape)).view(2, *spec.shape),
                0,
            )
        architecture = architecture_of(settings, spec, resumed_blueprint(settings))
        super().__init__(settings, architecture, data, ask_budgets)
        if settings.start_weights and not settings.resume:
            self._given_weights()

    def protection(self, strategy: "ModularStrategy") -> "Protection":
        from fade_flower.methods.privacy.choice import protection_for  # It imports Flower.

        return protection_for(strategy)

    def start_tensors(self) -> Tensors:
        tensors = super().start_tensors()
        if self.settings.start_weights:
            given = self._given_weights()
            log.info("Took %d tensors from %s", len(given.tensors), self.settings.start_weights)
            for line in given.left_out:
                log.info("  %s", line)
            tensors |= {
                name: t.to(tensors[name].dtype)
                for name, t in given.tensors.items()
                if name in tensors
            }
        return tensors

    def _given_weights(self) -> StartWeights:
        fresh = [name for name in self.settings.fresh_layers.split(", ") if name]
        stops = range(1, len(self.architecture.layers))
        heads = [self.costs.on_features.parts(Span(0, stop))[-1] for stop in stops]
        return read_start_weights(
            Path(self.settings.start_weights), self.architecture, heads, fresh
        )
