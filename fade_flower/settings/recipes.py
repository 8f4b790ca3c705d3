"""What training takes for the settings that the user left alone: the optimisers and the attack.

The values were tuned on validation data. `docs/recipes.md` has the method.
"""

from collections.abc import Mapping
from contextlib import suppress

from fade_flower.settings import presets, values
from fade_flower.settings.fields import Scalar
from fade_flower.settings.pretrained import pretrained_recipe

Given = Mapping[str, object]
Recipe = dict[str, Scalar]

USUAL_ROUNDS = 240
LEAST_ROUNDS_FOR_ADAM = 120
"""With fewer, one step a round is too little training."""
SGD_RATE, CLIP = 0.25, 1
CLIENT_RATES = {"adamw": 0.001, "relative-adamw": 0.03}
WITH_SGD: Recipe = {"server-learning-rate": 1, "local-steps": 4, "momentum": 0.9}
WITH_ADAM: Recipe = {"server-momentum": 0.5, "local-steps": 1}
SERVER_RATES = {"adam": 0.02, "relative-adam": 0.1}
# Whoever sets one of these has the clients' steps in mind, whose length Adam would undo.
OF_LOCAL_STEPS = {"optimizer", "learning-rate", "momentum", "local-steps", "local-epochs"}
OF_LOCAL_STEPS |= {"server-momentum", "server-learning-rate", "proximal-mu", "local-steps-decay"}
OF_LOCAL_STEPS |= {"aggregation", "allocation"}

PLAIN_ATTACK: Recipe = {"attack-steps": 10, "final-attack-steps": 0, "collapse-guard": False}
CHEAP_ATTACK: Recipe = {"attack-steps": 1, "final-attack-steps": 4, "collapse-guard": True}
# One step is too few on features, and has been tried with the plain objective alone.
SHORT_ATTACK: Recipe = PLAIN_ATTACK | {"attack-steps": 3}
OF_THE_ATTACK = {"attack", "attack-options", "attack-steps", "attack-steps-decay"}
OF_THE_ATTACK |= {"attack-step-share", "attack-step-size", "feature-step-size"}
VALIDATIONS, LEAST_BETWEEN_VALIDATIONS = 8, 10


def with_recipe(given: Given, defaults: Given) -> dict[str, object]:
    """Return the settings with each `auto` of the strategy and the recipe filled in.

    Each source gives only what those before it have left open.
    """
    chosen = {key for key in given if _is_set(given, key, defaults)}
    filled = _under(given, pretrained_recipe(given))
    filled = _under(filled, {"server-optimizer": _server_optimizer(filled, chosen)})
    filled = _under(filled, _for_the_server(filled))
    filled = _under(filled, presets.parts_for(filled))
    filled = _under(filled, _for_the_clients(filled))
    filled = _under(filled, _attack(filled, chosen))
    between = max(LEAST_BETWEEN_VALIDATIONS, _rounds(filled) // VALIDATIONS)
    return _under(filled, {"evaluate-every": between})


def _under(given: Given, more: Given) -> dict[str, object]:
    return {**given, **{key: v for key, v in more.items() if values.is_auto(given.get(key))}}


def _is_set(given: Given, key: str, defaults: Given) -> bool:
    usual = values.plain_name(defaults.get(key))
    return not values.is_auto(given[key]) and values.plain_name(given[key]) != usual


def _number(given: Given, key: str, otherwise: float = 0) -> float:
    with suppress(ValueError):  # The setting itself says what is wrong.
        return values.number(given.get(key))
    return otherwise


def _rounds(given: Given) -> int:
    rounds = _number(given, "num-server-rounds", USUAL_ROUNDS)
    return int(_number(given, "schedule-rounds") or rounds)


def _server_optimizer(given: Given, chosen: set[str]) -> str:
    """A published method keeps its own step."""
    is_ours = presets.preset_name(given) in presets.OUR_OWN
    is_open = _rounds(given) >= LEAST_ROUNDS_FOR_ADAM and not chosen & OF_LOCAL_STEPS
    return "adam" if is_ours and is_open else "sgd"


def _for_the_server(given: Given) -> Recipe:
    if not (rate := SERVER_RATES.get(values.plain_name(given["server-optimizer"]))):
        return WITH_SGD
    has_sgd = values.plain_name(given.get("optimizer")) not in CLIENT_RATES
    return WITH_ADAM | {"server-learning-rate": rate, "momentum": 0 if has_sgd else 0.9}


def _for_the_clients(given: Given) -> Recipe:
    """A lower rate is clipped less, so that its longest step stays the same."""
    if rate := CLIENT_RATES.get(values.plain_name(given.get("optimizer"))):
        return {"learning-rate": rate, "gradient-clip": 0}
    rate = _number(given, "learning-rate") or SGD_RATE
    return {"learning-rate": SGD_RATE, "gradient-clip": round(CLIP * max(1, SGD_RATE / rate), 2)}


def _attack(given: Given, chosen: set[str]) -> Recipe:
    if values.plain_name(given.get("attack")) == "n-fgsm":
        return PLAIN_ATTACK | {"attack-steps": 1}
    if chosen & OF_THE_ATTACK or not values.is_auto(given.get("attack-steps")):
        return PLAIN_ATTACK
    attacked, objective = (values.plain_name(given[key]) for key in ("attack-on", "objective"))
    is_on_pixels = attacked == "pixels" or presets.preset_name(given) in presets.WITHOUT_MODULES
    if not is_on_pixels or objective != "adversarial":
        return SHORT_ATTACK
    return CHEAP_ATTACK | {"collapse-guard": _can_be_guarded(given, chosen)}


def _can_be_guarded(given: Given, chosen: set[str]) -> bool:
    radius = _number(given, "train-epsilon", _number(given, "epsilon", 1))
    watches = _number(given, "evaluate-every", 1) and not chosen & {"evaluate-beside", "round-time"}
    return bool(radius and watches)
