"""A finished run's figures for the table. What takes time is kept in its folder."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from fade_flower.app.comparison.record import Curve, Result
from fade_flower.app.runs.assessment import Assessment, Request
from fade_flower.app.runs.dependence import checked_summary
from fade_flower.app.runs.folder import RunFolder
from fade_flower.app.runs.kept_rounds import BEST_ROUND
from fade_flower.app.runs.outcome_warnings import COLLAPSE
from fade_flower.core.evaluation.accuracy import STEPS, Score
from fade_flower.core.evaluation.causes import with_dependence
from fade_flower.core.files import write_whole
from fade_flower.errors import FadeError
from fade_flower.federation.progress import attack_title, validated


def validation_of(folder: RunFolder) -> tuple[float, float]:
    """Return a run's robust and clean accuracy in validation.

    They are of its best round if it keeps that, or else of the one whose model it ends with.
    """
    lines, best = folder.read_metrics(), folder.read_summary().get(BEST_ROUND)
    last = lines[(best or lines[-1].get(COLLAPSE, {}).get("back_to_round", 0)) - 1]
    if "validation_samples" not in last:
        raise FadeError("its last round was not validated. Set evaluate-every to 1.")
    return last["validation_robust_accuracy"], last["validation_clean_accuracy"]


def _made_for(folder: RunFolder) -> dict[str, Any]:
    summary = folder.read_summary()
    return {"rounds": summary["rounds"], "samples": summary["samples"]}


def _file(folder: RunFolder, attack: str) -> Path:
    return folder.path / f"evaluation-{attack}.json"


def stored_evaluation(folder: RunFolder, attack: str) -> dict[str, Any] | None:
    found: dict[str, Any] = {}
    with suppress(FileNotFoundError, ValueError):
        found = json.loads(_file(folder, attack).read_bytes())
    return found if _made_for(folder).items() <= found.items() else None


def evaluation_of(folder: RunFolder, attack: str) -> dict[str, Any]:
    if found := stored_evaluation(folder, attack):
        return found
    assessment, request = Assessment(folder, folder.read_settings()), Request(attack)
    summary = folder.read_summary()
    if attack in ("pgd", summary["attack"]):  # The run has that figure, and lacks only the checks.
        found = assessment.trust(request, Score(masked=summary["masked_samples"]))
    else:
        task, count = assessment.settings.task, len(assessment.eval_set.images)
        print(f"Testing with {attack_title(attack)} on {count:,} {task.noun}", flush=True)
        found = assessment.report(request)
    found |= _made_for(folder)
    write_whole(_file(folder, attack), json.dumps(found, indent=2).encode() + b"\n")
    return found


def curve_of(folder: RunFolder) -> Curve:
    scores = ((line["round"], validated(line)) for line in folder.read_metrics())
    return [(number, score["clean"], score["robust"]) for number, score in scores if score]


def result_of(folder: RunFolder, root: Path, attack: str) -> Result:
    summary, found = checked_summary(folder), evaluation_of(folder, attack)
    more = {
        "folder": folder.path.relative_to(root).as_posix(),
        "pgd_accuracy": None if attack == "pgd" else summary["pgd_accuracy"],
        "curve": curve_of(folder),
        "collapses": sum(COLLAPSE in line for line in folder.read_metrics()),
    }
    if attack == "pgd":
        more |= {"attack": f"pgd-{STEPS}", "robust_accuracy": summary["pgd_accuracy"]}
    causes = found.get("depends_on") or summary.get("depends_on", [])
    return Result.model_validate(with_dependence(summary | found | more, causes))
