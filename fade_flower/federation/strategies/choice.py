"""From the settings `strategy` and `strategy-options` to an object."""

from pkgutil import resolve_name

from flwr.serverapp.strategy import Strategy

from fade_flower.core.options import values
from fade_flower.core.options.choices import build
from fade_flower.core.options.own_code import import_own
from fade_flower.errors import FadeError
from fade_flower.federation.settings import Settings
from fade_flower.federation.settings.presets import CLASSES
from fade_flower.federation.strategies.flowers_own import FlowersOwn
from fade_flower.federation.strategies.hooks import check_hooks, only_logs
from fade_flower.federation.strategies.modular import ModularStrategy

SHIPPED: dict[str, type[ModularStrategy]] = {n: resolve_name(path) for n, path in CLASSES.items()}


def strategy_of(settings: Settings) -> ModularStrategy:
    """Return the run's strategy, not yet prepared."""
    name, options, classes = settings.strategy, values.options(settings.strategy_options), SHIPPED
    if settings.parent_strategy:
        classes = {name: _extending(name, settings.parent_strategy)}
    built = build("strategy", name, options, classes, Strategy)  # type: ignore[type-abstract]
    return as_modular(built)


def as_modular(built: Strategy) -> ModularStrategy:
    check_hooks(type(built))
    return built if isinstance(built, ModularStrategy) else FlowersOwn(built)


def parent_beside(name: str, shipped: str, *, is_sole_setting: bool) -> str:
    """Return the `parent-strategy` of a user's class that is named after a shipped strategy.

    A class that only logs then logs that strategy. Any other takes its place, with its own parent,
    but is refused if that would leave nothing of a config.
    """
    kind, parent = _own_class(name), SHIPPED[shipped]
    if shipped in ("fade", "fedavg") or issubclass(kind, parent):
        return ""
    if is_sole_setting or only_logs(kind, parent):
        _extending(name, shipped)
        return shipped
    return ""


def _own_class(name: str) -> type:
    kind = import_own("strategy", name, "class")
    if not (isinstance(kind, type) and issubclass(kind, Strategy)):
        hint = " Give it as the objective." * hasattr(kind, "loss")
        raise FadeError(f"strategy: {name} is no subclass of Strategy.{hint}")
    return kind


def _extending(name: str, shipped: str) -> type:
    kind, parent = _own_class(name), SHIPPED[shipped]
    if issubclass(kind, parent):
        return kind
    if only_logs(kind, parent):
        return type(kind.__name__, (kind, parent), {})
    raise FadeError(
        f"strategy: {name} does not extend {parent.__name__}, so it would not train as {shipped} "
        f"does. Make it a subclass of fade_flower.strategies.{parent.__name__}, or leave "
        f"{shipped} out."
    )
