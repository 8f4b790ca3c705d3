"""The commands that test and use what a run has trained."""

import json
import textwrap
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from fade_flower.app.cli.options import AsJson, RunDir
from fade_flower.app.comparison.record import is_comparison
from fade_flower.app.evaluating import chosen_attack, keep_curve, report_of, settings_of_test
from fade_flower.app.garbage import few_full_collections
from fade_flower.app.launch.display import displayed
from fade_flower.app.runs.folder import RunFolder
from fade_flower.app.runs.kept_rounds import folder_at
from fade_flower.app.runs.radius_curve import radii_of
from fade_flower.core.file_names import legible, printable
from fade_flower.errors import FadeError
from fade_flower.federation.settings.tasks import TEST_ATTACKS
from fade_flower.fleet.folders import ServerFolder

if TYPE_CHECKING:
    from fade_flower.app.runs.prediction import Prediction

AttackName = Annotated[
    str | None,
    Option(
        help=f"One of {', '.join(TEST_ATTACKS)}. Default: cascade, or pgd with --steps or "
        "--restarts. AutoAttack needs its extra."
    ),
]

Round = Annotated[
    int | None,
    Option("--round", min=1, help="Take the model of this round, if the run has kept it."),
]


def evaluate(
    run_dir: RunDir,
    attack: AttackName = None,
    server_round: Round = None,
    samples: Annotated[
        int | None, Option(min=0, help="Most test examples. 0: all. Default: as in the run.")
    ] = None,
    steps: Annotated[
        int | None, Option(min=1, max=10_000, help="Steps of PGD. Default: 20.")
    ] = None,
    restarts: Annotated[
        int | None, Option(min=1, max=1000, help="Random starts of PGD. Default: 1.")
    ] = None,
    epsilon: Annotated[str | None, Option(help="The radius. Default: the run's.")] = None,
    threat: Annotated[str | None, Option(help="linf or l2. Default: the run's.")] = None,
    curve: Annotated[
        bool,
        Option("--curve", help="Also at radii from 0 to twice that radius, for the report too."),
    ] = False,
    checks: Annotated[bool, Option(help="Check for masked gradients.")] = True,
    data_dir: Annotated[Path | None, Option(help="Where the data lies now.")] = None,
    fleet: Annotated[
        Path | None, Option(help="Test on this fleet's devices, each on its own data.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Measure a run's clean and robust accuracy on the test set."""
    attack, steps, restarts = chosen_attack(attack, steps, restarts, "--")
    if fleet and data_dir:
        raise FadeError("--data-dir: with --fleet, each device has its own data.")
    folder = folder_at(run_dir, server_round)
    settings = settings_of_test(folder, attack, samples, epsilon, threat, data_dir)
    if (
        fleet
        and settings.keeps_state
        and folder.round not in (None, folder.read_summary()["rounds"])
    ):
        raise FadeError("--round: the devices keep their own BatchNorm of the last round alone.")
    radii = radii_of(settings, attack) if curve else []

    from fade_flower.app.cli.results_view import show_evaluation
    from fade_flower.app.runs.assessment import Interrupted, Request

    request = Request(attack, steps, restarts, radii, checks, folder.round)
    if fleet:
        from fade_flower.app.launch.fleet_server import evaluate_on_fleet

        server = ServerFolder.find(fleet)
        folder.read_model()
        settings = settings.model_copy(update={"output_dir": str(folder.path)})
        with displayed(to_stderr=as_json) as display:
            report = evaluate_on_fleet(settings, request, server, display)
    else:
        with displayed(to_stderr=True):
            try:
                report = report_of(folder, settings, request)
            except Interrupted as stopped:
                report = stopped.report
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        show_evaluation(report)
    with displayed(to_stderr=True):
        keep_curve(folder, report)
    if report.get("interrupted"):
        raise KeyboardInterrupt


@few_full_collections()
def report(
    directory: Annotated[Path, Argument(metavar="DIR", help="A run's or a comparison's folder.")],
) -> None:
    """Write report.html, one file which needs no network, and a run's model card."""
    from fade_flower.app.report.comparison import write_comparison_report
    from fade_flower.app.report.model_card import write_model_card
    from fade_flower.app.report.run import write_run_report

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


@few_full_collections()
def predict(
    run_dir: Annotated[
        Path,
        Argument(help="A run's folder, a device's folder, or that of its published model."),
    ],
    inputs: Annotated[
        list[str],
        Argument(
            metavar="INPUT...",
            help="Images, folders of them, .npz files, or what else the model reads.",
        ),
    ],
    server_round: Round = None,
    as_json: AsJson = False,
) -> None:
    """Classify inputs with a model: a line of input, label and probability for each."""
    from fade_flower.app.runs.prediction import predictions

    (_show_json if as_json else _show_lines)(predictions(run_dir, inputs, server_round))


def _show_lines(predictions: Iterable["Prediction"]) -> None:
    for name, label, probability in predictions:
        print(printable(name), printable(label), f"{probability:.4f}", sep="\t")


def _show_json(predictions: Iterable["Prediction"]) -> None:
    """Print one array, which is closed even if some inputs fail."""
    print("[", end="")
    try:
        for place, each in enumerate(predictions):
            row = json.dumps(each._asdict() | {"input": legible(each.input)})
            print(",\n " if place else "\n ", row, end="")
    finally:
        print("\n]")


@few_full_collections()
def export(
    run_dir: RunDir,
    out: Annotated[
        str,  # A Path would lose the slash.
        Argument(
            help="NAME.pt2 (torch.export), NAME.pt (TorchScript), NAME.onnx, NAME.safetensors, "
            "or NAME/ for a folder that timm or transformers loads."
        ),
    ],
    server_round: Round = None,
) -> None:
    """Write a run's model, with its classes and preprocessing, for use without this package."""
    from fade_flower.app.runs import export

    _, code, takes = export.export(folder_at(run_dir, server_round), out)
    print(f"Wrote {out}. It gives logits, and takes {takes}")
    print("The classes and the preprocessing come with it. To load it:")
    print(textwrap.indent(code, "  "))
