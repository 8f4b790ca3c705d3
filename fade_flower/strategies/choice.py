"""From the settings `strategy` and `strategy-options` to an object."""

import inspect
from typing import cast

from flwr.serverapp.strategy import Strategy
from pydantic import ValidationError

from fade_flower.errors import FadeError, unknown_choice
from fade_flower.experiment import Experiment
from fade_flower.own_code import import_own, with_place
from fade_flower.settings import Settings, values
from fade_flower.strategies.fade import Fade
from fade_flower.strategies.fedavg import FedAvg, FedBN, FedNova, FedProx
from fade_flower.strategies.feddynat import FedDynAT, FedDynATDrop, FedDynATPartial
from fade_flower.strategies.fedmkd import FedMKD
from fade_flower.strategies.fedprophet import FedProphet
from fade_flower.strategies.fedrbn import FedRBN
from fade_flower.strategies.flowers_own import FlowersOwn
from fade_flower.strategies.heterofl import FedRolex, HeteroFL
from fade_flower.strategies.hooks import check_hooks
from fade_flower.strategies.modular import ModularStrategy
from fade_flower.strategies.private import Private
from fade_flower.strategies.secure import Secure

SHIPPED: dict[str, type[ModularStrategy]] = {
    "fade": Fade,
    "fade-plus": Fade,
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
    "fedmkd": FedMKD,
}


def prepared(experiment: Experiment) -> ModularStrategy:
    """The run's strategy. Raises FadeError if it cannot work with the settings."""
    settings = experiment.settings
    built = _build(settings.strategy, values.options(settings.strategy_options), _parts(settings))
    strategy = built if isinstance(built, ModularStrategy) else FlowersOwn(built)
    strategy.prepare(experiment)
    return strategy


def _parts(settings: Settings) -> list[type]:
    """Those that stack on a strategy, by overriding its methods. The first has the last word."""
    wanted: dict[type, bool] = {Private: settings.is_private, Secure: settings.secure_aggregation}
    return [part for part, is_wanted in wanted.items() if is_wanted]


def _build(name: str, options: dict[str, object], parts: list[type]) -> Strategy:
    kind = SHIPPED.get(name) or import_own("strategy", name, "class")
    if not (isinstance(kind, type) and issubclass(kind, Strategy)):
        raise FadeError(
            f"strategy: {name} is no subclass of fade_flower.strategies.ModularStrategy, "
            "nor of flwr.serverapp.strategy.Strategy."
        )
    check_hooks(kind)
    accepted = inspect.signature(kind).parameters
    if not any(each.kind is each.VAR_KEYWORD for each in accepted.values()):
        for option in sorted(options.keys() - accepted.keys()):
            reason = unknown_choice(option, accepted) if accepted else f"{name} takes none"
            raise FadeError(f"strategy-options: {reason}.")
    if parts and not issubclass(kind, ModularStrategy):
        raise FadeError(f"strategy: {name} needs single updates, which secure-aggregation hides.")
    if parts:
        kind = cast(type[Strategy], type(kind.__name__, (*parts, kind), {}))
    try:
        return kind(**options)
    except ValidationError as error:
        first = error.errors()[0]
        raise FadeError(f"strategy-options: {first['loc'][0]}: {first['msg']}.") from None
    except Exception as error:
        reason = with_place(error, name.partition(":")[0])
        raise FadeError(f"strategy-options: {name} cannot be made with them: {reason}") from None
