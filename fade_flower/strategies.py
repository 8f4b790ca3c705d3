"""Every shipped strategy is public here, to be subclassed."""

from importlib import import_module
from typing import TYPE_CHECKING

from fade_flower.core.models.architecture import Span
from fade_flower.federation.settings.presets import CLASSES

if TYPE_CHECKING:
    from fade_flower.federation.strategies.fade import Fade, FadePlus
    from fade_flower.federation.strategies.fade_auto import FadeAuto
    from fade_flower.federation.strategies.fade_exact import FadeExact
    from fade_flower.federation.strategies.fedavg import FedAvg, FedBN, FedNova, FedProx, Scaffold
    from fade_flower.federation.strategies.modular import ClientReport, ModularStrategy
    from fade_flower.methods.calfat import CalFAT
    from fade_flower.methods.feddynat import FedDynAT, FedDynATDrop, FedDynATPartial
    from fade_flower.methods.fedepth import FeDepth
    from fade_flower.methods.fedprophet import FedProphet
    from fade_flower.methods.fedrbn import FedRBN
    from fade_flower.methods.heterofl import FedRolex, HeteroFL
    from fade_flower.methods.mkd.strategy import FedMKD
    from fade_flower.methods.sfat import SFAT

__all__ = [
    "SFAT", "CalFAT", "ClientReport", "Fade", "FadeAuto", "FadeExact", "FadePlus", "FeDepth",
    "FedAvg", "FedBN", "FedDynAT", "FedDynATDrop", "FedDynATPartial", "FedMKD", "FedNova",
    "FedProphet", "FedProx", "FedRBN", "FedRolex", "HeteroFL", "ModularStrategy", "Scaffold",
    "Span",
]  # fmt: skip

# Loaded on first use, so that a device that needs CalFAT's objective imports no other method.
_HOMES = {path.partition(":")[2]: path.partition(":")[0] for path in CLASSES.values()}
_HOMES |= dict.fromkeys(
    ("ClientReport", "ModularStrategy"), "fade_flower.federation.strategies.modular"
)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
