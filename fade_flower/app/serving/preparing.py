"""The strategy of a run, checked against its settings and its fleet file."""

from fade_flower.core.training.job import Job
from fade_flower.core.training.recipe import costliest_round
from fade_flower.federation.experiment import Experiment
from fade_flower.federation.strategies.choice import strategy_of
from fade_flower.federation.strategies.modular import ModularStrategy
from fade_flower.methods.energy.efforts import efforts_of


def prepared(experiment: Experiment) -> ModularStrategy:
    """Return the run's strategy, or raise FadeError if it cannot work with the settings."""
    (strategy := strategy_of(experiment.settings)).prepare(experiment)
    if strategy.uses_partitions and experiment.fleet:  # Others' jobs are checked in each round.
        efforts_of(typical_jobs(strategy), experiment)
    return strategy


def typical_jobs(strategy: ModularStrategy) -> list[Job]:
    """Return each job that each kind of device may get, in a round with an attack."""
    experiment, costliest = strategy.experiment, costliest_round(strategy.settings)
    plans = {c: strategy.own_plan(experiment.plan_of(c)) for c in experiment.typical_clients}
    return [
        job
        for client, plan in plans.items()
        for job in strategy.possible_jobs(costliest, client, plan)
    ]
