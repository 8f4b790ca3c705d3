"""From the settings `strategy` and `strategy-options` to an object."""

from flwr.serverapp.strategy import Strategy

from fade_flower import strategies
from fade_flower.core.options import values
from fade_flower.core.options.choices import build
from fade_flower.core.options.own_code import import_own
from fade_flower.core.training.job import Job
from fade_flower.core.training.recipe import costliest_round
from fade_flower.energy.efforts import efforts_of
from fade_flower.errors import FadeError
from fade_flower.experiment import Experiment
from fade_flower.settings import Settings
from fade_flower.settings.presets import CLASSES
from fade_flower.strategies.flowers_own import FlowersOwn
from fade_flower.strategies.hooks import check_hooks, only_logs
from fade_flower.strategies.modular import ModularStrategy

SHIPPED: dict[str, type[ModularStrategy]] = {
    name: getattr(strategies, path.partition(":")[2]) for name, path in CLASSES.items()
}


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


def prepared(experiment: Experiment) -> ModularStrategy:
    """The run's strategy. Raises FadeError if it cannot work with the settings."""
    (strategy := strategy_of(experiment.settings)).prepare(experiment)
    if strategy.uses_partitions and experiment.fleet:  # Others' jobs are checked in each round.
        efforts_of(typical_jobs(strategy), experiment)
    return strategy


def typical_jobs(strategy: ModularStrategy) -> list[Job]:
    """A round with an attack, in which each kind of device does each job that it may get."""
    experiment, costliest = strategy.experiment, costliest_round(strategy.settings)
    plans = {c: strategy.own_plan(experiment.plan_of(c)) for c in experiment.typical_clients}
    return [
        job
        for client, plan in plans.items()
        for job in strategy.possible_jobs(costliest, client, plan)
    ]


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
        raise FadeError(f"strategy: {name} is no subclass of Strategy.")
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
