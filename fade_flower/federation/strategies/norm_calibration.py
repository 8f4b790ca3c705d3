"""BatchNorm for the one model that is saved, where training does not average it."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from flwr.app import Array

from fade_flower.core.models.architecture import Tensors
from fade_flower.core.partition.plans import Plan
from fade_flower.core.training.memory_plan import MemoryPlan
from fade_flower.core.updates.aggregation import Updates
from fade_flower.errors import FadeError
from fade_flower.federation.experiment import Experiment
from fade_flower.federation.server.failures import log_bounded
from fade_flower.federation.wire.arrays import decode

if TYPE_CHECKING:
    from fade_flower.federation.strategies.modular import ModularStrategy

MOST_CLIENTS = 30


def _memory_plan(plan: Plan, experiment: Experiment) -> MemoryPlan:
    batch, memory_plan = plan.evaluation(experiment.costs)
    return replace(memory_plan, chunks=math.ceil(experiment.settings.batch_size / batch))


def check_calibration(experiment: Experiment) -> None:
    """Check that some client can run the whole model, if not train it."""
    _memory_plan(max(experiment.plans_in_use, key=lambda plan: plan.budget_bytes), experiment)


def calibrate_norms(
    strategy: "ModularStrategy", server_round: int, arrays: Mapping[str, Array]
) -> Tensors:
    """Have some clients measure their BatchNorm in the whole model, and combine the results."""
    experiment, clients = strategy.experiment, strategy.candidates()
    if not any(layer.norms for layer in experiment.architecture.layers):
        return {}
    jobs = []
    for place in strategy.random("census").permutation(len(clients)):
        plan = strategy.plan_of(client := clients[place])
        if client in experiment.settings.withdrawn_clients:
            continue
        try:
            memory_plan = _memory_plan(plan, experiment)
        except FadeError:
            continue
        job = experiment.job(server_round, client, plan, experiment.costs.whole, memory_plan)
        jobs.append(replace(job, calibrates=True, needs=None, group=str(client)))
        if len(jobs) == MOST_CLIENTS:
            break
    outcome = strategy.collector_of(jobs, arrays).run()
    if not outcome.trained:
        reason = next(iter(outcome.failed.values()), "none has the memory for the whole model")
        raise FadeError(f"No client could measure BatchNorm in round {server_round}: {reason}")
    log_bounded(server_round, outcome)
    strategy.outcome.bounded |= outcome.bounded
    return strategy.rule.combine(decode(arrays), Updates(outcome.sums, work=[]))
