"""From the settings `strategy` and `strategy-options` to an object."""

from flwr.serverapp.strategy import Strategy

from fade_flower.choices import build
from fade_flower.energy.efforts import check_limits
from fade_flower.experiment import Experiment
from fade_flower.settings import values
from fade_flower.strategies.calfat import CalFAT
from fade_flower.strategies.fade import Fade
from fade_flower.strategies.fade_auto import FadeAuto
from fade_flower.strategies.fade_exact import FadeExact
from fade_flower.strategies.fedavg import FedAvg, FedBN, FedNova, FedProx
from fade_flower.strategies.feddynat import FedDynAT, FedDynATDrop, FedDynATPartial
from fade_flower.strategies.fedepth import FeDepth
from fade_flower.strategies.fedmkd import FedMKD
from fade_flower.strategies.fedprophet import FedProphet
from fade_flower.strategies.fedrbn import FedRBN
from fade_flower.strategies.flowers_own import FlowersOwn
from fade_flower.strategies.heterofl import FedRolex, HeteroFL
from fade_flower.strategies.hooks import check_hooks
from fade_flower.strategies.modular import ModularStrategy
from fade_flower.strategies.sfat import SFAT

SHIPPED: dict[str, type[ModularStrategy]] = {
    "fade": Fade,
    "fade-plus": Fade,
    "fade-exact": FadeExact,
    "fade-auto": FadeAuto,
    "feddynat": FedDynAT,
    "feddynat-partial": FedDynATPartial,
    "feddynat-drop": FedDynATDrop,
    "fedrbn": FedRBN,
    "fedavg": FedAvg,
    "fedprox": FedProx,
    "fednova": FedNova,
    "fedbn": FedBN,
    "heterofl": HeteroFL,
    "fedrolex": FedRolex,
    "fedprophet": FedProphet,
    "fedepth": FeDepth,
    "sfat": SFAT,
    "calfat": CalFAT,
    "fedmkd": FedMKD,
}


def prepared(experiment: Experiment) -> ModularStrategy:
    """The run's strategy. Raises FadeError if it cannot work with the settings."""
    settings = experiment.settings
    options = values.options(settings.strategy_options)
    built = build("strategy", settings.strategy, options, SHIPPED, Strategy)  # type: ignore[type-abstract]
    check_hooks(type(built))
    strategy = built if isinstance(built, ModularStrategy) else FlowersOwn(built)
    strategy.prepare(experiment)
    if strategy.uses_partitions:
        check_limits(experiment)
    return strategy
