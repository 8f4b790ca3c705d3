"""The strategies. `Fade`, `FedAvg` and `ModularStrategy` are public, to be subclassed."""

from fade_flower.models.architecture import Span
from fade_flower.strategies.fade import Fade
from fade_flower.strategies.fedavg import FedAvg
from fade_flower.strategies.modular import ClientReport, ModularStrategy

__all__ = ["ClientReport", "Fade", "FedAvg", "ModularStrategy", "Span"]
