"""The parts that each strategy comes with."""

from collections.abc import Container, Mapping

from fade_flower.settings import values

Parts = dict[str, str | float]

# What `auto` means for these settings, unless the strategy's preset says otherwise.
PLAIN: Parts = {
    "aggregation": "mean",
    "norm-sharing": "mean",
    "proximal-mu": 0.0,
    "output-decay": 0.0,
    "local-steps-decay": 1.0,
    "server-momentum": 0.0,
    "logit-adjustment": 0.0,
    "attack-on": "features",
    "objective": "adversarial",
    "module-loss": "head",
}
# For a learning-rate that is left alone, whose default is meant for SGD.
RATES = {"adamw": 0.001, "relative-adamw": 0.03}
FEDDYNAT: Parts = {"aggregation": "fednova", "local-steps-decay": 0.5}
PLUS: Parts = {"attack-on": "pixels", "logit-adjustment": 1.0, "server-momentum": 0.6}
PRESETS: dict[str, Parts] = {
    "fade": {},
    "fade-plus": PLUS,
    "fade-exact": {"attack-on": "pixels", "module-loss": "model", "logit-adjustment": 1.0},
    "fade-auto": PLUS | {"module-loss": "best"},
    "feddynat": FEDDYNAT,
    "feddynat-partial": FEDDYNAT,
    "feddynat-drop": FEDDYNAT,
    "fedrbn": {"norm-sharing": "local-dual"},
    "fedavg": {},
    "fedprox": {"proximal-mu": 0.01},
    "fednova": {"aggregation": "fednova"},
    "fedbn": {"norm-sharing": "local"},
    "heterofl": {"norm-sharing": "measured"},
    "fedrolex": {"norm-sharing": "measured"},
    "fedprophet": {"output-decay": 1e-5},
    "fedepth": {"attack-on": "pixels"},
    "sfat": {},
    "calfat": {"objective": "fade_flower.strategies.calfat:Calibrated", "logit-adjustment": 1.0},
    "fedmkd": {},
}
# What the authors use for settings that have no `auto`, if those are left alone.
AUTHORS: dict[str, Parts] = {
    "heterofl": {"gradient-clip": 1.0},
    "fedrolex": {"gradient-clip": 1.0},
    "fedprophet": {"epsilon-delay": 0.2, "epsilon-ramp": 0.0},
}
ATTACK_STEPS = {"n-fgsm": 1}
NEED_HEADS = {"feature-epsilon", "feature-step-size", "head-decay", "output-decay"}


def default_strategy(given: Mapping[str, object]) -> str:
    """Return `fade-auto`, unless it would refuse or ignore one of the user's settings."""
    chosen = {key: values.plain_name(v) for key, v in given.items() if not values.is_auto(v)}
    if chosen.get("module-loss") == "model":
        return "fade-exact"
    has_heads = chosen.get("attack-on") == "features" or chosen.get("module-loss") == "head"
    return "fade" if has_heads or NEED_HEADS & chosen.keys() else "fade-auto"


def left_alone(strategy: str, given: Container[str]) -> Parts:
    """They belong together, so a user who sets one of them gets none."""
    parts = AUTHORS.get(strategy, {})
    return {} if any(key in given for key in parts) else parts
