"""A finished run's figures for the table. What takes time is kept in its folder."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from fade_flower.comparison.record import Result
from fade_flower.errors import FadeError
from fade_flower.evaluation.accuracy import Score
from fade_flower.evaluation.causes import with_dependence
from fade_flower.files import write_whole
from fade_flower.runs.assessment import Assessment, Request
from fade_flower.runs.dependence import checked_summary
from fade_flower.runs.folder import RunFolder


def validation_of(folder: RunFolder) -> tuple[float, float]:
    if "validation_samples" not in (last := folder.read_metrics()[-1]):
        raise FadeError("its last round was not validated. Set evaluate-every to 1.")
    return last["validation_robust_accuracy"], last["validation_clean_accuracy"]


def result_of(folder: RunFolder, root: Path, attack: str) -> Result:
    summary, kept = checked_summary(folder), folder.path / f"evaluation-{attack}.json"
    made_for = {"rounds": summary["rounds"], "samples": summary["samples"]}
    found: dict[str, Any] = {}
    with suppress(FileNotFoundError, ValueError):
        found = json.loads(kept.read_bytes())
    if not made_for.items() <= found.items():
        assessment, request = Assessment(folder, folder.read_settings()), Request(attack)
        # The run itself has tested with PGD, so only the checks are missing.
        known = Score(masked=summary["masked_samples"])
        found = assessment.trust(request, known) if attack == "pgd" else assessment.report(request)
        write_whole(kept, json.dumps(found := found | made_for, indent=2).encode() + b"\n")
    place = {"folder": folder.path.relative_to(root).as_posix()}
    causes = found.get("depends_on") or summary.get("depends_on", [])
    return Result.model_validate(with_dependence(summary | found | place, causes))
