"""The commands that prepare and start training."""

import json
import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fade_flower.app import api
from fade_flower.app.cli.compare_file import Flags
from fade_flower.app.cli.comparing import compared
from fade_flower.app.cli.options import AsJson, Configs, Pairs, RunDir
from fade_flower.app.comparison.design import MAX_SEEDS, Axis
from fade_flower.app.data.readers import reader_for
from fade_flower.app.garbage import few_full_collections
from fade_flower.app.launch.app_folder import lay_out, merged, shipped_app
from fade_flower.app.launch.display import displayed
from fade_flower.app.runs.folder import RunFolder
from fade_flower.app.runs.resuming import ONE_A_ROUND, new_settings
from fade_flower.core.files import check_unused
from fade_flower.core.options.sources import read_pairs
from fade_flower.errors import FadeError
from fade_flower.federation.settings.tasks import TEST_ATTACKS

Nodes = Annotated[int | None, Option(help="Simulated nodes. Default: suits the machine.")]
Runtime = Annotated[
    str,
    Option(help="Where to run: local (this process), ray, or auto (Ray for several nodes)."),
]
Fleet = Annotated[
    Path | None, Option(help="Train on real devices: a folder from `fade fleet init`.")
]


def new(directory: Annotated[Path, Argument(metavar="DIR", help="A new or empty folder.")]) -> None:
    """Make an app folder of your own, for `fade run` or `flwr run`."""
    lay_out(directory, shipped_app())
    print(f"Made {directory}. Its settings are in pyproject.toml. To train:")
    print(f"  cd {shlex.quote(str(directory))} && fade run")


@few_full_collections()
def plan(configs: Configs = None, pairs: Pairs = None, as_json: AsJson = False) -> None:
    """Show each budget's cuts, memory and compute, and a fleet's allocation."""
    settings = new_settings(merged(*(configs or ()), read_pairs(pairs or ())))

    from fade_flower.app.cli.plan_data import describe_plans
    from fade_flower.app.cli.plan_view import show_plans

    plans = describe_plans(settings)
    if settings.fleet_file:  # It needs scipy, which a device lacks.
        from fade_flower.app.cli.allocation_view import describe_allocation, show_allocation

        plans["allocation"] = describe_allocation(settings)
    if as_json:
        print(json.dumps(plans, indent=2))
        return
    show_plans(plans)
    if settings.fleet_file:
        show_allocation(plans["allocation"], settings)


def run(
    configs: Configs = None,
    pairs: Pairs = None,
    out: Annotated[Path | None, Option(help="The run folder. Default: a new one in runs/.")] = None,
    resume: Annotated[
        bool, Option("--resume", help="Carry on the run in --out, or the latest in runs/.")
    ] = False,
    nodes: Nodes = None,
    runtime: Runtime = "auto",
    fleet: Fleet = None,
) -> None:
    """Train a model."""
    given = (*(configs or ()), read_pairs(pairs or ()))
    api.run(*given, out=out, resume=resume, nodes=nodes, runtime=runtime, fleet=fleet)


def compare(
    configs: Annotated[
        list[str],
        Argument(
            metavar="CONFIG...",
            help="A row each: files, or names from strategies/. Or one file that has all rows.",
        ),
    ],
    out: Annotated[Path, Option(help="A new folder, or an earlier comparison to carry on.")],
    pairs: Pairs = None,
    bases: Annotated[
        list[str] | None,
        Option("--base", metavar="CONFIG", help="Defaults for all rows. May be repeated."),
    ] = None,
    vary: Annotated[
        list[str] | None, Option(metavar="KEY=A,B,C", help="A row for each value. May be repeated.")
    ] = None,
    tune: Annotated[
        list[str] | None,
        Option(
            metavar="KEY=A,B,C",
            help="Each row takes its best on validation data. With A,B,... it tries more values.",
        ),
    ] = None,
    seeds: Annotated[
        int | None, Option(min=1, max=MAX_SEEDS, help="Runs in each row. Default: 1.")
    ] = None,
    attack: Annotated[
        str | None, Option(help=f"One of {', '.join(TEST_ATTACKS)}. Default: cascade.")
    ] = None,
    results: Annotated[
        Path | None,
        Option(help="Keep a small file of each run here. A run that has one is not made again."),
    ] = None,
    jobs: Annotated[
        int | None, Option(min=1, max=256, help="Runs at once. Default: one a GPU, or one a core.")
    ] = None,
    runtime: Annotated[str, Option(help="local for one process a run, or ray.")] = "local",
    curve: Annotated[
        bool, Option("--curve", help="Also test at eight radii, for a chart in the report.")
    ] = False,
) -> None:
    """Run configs on the same data and seeds, and write a table and a report."""
    varied = tuple(Axis.parse(text, "--vary") for text in vary or ())
    if tune and len(tune) > 1:
        raise FadeError("--tune takes one setting. Give the others to --vary.")
    tuned = Axis.parse(tune[0], "--tune") if tune else None
    flags = Flags(bases or (), read_pairs(pairs or ()), varied, tuned)
    compared(configs, flags, out, seeds, attack, results, jobs, runtime, curve)


def withdraw(
    run_dir: RunDir,
    clients: Annotated[list[str], Argument(metavar="CLIENT...", help="Their numbers.")],
    out: Annotated[Path, Option(help="A new or empty folder, for the run without them.")],
    nodes: Nodes = None,
    runtime: Runtime = "auto",
    fleet: Fleet = None,
) -> None:
    """Delete clients' state, and train again without them from before their first round."""
    from fade_flower.app.cli.withdrawing import withdraw

    withdraw(RunFolder(run_dir), " ".join(clients), out, nodes=nodes, runtime=runtime, fleet=fleet)


def split(
    out: Annotated[Path, Option(help="A new or empty folder.")],
    configs: Configs = None,
    pairs: Pairs = None,
) -> None:
    """Write a folder of data for each device, as the simulation would deal it."""
    given = merged(*(configs or ()), read_pairs(pairs or ()))
    settings = new_settings({**ONE_A_ROUND, **given})  # The usual cohort may exceed num-clients.
    check_unused(out)
    if settings.split == "by-folder" and settings.dataset != "table":
        raise FadeError("split: with 'by-folder', each client's folder is already its device's.")

    from fade_flower.app.data.device_folders import write_device_folders
    from fade_flower.app.data.loading import load_data

    gone = settings.withdrawn_clients
    with displayed():
        folders = write_device_folders(
            data := load_data(settings), out.resolve(), reader_for(settings.modality), gone
        )
    names = (name for client, name in enumerate(data.client_names) if client not in gone)
    for folder, name in zip(folders, names, strict=False):
        print(f"{folder.name}: {name}")
    print(f"Wrote {len(folders)} folders to {out}. Each can be a device's --data-dir.")
