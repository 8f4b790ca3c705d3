"""Every shipped strategy is public here, to be subclassed."""

from importlib import import_module
from typing import TYPE_CHECKING

from fade_flower.core.models.architecture import Span
from fade_flower.settings.presets import CLASSES

if TYPE_CHECKING:
    from fade_flower.strategies.calfat import CalFAT
    from fade_flower.strategies.fade import Fade, FadePlus
    from fade_flower.strategies.fade_auto import FadeAuto
    from fade_flower.strategies.fade_exact import FadeExact
    from fade_flower.strategies.fedavg import FedAvg, FedBN, FedNova, FedProx, Scaffold
    from fade_flower.strategies.feddynat import FedDynAT, FedDynATDrop, FedDynATPartial
    from fade_flower.strategies.fedepth import FeDepth
    from fade_flower.strategies.fedmkd import FedMKD
    from fade_flower.strategies.fedprophet import FedProphet
    from fade_flower.strategies.fedrbn import FedRBN
    from fade_flower.strategies.heterofl import FedRolex, HeteroFL
    from fade_flower.strategies.modular import ClientReport, ModularStrategy
    from fade_flower.strategies.sfat import SFAT

__all__ = [
    "SFAT", "CalFAT", "ClientReport", "Fade", "FadeAuto", "FadeExact", "FadePlus", "FeDepth",
    "FedAvg", "FedBN", "FedDynAT", "FedDynATDrop", "FedDynATPartial", "FedMKD", "FedNova",
    "FedProphet", "FedProx", "FedRBN", "FedRolex", "HeteroFL", "ModularStrategy", "Scaffold",
    "Span",
]  # fmt: skip

# Loaded on first use, so that a device that needs CalFAT's objective imports no other method.
_HOMES = {"ClientReport": "modular", "ModularStrategy": "modular"}
_HOMES |= {name: home for home, _, name in (each.partition(":") for each in CLASSES.values())}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
