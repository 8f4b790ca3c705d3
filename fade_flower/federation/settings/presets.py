"""The parts that each strategy comes with.

A subclass gets its parent's through the setting `parent-strategy`, so that no device has to import
it. A new strategy is listed in `CLASSES` and `PRESETS`, and in `fade_flower/strategies.py`.
"""

from collections.abc import Mapping

from fade_flower.core.options import values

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
PLAIN_SERVER: Parts = {"server-optimizer": "sgd", "server-learning-rate": 1, "server-momentum": 0}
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
    "scaffold": {"objective": "scaffold"},
    "fedbn": {"norm-sharing": "local"},
    "heterofl": {"norm-sharing": "measured", "gradient-clip": 1.0},
    "fedrolex": {"norm-sharing": "measured", "gradient-clip": 1.0},
    "fedprophet": {"output-decay": 1e-5},
    "fedepth": {"attack-on": "pixels"},
    "sfat": {},
    "calfat": {"objective": "fade_flower.methods.calfat:Calibrated", "logit-adjustment": 1.0},
    "fedmkd": {"learning-rate": 0.07, "gradient-clip": 0.0},
}
# They are found by name, as a user's own would be.
CLASSES = {
    "fade": "fade_flower.federation.strategies.fade:Fade",
    "fade-plus": "fade_flower.federation.strategies.fade:FadePlus",
    "fade-exact": "fade_flower.federation.strategies.fade_exact:FadeExact",
    "fade-auto": "fade_flower.federation.strategies.fade_auto:FadeAuto",
    "feddynat": "fade_flower.methods.feddynat:FedDynAT",
    "feddynat-partial": "fade_flower.methods.feddynat:FedDynATPartial",
    "feddynat-drop": "fade_flower.methods.feddynat:FedDynATDrop",
    "fedrbn": "fade_flower.methods.fedrbn:FedRBN",
    "fedavg": "fade_flower.federation.strategies.fedavg:FedAvg",
    "fedprox": "fade_flower.federation.strategies.fedavg:FedProx",
    "fednova": "fade_flower.federation.strategies.fedavg:FedNova",
    "scaffold": "fade_flower.federation.strategies.fedavg:Scaffold",
    "fedbn": "fade_flower.federation.strategies.fedavg:FedBN",
    "heterofl": "fade_flower.methods.heterofl:HeteroFL",
    "fedrolex": "fade_flower.methods.heterofl:FedRolex",
    "fedprophet": "fade_flower.methods.fedprophet:FedProphet",
    "fedepth": "fade_flower.methods.fedepth:FeDepth",
    "sfat": "fade_flower.methods.sfat:SFAT",
    "calfat": "fade_flower.methods.calfat:CalFAT",
    "fedmkd": "fade_flower.methods.mkd.strategy:FedMKD",
}
# These have no settings of their own to pass on to a subclass.
PLAIN_STRATEGIES = ("fade", "fedavg", "sfat")
# What the authors use for settings that have no `auto`, if those are left alone.
AUTHORS: dict[str, Parts] = {
    "fedprophet": {"epsilon-delay": 0.2, "epsilon-ramp": 0.0},
}
OUR_OWN = ("fade-auto", "fade-exact", "fade-plus")
NEED_HEADS = {"feature-epsilon", "feature-step-size", "head-decay", "output-decay"}


def default_strategy(given: Mapping[str, object]) -> str:
    """Return `fade-auto`, unless it would refuse or ignore one of the user's settings."""
    chosen = {key: values.plain_name(v) for key, v in given.items() if not values.is_auto(v)}
    if chosen.get("module-loss") == "model":
        return "fade-exact"
    has_heads = chosen.get("attack-on") == "features" or chosen.get("module-loss") == "head"
    has_heads |= any(given[key] not in (0, "0") for key in NEED_HEADS & chosen.keys())
    return "fade" if has_heads else "fade-auto"


def preset_name(given: Mapping[str, object]) -> str:
    """Return the strategy whose defaults hold, for settings that are not checked yet."""
    return values.plain_name(given.get("parent-strategy") or given.get("strategy"))


def inherited_by(kind: object) -> str:
    """Return the nearest of a class's shipped ancestors that has settings to pass on, if any."""
    names = {path: name for name, path in CLASSES.items()}
    ancestors = (f"{each.__module__}:{each.__name__}" for each in getattr(kind, "__mro__", ()))
    shipped = (names[path] for path in ancestors if path in names)
    return next((name for name in shipped if name not in PLAIN_STRATEGIES), "")


def parts_for(given: Mapping[str, object]) -> Parts:
    """Return the strategy's values. Its authors' belong together, so whoever sets one gets none."""
    name = preset_name(given)
    authors = AUTHORS.get(name, {})
    parts = PLAIN | PRESETS.get(name, {}) | ({} if authors.keys() & given.keys() else authors)
    if values.plain_name(given.get("allocation")) == "per-device":
        parts |= {"aggregation": "fednova"}  # It corrects for the unequal steps.
    return parts
