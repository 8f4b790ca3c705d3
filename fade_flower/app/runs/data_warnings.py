"""A run says what its data and its start-weights mean for its figures."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from fade_flower.app.runs.fingerprint import unchecked_text
from fade_flower.app.runs.privacy_claim import START, UNKNOWN_START
from fade_flower.federation.data.duplicates import Duplicates
from fade_flower.federation.settings import Settings

DUPLICATES, UNCHECKED = "duplicates", "data_unchecked"


def duplicate_facts(duplicates: Duplicates, settings: Settings) -> dict[str, Any]:
    """Return the summary's counts. A private run has them only in its log: they have no noise."""
    if not settings.has_own_images:
        return {}
    return {DUPLICATES: None if settings.is_private else asdict(duplicates)}


def data_warnings(summary: Mapping[str, Any], settings: Settings) -> list[str]:
    noun, start = settings.task.noun, summary.get(START, UNKNOWN_START)
    found = Duplicates(**summary.get(DUPLICATES) or {}).notes(noun)
    if summary.get(UNCHECKED):
        found.append(unchecked_text(noun))
    if start["may_know_test"]:
        found.append(
            f"The start-weights may have been trained on many of the test {noun}, since their run "
            "had another test set. The accuracy may then be far too high. Test on "
            f"{noun} that it never had. If it is of an earlier version, and the data is unchanged, "
            "hold-out = 'position' gives its test set."
        )
    elif start["spared"]:
        found.append(
            f"The start-weights were trained on up to {start['spared']:,} of the test {noun}, "
            "which their clients could not spare at the time."
        )
    if settings.is_private and start["trained_plainly"]:
        found.append(
            "The start-weights were trained on the same data without differential privacy, so "
            "this run's epsilon does not protect it. Start from weights that never saw the data."
        )
    return found
