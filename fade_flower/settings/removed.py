"""These settings no longer exist. Stored configs and app folders list them, switched off."""

from collections.abc import Mapping

REMOVED = {
    "half-transfer": "Write compression = 'float16' in its place",
    "merge-frozen-layers": (
        "Leave it out. To keep a cut away from a frozen layer, name the cuts in budgets, or put "
        "that layer in one nn.Sequential with its neighbour"
    ),
}


def without_removed(given: Mapping[str, object]) -> dict[str, object]:
    """Drop those that are off, which asks for nothing. One that is on is left to be refused."""
    return {k: v for k, v in given.items() if k not in REMOVED or str(v).lower() != "false"}
