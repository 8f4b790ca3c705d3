"""What older configs and app folders list: settings that no longer exist, and former defaults."""

from collections.abc import Mapping

REMOVED = {
    "half-transfer": "Write compression = 'float16' in its place",
    "merge-frozen-layers": (
        "Leave it out. To keep a cut away from a frozen layer, name the cuts in budgets, or put "
        "that layer in one nn.Sequential with its neighbour"
    ),
}
FORMER_DEFAULTS: dict[str, object] = {
    "num-server-rounds": 60,
    "local-steps": 4,
    "batch-size": 50,
    "learning-rate": 0.07,
    "momentum": 0.9,
    "gradient-clip": 0,
    "attack-steps": 10,
    "final-attack-steps": 0,
    "collapse-guard": False,
    "evaluate-every": 10,
}


def without_removed(given: Mapping[str, object]) -> dict[str, object]:
    """Drop the removed settings that are off, which asks for nothing.

    One that is on is left to be refused.
    """
    return {k: v for k, v in given.items() if k not in REMOVED or str(v).lower() != "false"}


def former_defaults(config: Mapping[str, object]) -> dict[str, object]:
    """Return what an app folder from before the recipes lists where its user has chosen nothing."""
    return {} if "recipe" in config else FORMER_DEFAULTS
