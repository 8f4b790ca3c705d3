"""A row whose first runs are from before its strategy's defaults changed goes on as they began."""

from pathlib import Path

from fade_flower.comparison.design import Row
from fade_flower.errors import FadeError
from fade_flower.runs.folder import RunFolder
from fade_flower.settings.presets import Parts
from fade_flower.settings.values import is_auto, plain_name

EARLIER: dict[str, Parts] = {
    "heterofl": {"gradient-clip": 0},
    "fedrolex": {"gradient-clip": 0},
    "fedprophet": {"epsilon-delay": 0, "epsilon-ramp": 0.15},
    "fedrbn": {"norm-sharing": "dual"},
}


def earlier_defaults(row: Row, out: Path) -> Parts:
    """Empty unless the row leaves them alone, and has a run that was made with them."""
    earlier = EARLIER.get(plain_name(row.given.get("strategy")), {})
    configs = sorted((out / row.folder({}, 0).parent).rglob("config.toml")) if earlier else []
    if not configs or not all(is_auto(row.given.get(key)) for key in earlier):
        return {}
    try:
        stored = RunFolder(configs[0].parent).read_settings().written()
    except FadeError:  # The comparison's checks say what is wrong with it.
        return {}
    return earlier if earlier.items() <= stored.items() else {}
