"""The part of `fade plan` for a fleet file: what each kind of device does at each module."""

from typing import Any

from fade_flower.app.cli.plan_data import without_data
from fade_flower.app.cli.terminal import grid, plain_console
from fade_flower.app.report.wording import quantity
from fade_flower.app.serving.preparing import typical_jobs
from fade_flower.federation.settings import Settings
from fade_flower.methods.energy.efforts import efforts_of


def describe_allocation(settings: Settings) -> list[dict[str, Any]]:
    strategy = without_data(settings)
    experiment, jobs = strategy.experiment, typical_jobs(strategy)
    rows = {
        (experiment.kind_of(job.client), job.module, job.memory_plan, job.width): {
            "kind": experiment.kind_of(job.client),
            "module": experiment.architecture.label(job.module)
            + f" at {job.width.share:.0%}" * (job.width.share < 1),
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
