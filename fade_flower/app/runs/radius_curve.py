"""Robust accuracy against the attack's radius, as a run folder keeps it."""

import json
import logging
import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from fade_flower.app.runs.folder import RunFolder
from fade_flower.core.files import WriteFailed, write_whole
from fade_flower.core.options.topics import WITH_PGD
from fade_flower.errors import FadeError
from fade_flower.federation.settings import Settings

log = logging.getLogger(__name__)

FILE_NAME, SHARES = "curve.json", (0, 0.25, 0.5, 0.75, 1, 1.25, 1.5, 2)


def radii_of(settings: Settings, attack: str) -> list[float]:
    if attack not in WITH_PGD and not settings.task.strong_attack_has_radius:
        raise FadeError(f"--curve: {attack} has no radius.")
    if not settings.radius:
        raise FadeError("--curve: the run's radius is 0. Give one with --epsilon.")
    most = 1 if settings.threat == "linf" else math.inf
    return [min(most, share * settings.radius) for share in SHARES]


def save_curve(folder: RunFolder, report: Mapping[str, Any]) -> bool:
    """Keep a test that has a curve, if it is of the run's own model. Return whether it was kept."""
    if not report["curve"] or folder.round:
        return False
    kept = {key: value for key, value in report.items() if not key.startswith("by_")}
    try:
        text = json.dumps(kept, indent=2)
        write_whole(folder.path / FILE_NAME, text.encode() + b"\n")
    except WriteFailed as error:
        log.warning("The curve is not saved. %s", error)
        return False
    return True


def stored_curve(folder: RunFolder) -> dict[str, Any] | None:
    """Return the latest test with a curve, unless the run has trained on since."""
    with suppress(OSError, ValueError, KeyError):
        report: dict[str, Any] = json.loads((folder.path / FILE_NAME).read_bytes())
        return report if report["rounds"] == folder.read_summary()["rounds"] else None
    return None
