"""From a round's jobs to what each device does at its job: as allocated, or at full speed."""

from collections.abc import Sequence

from fade_flower.core.training.job import Job
from fade_flower.core.updates.traffic import traffic
from fade_flower.federation.experiment import Experiment
from fade_flower.methods.energy.allocation import Aim, allocate
from fade_flower.methods.energy.downloads import Downloads
from fade_flower.methods.energy.model import Demand, Effort


def demand_of(job: Job, experiment: Experiment, frozen_bytes: int) -> Demand:
    flops = experiment.step_flops(job, experiment.samples_of(job.client))
    down, up = traffic(job, experiment.architecture, experiment.settings.sharing)
    return Demand(flops, down + frozen_bytes, up)


def efforts_of(
    jobs: Sequence[Job], experiment: Experiment, downloads: Downloads | None = None
) -> list[Effort]:
    """Return each job's effort, or raise FadeError if a device cannot keep to a limit.

    Without `downloads`, this is for the first round.
    """
    downloads = downloads or Downloads(experiment)
    settings, fleet = experiment.settings, experiment.fleet
    assert fleet
    tasks = {
        _name(job, experiment): (
            fleet.kinds[experiment.kind_of(job.client)],
            demand_of(job, experiment, downloads.new_bytes(job)),
        )
        for job in jobs
    }
    steps = [job.local_steps(settings, experiment.samples_of(job.client)) for job in jobs]
    if settings.allocation == "none" or not jobs:
        return [Effort(*task, count) for task, count in zip(tasks.values(), steps, strict=True)]
    aim = Aim.of(settings, usual_steps=steps[0])
    return list(allocate(tasks, aim, shared=settings.allocation == "shared").values())


def _name(job: Job, experiment: Experiment) -> str:
    module = experiment.architecture.label(job.module)
    return f"client {job.client} ({experiment.kind_of(job.client)}, on {module})"
