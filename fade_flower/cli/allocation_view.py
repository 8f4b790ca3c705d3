"""The part of `fade plan` for a fleet file: what each kind of device does at each module."""

from typing import Any

from fade_flower.cli.terminal import grid, plain_console
from fade_flower.data.federated import load_spec
from fade_flower.energy.efforts import efforts_of, typical_jobs
from fade_flower.experiment import Experiment
from fade_flower.report.wording import quantity
from fade_flower.settings import Settings


def describe_allocation(settings: Settings) -> list[dict[str, Any]]:
    spec = load_spec(settings.task.sized(settings))
    # As if the images were on devices, so that none are read.
    unread = {"dataset": "folder", "data_dir": "", "start_weights": "", "epsilon": settings.radius}
    experiment = Experiment(settings.model_copy(update=unread), ask_devices=lambda: spec)
    jobs = typical_jobs(experiment)
    rows = {
        (experiment.kind_of(job.client), job.module, job.memory_plan): {
            "kind": experiment.kind_of(job.client),
            "module": experiment.architecture.label(job.module),
            "steps": int(effort.steps),
            "mhz": effort.mhz,
            "radio_watts": effort.radio_watts,
            "seconds": effort.seconds,
            "joules": effort.joules if effort.kind.watts else None,
        }
        for job, effort in zip(jobs, efforts_of(jobs, experiment), strict=True)
    }
    return list(rows.values())


def show_allocation(rows: list[dict[str, Any]], settings: Settings) -> None:
    def cells(row: dict[str, Any]) -> list[str]:
        kind, module, *figures = row.values()
        return [kind, module, *("-" if each is None else quantity(each) for each in figures)]

    console, way = plain_console(), settings.allocation
    title = "At full speed, without allocation" if way == "none" else f"Allocation ({way})"
    console.print(f"\n{title}, modelled for a first round with all of these jobs:", style="bold")
    header = ["kind", "module", "steps", "MHz", "radio W", "seconds", "joules"]
    console.print(grid(header, map(cells, rows)))
