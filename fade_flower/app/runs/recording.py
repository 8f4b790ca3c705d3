"""A run's life in its folder: claiming it, and saying how the run ended."""

import logging
import platform
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fade_flower.app.data.bounds import HELD_OUT
from fade_flower.app.data.cache import decoded_root
from fade_flower.app.runs.completeness import check_complete
from fade_flower.app.runs.data_warnings import DUPLICATES, UNCHECKED, data_warnings, duplicate_facts
from fade_flower.app.runs.fingerprint import fingerprint_facts, is_same_data, shareable
from fade_flower.app.runs.folder import RunFolder, without_heads
from fade_flower.app.runs.lineage import start_facts
from fade_flower.app.runs.privacy_claim import START
from fade_flower.app.runs.provenance import CODE, Code, check_same_code, code_of
from fade_flower.app.runs.resuming import settle
from fade_flower.app.runs.trained import ORIGIN, OUTPUTS, check_model, read_spec
from fade_flower.app.runs.withdrawal import delete_state
from fade_flower.core import hardware
from fade_flower.core.files import WriteFailed, make_private, write_whole
from fade_flower.core.models.architecture import released
from fade_flower.core.models.blueprint import BLUEPRINT
from fade_flower.core.training.ways import STREAMED
from fade_flower.errors import FadeError
from fade_flower.federation.experiment import Experiment
from fade_flower.federation.personal import protocol

log = logging.getLogger(__name__)

PATHS, DEVICE_BUDGETS = "training_paths", "device_budgets"
LASTING = ORIGIN, OUTPUTS, PATHS, START, UNCHECKED, DEVICE_BUDGETS
"""What the summary says of the rounds before a resume."""


@contextmanager
def recording(experiment: Experiment, app: Path | None = None) -> Iterator[RunFolder]:
    """Hold the run's folder. Edits to the files of the `app` folder count as the run's own code."""
    settings = experiment.settings
    code = code_of(settings, app)
    folder = RunFolder.named_in(settings)
    with folder.held():
        # Another run may have taken the folder since the settings were checked.
        settle({**settings.written(), "output-dir": str(folder.path)})
        check_complete(folder, settings)
        facts = _facts(experiment) | {CODE: code}
        if experiment.device_budgets:
            facts[DEVICE_BUDGETS] = list(experiment.device_budgets.items())
        if folder.rounds_done():
            check_same_run(folder, experiment, code)
            _say_if_now_streamed(folder.read_summary(), experiment)
            if is_same_data(folder.read_summary(), experiment.fingerprint, settings) is None:
                facts[UNCHECKED] = True
            facts |= {key: value for key, value in folder.read_summary().items() if key in LASTING}
        folder.begin(settings, facts)
        for warning in data_warnings(facts | {DUPLICATES: None}, settings):  # Those were logged.
            log.warning("%s", warning)
        for left_open in (decoded_root(), folder.clients):  # By an earlier release.
            make_private(left_open)
        if blueprint := experiment.architecture.backbone.blueprint:
            write_whole(folder.path / BLUEPRINT, blueprint.written().encode())
        delete_state(folder, settings.withdrawn_clients)
        try:
            yield folder
        except KeyboardInterrupt:
            folder.note_ending(status="interrupted")
            raise
        except Exception as error:
            reason = str(error) if isinstance(error, FadeError) else repr(error)
            with suppress(WriteFailed):  # On a full disk, the first error is the one to show.
                folder.note_ending(status="failed", error=reason)
            raise


def _say_if_now_streamed(summary: dict[str, Any], experiment: Experiment) -> None:
    for plan in experiment.plans_in_use:
        count = len(summary.get("partitions", {}).get(plan.label, ()))
        if plan.way is STREAMED and count > 1:
            log.warning(
                "Clients on %s have trained %d modules so far. From now on they train the whole "
                "model, streamed from their disks",
                *(plan.label, count),
            )


def check_same_run(folder: RunFolder, experiment: Experiment, code: Code) -> None:
    """Refuse to resume if the run's data or code has changed.

    Equal settings are not enough when they name files, which may have changed.
    """
    is_same = is_same_data(folder.read_summary(), experiment.fingerprint, experiment.settings)
    if is_same is False or read_spec(folder) != experiment.architecture.spec:
        raise FadeError(
            f"data-dir: the {experiment.settings.task.noun} have changed since the run in "
            f"{folder.path} began. Restore them, or begin a new run with that folder as its "
            "start-weights."
        )
    if folder.read_summary()["fleet"] != _fleet(experiment):
        raise FadeError(
            f"fleet-file: it has changed since the run in {folder.path} began. "
            "Restore it, from `fleet` in that folder's summary.json."
        )
    check_same_code(folder, experiment.settings, code)
    backbone = without_heads(released(folder.read_tensors(folder.checkpoint)))
    check_model(folder, backbone, experiment.architecture, folder.rounds_done())


def fingerprint_of(experiment: Experiment) -> str:
    return shareable(experiment.fingerprint, experiment.settings)


def _fleet(experiment: Experiment) -> dict[str, Any] | None:
    fleet = experiment.fleet
    return fleet.model_dump(mode="json", by_alias=True, exclude_defaults=True) if fleet else None


def _facts(experiment: Experiment) -> dict[str, Any]:
    settings, architecture = experiment.settings, experiment.architecture
    spec, packages = architecture.spec, ("fade-flower", "flwr", "torch", "numpy")
    return {
        "strategy": settings.strategy,
        "model": settings.model,
        "dataset": settings.dataset,
        "seed": settings.seed,
        "images": {"shape": spec.shape, "classes": spec.classes},
        HELD_OUT: dict(zip(spec.classes, spec.held_out, strict=False)),
        **fingerprint_facts(experiment.fingerprint, settings),
        **(duplicate_facts(experiment.data.duplicates, settings) if experiment.data else {}),
        **start_facts(experiment),
        "tested_on": "server" if experiment.data else "devices",
        **protocol(settings),
        "layers": [layer.name for layer in architecture.layers],
        "partitions": {
            plan.label: [architecture.label(module) for module in plan.modules]
            for plan in (*experiment.plans, *experiment.plans_in_use)
        },
        "fleet": _fleet(experiment),
        "versions": {"python": platform.python_version(), **{p: version(p) for p in packages}},
        "hardware": hardware.describe(experiment.device),
    }


def total_costs(lines: Sequence[Mapping[str, Any]]) -> dict[str, int]:
    """Return what a run cost its clients. Memory and compute are by the planner's model."""
    jobs = [
        job
        for line in lines
        for job in zip(line["budget_bytes"], line["memory_bytes"], strict=True)
    ]
    least = min(budget for budget, _ in jobs)
    return {
        "peak_memory_bytes": max(memory for _, memory in jobs),
        "least_budget_bytes": least,
        "least_budget_peak_memory_bytes": max(memory for budget, memory in jobs if budget == least),
        "jobs": len(jobs),
        "jobs_over_budget": sum(memory > budget for budget, memory in jobs),
        **{key: sum(line[key] for line in lines) for key in ("flops", "bytes_down", "bytes_up")},
    }
