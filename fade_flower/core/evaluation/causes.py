"""What a model's answers should not depend on, and the warnings if they do. It needs no torch."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

Cause = Literal["chance", "batch"]
CAUSES = {
    "chance": "chance, as with dropout that stays on in eval mode",
    "batch": "the other images in its batch, as with BatchNorm that tracks no running statistics",
}


def dependence_warnings(causes: Sequence[Cause]) -> list[str]:
    return [
        f"The model's answer for an image depends on {CAUSES[cause]}. "
        "Its accuracy cannot be trusted."
        for cause in causes
    ]


def with_dependence(report: Mapping[str, Any], causes: Sequence[Cause]) -> dict[str, Any]:
    """Return a test's figures, with what these causes mean for them."""
    warnings = dict.fromkeys([*report.get("warnings", []), *dependence_warnings(causes)])
    trusted = False if causes or report.get("masked_samples") else report.get("trusted")
    return {**report, "depends_on": list(causes), "trusted": trusted, "warnings": list(warnings)}
