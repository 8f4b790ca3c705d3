"""`fade_flower.evaluate`, and what `fade evaluate` shares with it. It loads torch only to test."""

from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fade_flower.app.code_digests import start_afresh
from fade_flower.app.garbage import few_full_collections
from fade_flower.app.runs.folder import RunFolder
from fade_flower.app.runs.kept_rounds import folder_at
from fade_flower.app.runs.radius_curve import radii_of, save_curve
from fade_flower.core.options.values import one_of
from fade_flower.errors import FadeError
from fade_flower.federation.settings import Settings
from fade_flower.federation.settings.tasks import TEST_ATTACKS, task_of

if TYPE_CHECKING:
    from torch import nn

    from fade_flower.app.runs.assessment import Request
    from fade_flower.core.library.evaluating import Evaluation
    from fade_flower.core.library.layers import Layers

STEPS = 20


def evaluate(
    model: "nn.Module | Layers | str | PathLike[str]",
    dataset: Any = None,
    *,
    epsilon: float | str | None = None,
    threat: str | None = None,
    attack: str | None = None,
    steps: int | None = None,
    restarts: int | None = None,
    samples: int | None = None,
    checks: bool = True,
    device: str = "auto",
    round: int | None = None,
    curve: bool = False,
) -> "Evaluation":
    """Measure a model's clean and robust accuracy. The model is not changed.

    - `model` is any classifier of pixels in [0, 1], or what `cut` gave, or a run folder.
    - `dataset` is any map-style Dataset of `(image, label)`. A run has its own test set.
    - `epsilon` is the attack's radius, and `threat` its norm, `"linf"` or `"l2"`. A run has its
      own. Otherwise you must give the radius, and the norm is `"linf"` by default.
    - `attack` is `"cascade"` by default, or `"pgd"`, `"autoattack"` or, for text, `"edits"`.
    - `steps` and `restarts` are those of `"pgd"`, and choose it. The defaults are 20 and 1.
    - `samples` limits the test to so many examples, drawn at random but always the same.
    - `checks` looks for [masked gradients](evaluation.md#masked-gradients) on 100 of them.
    - `device` is `"cpu"`, `"cuda"` or `"auto"`, which takes a GPU if there is one.
    - `round` chooses a round whose model the run has kept.
    - `curve` also tests a run at eight radii, which are then under `"curve"` in the `report`.
    """
    from torch import nn

    from fade_flower.core.evaluation.attackers import AttackChoice
    from fade_flower.core.library.evaluating import Evaluation, evaluate_model
    from fade_flower.core.library.layers import Layers
    from fade_flower.core.library.recipe import Recipe

    attack, steps, restarts = chosen_attack(attack, steps, restarts)
    if not isinstance(samples, int | None) or (samples or 0) < 0:
        raise FadeError(f"samples: give a whole number, or 0 for all, and not {samples!r}.")
    if isinstance(model, str | PathLike):
        folder = folder_at(Path(model), round)
        settings = settings_of_test(folder, attack, samples, epsilon, threat, device=device)
        if dataset is None:
            from fade_flower.app.runs.assessment import Request

            radii = radii_of(settings, attack) if curve else ()
            request = Request(attack, steps, restarts, radii, checks, folder.round)
            keep_curve(folder, report := report_of(folder, settings, request))
            return Evaluation.of(report)
        if settings.modality != "images":
            raise FadeError("dataset: a run on text is tested on its own test set. Leave it out.")
        from fade_flower.app.runs.trained import load_model

        model, epsilon, threat = load_model(model, round), settings.radius, settings.threat
    elif not isinstance(model, nn.Module | Layers):
        raise FadeError(f"model: give an nn.Module or a run folder, not a {type(model).__name__}.")
    elif round is not None:
        raise FadeError("round: only a run folder has rounds.")
    elif epsilon is None:
        raise FadeError("epsilon: give the attack's radius, such as epsilon=4 / 255.")
    if curve:
        raise FadeError("curve: it is for a run on its own test set. Call again for each epsilon.")
    task_of("", "images").check_attack(attack)
    options = Recipe(epsilon=epsilon, threat=threat or "linf", device=device)
    choice = AttackChoice(attack, options.radius, steps, restarts)
    return evaluate_model(model, dataset, choice, options, samples=samples or 0, checks=checks)


def chosen_attack(
    attack: str | None, steps: int | None, restarts: int | None, dashes: str = ""
) -> tuple[str, int, int]:
    """Return the attack with its steps and restarts. An error names them after these `dashes`."""
    try:
        attack = one_of(TEST_ATTACKS)(attack or ("pgd" if steps or restarts else "cascade"))
    except ValueError as error:
        raise FadeError(f"{dashes}attack: {error}.") from None
    both = f"{dashes}steps and {dashes}restarts"
    if not all(each is None or (isinstance(each, int) and each > 0) for each in (steps, restarts)):
        raise FadeError(f"{both} must be whole numbers from 1 up.")
    steps, restarts = steps or STEPS, restarts or 1
    if attack != "pgd" and (restarts, steps) != (1, STEPS):
        raise FadeError(f"{both} are PGD's, and no other attack has them.")
    return attack, steps, restarts


def settings_of_test(
    folder: RunFolder,
    attack: str,
    samples: int | None,
    epsilon: float | str | None,
    threat: str | None,
    data_dir: Path | None = None,
    device: str = "auto",
) -> Settings:
    """Return the run's settings, with those that a test may change."""
    changes = {"test-samples": samples, "epsilon": epsilon, "data-dir": data_dir, "device": device}
    given: dict[str, object] = {key: value for key, value in changes.items() if value is not None}
    given["collapse-guard"] = False  # It would refuse a radius of 0.
    stored = folder.read_settings()
    if data_dir and stored.has_own_images and not stored.reads_clients:
        given["dataset-options"] = ""
        from fade_flower.app.data.readers import reader_for

        given["dataset"] = reader_for(stored.modality).dataset_at(
            data_dir.expanduser(), stored.dataset
        )
    if threat and (other := Settings.read({"threat": threat}).threat) != stored.threat:
        # The run's radii mean nothing in another norm.
        given = dict.fromkeys(("epsilon", "train-epsilon", "attack-step-size"), "auto") | given
        given["threat"] = other
    settings = Settings.read({**stored.written(), **given})
    if not settings.traits.is_classifier:
        raise FadeError(settings.task.why_no_attack)
    settings.task.check_attack(attack)
    return settings


def report_of(folder: RunFolder, settings: Settings, request: "Request") -> dict[str, Any]:
    """Test a run on this machine."""
    from fade_flower.app.runs.assessment import Assessment
    from fade_flower.app.runs.completeness import check_client_states

    if any(folder.clients.glob("*/*")):  # With none, the result says that it is their average.
        check_client_states(folder, settings)
    start_afresh()
    with few_full_collections():
        assessment = Assessment(folder, settings)
    return assessment.report(request)


def keep_curve(folder: RunFolder, report: dict[str, Any]) -> None:
    """Save the test's curve, if it has one, and draw it in the run's report."""
    if save_curve(folder, report) and folder.report.exists():
        from fade_flower.app.report.run import write_run_report

        write_run_report(folder)
