"""The `fade` command. Each verb imports what it needs, so that `--help` and errors are quick."""

import io
import json
import math
import shlex
import signal
import sys
import textwrap
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from fade_flower import api
from fade_flower.cli import fleet_commands
from fade_flower.cli.compare_file import Flags, design_of
from fade_flower.cli.options import AsJson, Configs, Pairs
from fade_flower.comparison.design import ATTACKS, MAX_SEEDS, Axis
from fade_flower.comparison.record import is_comparison
from fade_flower.errors import FadeError, unknown_choice
from fade_flower.files import check_unused
from fade_flower.fleet.folders import ServerFolder
from fade_flower.launch.app_folder import lay_out, merged, shipped_app
from fade_flower.launch.display import displayed
from fade_flower.runs.folder import RunFolder
from fade_flower.runs.resuming import new_settings
from fade_flower.settings import Settings
from fade_flower.settings.sources import read_pairs

CURVE = (0, 0.25, 0.5, 0.75, 1, 1.25, 1.5, 2)

app = typer.Typer(
    help="Federated adversarial training for devices too small to train a model whole.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)

RunDir = Annotated[Path, Argument(help="A run folder.")]
Nodes = Annotated[int | None, Option(help="Simulated nodes. Default: suits the machine.")]
Runtime = Annotated[
    str,
    Option(help="ray; local for this process alone; or auto, which takes Ray for several nodes."),
]
Fleet = Annotated[
    Path | None, Option(help="Train on real devices: a folder from `fade fleet init`.")
]
AttackName = Annotated[
    str, Option(help=f"One of {', '.join(ATTACKS)}. AutoAttack needs its extra.")
]


@app.command()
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


@app.command()
def withdraw(
    run_dir: RunDir,
    clients: Annotated[list[str], Argument(metavar="CLIENT...", help="Their numbers.")],
    out: Annotated[Path, Option(help="A new or empty folder, for the run without them.")],
    nodes: Nodes = None,
    runtime: Runtime = "auto",
    fleet: Fleet = None,
) -> None:
    """Delete clients' state, and train again without them from before their first round."""
    from fade_flower.cli.withdrawing import withdraw

    withdraw(RunFolder(run_dir), " ".join(clients), out, nodes=nodes, runtime=runtime, fleet=fleet)


@app.command()
def plan(configs: Configs = None, pairs: Pairs = None, as_json: AsJson = False) -> None:
    """Show each budget's cuts, memory and compute, and a fleet's allocation."""
    settings = new_settings(merged(*(configs or ()), read_pairs(pairs or ())))

    from fade_flower.cli.plan_data import describe_plans
    from fade_flower.cli.plan_view import show_plans

    plans = describe_plans(settings)
    if settings.fleet_file:  # It needs scipy, which a device lacks.
        from fade_flower.cli.allocation_view import describe_allocation, show_allocation

        plans["allocation"] = describe_allocation(settings)
    if as_json:
        print(json.dumps(plans, indent=2))
        return
    show_plans(plans)
    if settings.fleet_file:
        show_allocation(plans["allocation"], settings)


@app.command()
def split(
    out: Annotated[Path, Option(help="A new or empty folder.")],
    configs: Configs = None,
    pairs: Pairs = None,
) -> None:
    """Write a folder of images for each device, as the simulation would deal them."""
    settings = new_settings(merged(*(configs or ()), read_pairs(pairs or ())))
    check_unused(out)
    if settings.split == "by-folder" and settings.dataset != "table":
        raise FadeError("split: with 'by-folder', each client's folder is already its device's.")

    from fade_flower.data.device_folders import write_device_folders
    from fade_flower.data.federated import load_data

    with displayed():
        folders = write_device_folders(
            data := load_data(settings), out.resolve(), settings.task.reader()
        )
    for folder, name in zip(folders, data.client_names, strict=False):
        print(f"{folder.name}: {name}")
    print(f"Wrote {len(folders)} folders to {out}. Give each to its device, as in:")
    print(f"  fade join device-0 --data-dir {shlex.quote(str(folders[0]))}")


@app.command()
def evaluate(
    run_dir: RunDir,
    attack: AttackName = "pgd",
    samples: Annotated[
        int | None, Option(min=0, help="Most test images. 0: all. Default: as in the run.")
    ] = None,
    steps: Annotated[int, Option(min=1, max=10_000, help="Steps of PGD.")] = 20,
    restarts: Annotated[int, Option(min=1, max=1000, help="Random starts of PGD.")] = 1,
    epsilon: Annotated[str | None, Option(help="The radius. Default: the run's.")] = None,
    threat: Annotated[str | None, Option(help="linf or l2. Default: the run's.")] = None,
    curve: Annotated[
        bool, Option("--curve", help="Also at radii from 0 to twice that radius.")
    ] = False,
    checks: Annotated[bool, Option(help="Check for masked gradients.")] = True,
    data_dir: Annotated[Path | None, Option(help="Where the data lies now.")] = None,
    fleet: Annotated[
        Path | None, Option(help="Test on this fleet's devices, each on its own images.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Measure a run's clean and robust accuracy on the test set."""
    attack = _chosen("--attack", attack, ATTACKS)
    if attack != "pgd" and (restarts, steps) != (1, 20):
        raise FadeError("--steps and --restarts are PGD's, and no other attack has them.")
    if fleet and data_dir:
        raise FadeError("--data-dir: with --fleet, each device has its own images.")
    folder = RunFolder(run_dir)
    changes = {"test-samples": samples, "epsilon": epsilon, "data-dir": data_dir, "device": "auto"}
    given: dict[str, object] = {key: value for key, value in changes.items() if value is not None}
    given["collapse-guard"] = False  # It would refuse a radius of 0.
    stored = folder.read_settings()
    if data_dir and stored.has_own_images and not stored.reads_clients:
        given["dataset"] = stored.task.reader().dataset_at(data_dir.expanduser(), stored.dataset)
    if threat and (other := Settings.read({"threat": threat}).threat) != stored.threat:
        # The run's radii mean nothing in another norm.
        given = dict.fromkeys(("epsilon", "train-epsilon", "attack-step-size"), "auto") | given
        given["threat"] = other
    settings = Settings.read({**stored.written(), **given})
    if not settings.task.is_classifier:
        raise FadeError(settings.task.why_no_attack)
    settings.task.check_attack(attack)
    if curve and attack != "pgd" and not settings.task.strong_attack_has_radius:
        raise FadeError(f"--curve: {attack} has no radius.")
    if curve and not settings.radius:
        raise FadeError("--curve: the run's radius is 0. Give one with --epsilon.")

    from fade_flower.cli.results_view import show_evaluation
    from fade_flower.runs.assessment import Assessment, Request
    from fade_flower.runs.completeness import check_client_states

    most = 1 if settings.threat == "linf" else math.inf
    radii = [min(most, share * settings.radius) for share in CURVE] if curve else []
    request = Request(attack, steps, restarts, radii, checks)
    if fleet:
        from fade_flower.launch.fleet_server import evaluate_on_fleet

        server = ServerFolder.find(fleet)
        folder.read_model()
        settings = settings.model_copy(update={"output_dir": str(folder.path)})
        with displayed(to_stderr=as_json) as display:
            report = evaluate_on_fleet(settings, request, server, display)
    else:
        if any(folder.clients.glob("*/*")):  # With none, the result says that it is their average.
            check_client_states(folder, settings)
        report = Assessment(folder, settings).report(request)
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        show_evaluation(report)


@app.command()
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
        Option("--base", metavar="CONFIG", help="Settings under every row's. May be repeated."),
    ] = None,
    vary: Annotated[
        list[str] | None, Option(metavar="KEY=A,B,C", help="A row for each value. May be repeated.")
    ] = None,
    tune: Annotated[
        list[str] | None,
        Option(
            metavar="KEY=A,B,C",
            help="Each row takes its best on validation data. With A,B,... it searches on.",
        ),
    ] = None,
    seeds: Annotated[
        int | None, Option(min=1, max=MAX_SEEDS, help="Runs in each row. Default: 1.")
    ] = None,
    attack: Annotated[
        str | None, Option(help=f"One of {', '.join(ATTACKS)}. Default: pgd.")
    ] = None,
    results: Annotated[
        Path | None,
        Option(help="Keep a small file of each run here. A run that has one is not made again."),
    ] = None,
    jobs: Annotated[
        int | None, Option(min=1, max=256, help="Runs at once. Default: one a GPU, or one a core.")
    ] = None,
    runtime: Annotated[str, Option(help="local for one process a run, or ray.")] = "local",
) -> None:
    """Run configs on the same data and seeds, and write a table and a report."""
    runtime = _chosen("--runtime", runtime, api.RUNTIMES)
    varied = tuple(Axis.parse(text, "--vary") for text in vary or ())
    if tune and len(tune) > 1:
        raise FadeError("--tune takes one setting. Give the others to --vary.")
    tuned = Axis.parse(tune[0], "--tune") if tune else None
    design = design_of(configs, Flags(bases or (), read_pairs(pairs or ()), varied, tuned))
    design = replace(
        design,
        seeds=seeds or design.seeds,
        attack=design.attack if attack is None else _chosen("--attack", attack, ATTACKS),
        results=results.expanduser() if results else design.results,
    ).spread()

    from fade_flower.cli.compare import Comparison
    from fade_flower.cli.results_view import show_comparison
    from fade_flower.comparison.table import Table
    from fade_flower.report.comparison import write_comparison_report

    out = out.expanduser().resolve()
    record = Comparison(out, design, runtime, jobs).run_all()
    show_comparison(Table(record))
    print(f"\nWrote table.csv, table.md, table.tex and {write_comparison_report(out)}")
    if missing := sum(design.seeds - len(row.results) for row in record.rows):
        raise FadeError(
            f"The table lacks {missing} of its runs. The same command tries them again."
        )


@app.command()
def report(
    directory: Annotated[Path, Argument(metavar="DIR", help="A run's or a comparison's folder.")],
) -> None:
    """Write report.html, one file which needs no network, and a run's model card."""
    from fade_flower.report.comparison import write_comparison_report
    from fade_flower.report.model_card import write_model_card
    from fade_flower.report.run import write_run_report

    with displayed():
        if is_comparison(directory):
            print(f"Wrote {write_comparison_report(directory.resolve())}")
        else:
            folder = RunFolder(directory)
            if has_card := bool(folder.read_metrics()) and "energy" in folder.read_summary():
                folder.read_model()  # The card has its digest.
            print(f"Wrote {write_run_report(folder)}")
            if has_card:
                print(f"Wrote {write_model_card(folder)}")


@app.command()
def predict(
    run_dir: RunDir,
    inputs: Annotated[
        list[str],
        Argument(
            metavar="INPUT...",
            help="Images, folders of them, .npz files, or what else the model reads.",
        ),
    ],
    as_json: AsJson = False,
) -> None:
    """Classify inputs with a run's model: a line of input, label and probability for each."""
    from fade_flower.cli.predictions_view import show_json, show_lines
    from fade_flower.runs.prediction import predictions

    (show_json if as_json else show_lines)(predictions(RunFolder(run_dir), inputs))


@app.command()
def export(
    run_dir: RunDir,
    out: Annotated[
        str,  # A Path would lose the slash.
        Argument(
            help="NAME.pt2 (torch.export), NAME.pt (TorchScript), NAME.onnx, NAME.safetensors, "
            "or NAME/ for a folder that timm or transformers loads."
        ),
    ],
) -> None:
    """Write a run's model, with its classes and preprocessing, for use without this package."""
    from fade_flower.runs import export

    _, code, takes = export.export(RunFolder(run_dir), out)
    print(f"Wrote {out}. It gives logits, and takes {takes}")
    print("The classes and the preprocessing are in its metadata. To load it:")
    print(textwrap.indent(code, "  "))


@app.command()
def new(directory: Annotated[Path, Argument(metavar="DIR", help="A new or empty folder.")]) -> None:
    """Make an app folder of your own, for `fade run` or `flwr run`."""
    lay_out(directory, shipped_app(), strategy="fade-auto")
    print(f"Made {directory}. Its settings are in pyproject.toml. To train:")
    print(f"  cd {shlex.quote(str(directory))} && fade run")


app.add_typer(fleet_commands.app, name="fleet")
app.command()(fleet_commands.join)
app.command()(fleet_commands.doctor)


def _chosen(flag: str, word: str, choices: tuple[str, ...]) -> str:
    if word.lower() not in choices:
        raise FadeError(f"{flag}: {unknown_choice(word, choices)}.")
    return word.lower()


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A path is printed as the bytes that it has.
        sys.stdout.reconfigure(errors="surrogateescape")
    try:
        app()
    except FadeError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        sys.exit(
            f"Error: {error.strerror}: {error.filename}" if error.filename else f"Error: {error}"
        )
