"""A run's summary, with what its model's answers depend on even if the run did not record that."""

from contextlib import suppress
from typing import Any

from fade_flower.app.runs.folder import RunFolder
from fade_flower.app.runs.privacy_claim import START, UNKNOWN_START
from fade_flower.app.runs.trained import load_model, read_spec
from fade_flower.core.evaluation.causes import with_dependence
from fade_flower.core.evaluation.dependence import dependence
from fade_flower.errors import FadeError


def checked_summary(folder: RunFolder) -> dict[str, Any]:
    """Return the run's summary, with what the model's answers depend on.

    A run records that only as it finishes, so it may be worked out here. The folder is not changed.
    """
    summary, settings = folder.read_summary(), folder.read_settings()
    if settings.start_weights:
        summary.setdefault(START, UNKNOWN_START)
    if "depends_on" not in summary and settings.task.checks_model:
        with suppress(FadeError):  # A report needs neither the model nor its code.
            causes = dependence(load_model(folder.path), read_spec(folder).shape)
            return with_dependence(summary, causes)
    return summary
