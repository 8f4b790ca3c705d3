"""The server's account of a round: how far each client went, and what that cost it.

`bytes_down` leaves out evaluation. A device's frozen weights count whenever they are sent, a
simulated client's in the first round that needs them, and under differential privacy as they are
expected from the sampling rate.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace

from flwr.app import MetricRecord

from fade_flower.core.models.architecture import Architecture, Part
from fade_flower.core.partition.plans import Plan
from fade_flower.core.training.job import Job
from fade_flower.core.training.memory_plan import MemoryPlan
from fade_flower.core.updates.traffic import cached_bytes, cached_parts, traffic
from fade_flower.federation.experiment import Experiment
from fade_flower.federation.server.collector import Cost, Outcome


def planned_cost(job: Job, experiment: Experiment) -> Cost:
    settings, samples = experiment.settings, experiment.samples_of(job.client)
    flops = experiment.step_flops(job, samples) * job.local_steps(settings, samples)
    memory_plan = MemoryPlan() if settings.skip_tactics else job.memory_plan
    alone = replace(job, way_name=job.way.for_one_module.name, stages=())
    memory = experiment.memory_of(replace(alone, memory_plan=memory_plan))
    return Cost(flops, memory, experiment.memory_of(job) if job.memory_plan.stores else memory)


def _trains(job: Job, at: int, architecture: Architecture) -> bool:
    return at in range(*job.module) and bool(architecture.layers[at].trainable)


def round_metrics(
    outcome: Outcome, experiment: Experiment, plan_of: Callable[[int], Plan]
) -> MetricRecord:
    architecture, settings = experiment.architecture, experiment.settings
    done = outcome.done
    steps = [job.local_steps(settings, report.samples) for job, report in done]
    jobs = [job for job, _ in done]
    flops = sum(
        experiment.step_flops(job, report.samples) * count
        for (job, report), count in zip(done, steps, strict=True)
    )
    kinds = {(job.kind, job.calibrates, job.has_own_model): job for job in jobs}
    traffic_of = {kind: traffic(job, architecture, settings.sharing) for kind, job in kinds.items()}
    moved = [traffic_of[job.kind, job.calibrates, job.has_own_model] for job in jobs]
    samples = sum(report.samples for _, report in done)
    return MetricRecord(
        {
            **({"loss": sum(r.loss * r.samples for _, r in done) / samples} if done else {}),
            "clients": [job.client for job in jobs],
            "module_starts": [job.module.start for job in jobs],
            "module_stops": [job.module.stop for job in jobs],
            "local_steps": steps,
            "memory_bytes": [experiment.memory_of(job) for job in jobs],
            "budget_bytes": [experiment.budget_of(job, plan_of(job.client)) for job in jobs],
            "layer_clients": [
                sum(_trains(job, at, architecture) for job in jobs)
                for at in range(len(architecture.layers))
            ],
            "failed_clients": sorted(outcome.failed),
            "flops": flops,
            "bytes_down": sum(each.down for each in moved),
            "bytes_up": sum(each.up for each in moved),
        }
    )


def expected_metrics(counts: Mapping[Job, float], experiment: Experiment) -> MetricRecord:
    """Return the metrics of a round that has each job this often, without naming any client."""
    architecture, settings = experiment.architecture, experiment.settings
    batch, plans = settings.batch_size, experiment.plans_in_use
    budgets = {str(plan.budget): plan.budget_bytes for plan in plans}
    moved = {job: traffic(job, architecture, settings.sharing) for job in counts}
    flops = {j: experiment.step_flops(j, batch) * j.local_steps(settings, batch) for j in counts}
    down = sum(count * moved[job].down for job, count in counts.items())
    return MetricRecord(
        {
            **{key: [] for key in ("clients", "module_starts", "module_stops", "local_steps")},
            "memory_bytes": [experiment.memory_of(job) for job in counts],
            "budget_bytes": [budgets.get(job.budget, min(budgets.values())) for job in counts],
            "layer_clients": [
                float(sum(count for job, count in counts.items() if _trains(job, at, architecture)))
                for at in range(len(architecture.layers))
            ],
            "failed_clients": [],
            "flops": round(sum(count * flops[job] for job, count in counts.items())),
            "bytes_down": round(down + _expected_frozen_bytes(counts, experiment)),
            "bytes_up": round(sum(count * moved[job].up for job, count in counts.items())),
        }
    )


def _expected_frozen_bytes(counts: Mapping[Job, float], experiment: Experiment) -> float:
    """Return the bytes of frozen weights that this round is expected to send.

    If a client needs a layer with chance p, round r is the first with p (1 - p)^(r - 1).
    """
    cohorts, needing = defaultdict[str, float](float), defaultdict[tuple[str, Part], float](float)
    for job, count in counts.items():
        cohorts[job.budget] += count
        for part in cached_parts(job, experiment.architecture, experiment.settings.sharing):
            needing[job.budget, part] += count
    rate = experiment.settings.clients_per_round / experiment.settings.num_clients
    before = max(job.server_round for job in counts) - 1
    return sum(
        cached_bytes([part], experiment.settings.sharing)
        * count
        * math.pow(1 - rate * count / cohorts[budget], before)
        for (budget, part), count in needing.items()
    )
