"""What training takes for the settings that the user left alone.

`one-step` asks each client for one gradient, and has the server step with Adam.
`multi-step` has clients take several clipped steps, and `textbook` is plain PGD-10 training.
`docs/recipes.md` says how the values were tuned.
"""

from collections.abc import Mapping
from contextlib import suppress

from fade_flower.settings import presets, values
from fade_flower.settings.choices import MULTI_STEP, ONE_STEP, TEXTBOOK
from fade_flower.settings.fields import Scalar
from fade_flower.settings.pretrained import (
    is_pretrained,
    least_rounds_for_one_step,
    pretrained_recipe,
)
from fade_flower.settings.tasks import task_in

Given = Mapping[str, object]
Recipe = dict[str, Scalar]

RECIPES: dict[str, Recipe] = {
    ONE_STEP: {
        "server-optimizer": "relative-adam",
        "num-server-rounds": 360,
        "local-steps": 1,
        "batch-size": 32,
    },
    MULTI_STEP: {
        "server-optimizer": "sgd",
        "num-server-rounds": 60,
        "local-steps": 4,
        "batch-size": 50,
    },
}
RECIPES[TEXTBOOK] = RECIPES[MULTI_STEP] | {"evaluate-every": 10, "bfloat16-update": False}
# Whoever sets one of these has the clients' steps in mind, whose length Adam would undo.
OF_LOCAL_STEPS = {"optimizer", "learning-rate", "momentum", "local-steps", "local-epochs"}
OF_LOCAL_STEPS |= {"server-momentum", "proximal-mu", "local-steps-decay"}
OF_LOCAL_STEPS |= {"aggregation", "allocation"}

# Under Adam the clients' rate matters only to differential privacy, whose clip it should reach.
SGD_RATES = {ONE_STEP: 0.5, MULTI_STEP: 0.25}
LONGEST_STEP, UNCLIPPED_RATE = 0.25, 0.07
CLIENT_RATES = {"adamw": 0.001, "relative-adamw": 0.03}
SERVER_RATES, FIRST_BETA = {"adam": 0.01, "relative-adam": 0.08}, 0.5

PLAIN_ATTACK: Recipe = {"attack-steps": 10, "final-attack-steps": 0, "collapse-guard": False}
SHORT_ATTACK: Recipe = PLAIN_ATTACK | {"attack-steps": 3}
CHEAP_ATTACK: Recipe = {"attack-steps": 1, "final-attack-steps": 4}
OF_THE_ATTACK = {"attack", "attack-options", "attack-steps-decay"}
OF_THE_ATTACK |= {"attack-step-share", "attack-step-size", "feature-step-size"}
VALIDATIONS, LEAST_BETWEEN_VALIDATIONS = 8, 10


def with_recipe(given: Given, defaults: Given) -> dict[str, object]:
    """Return the settings with each `auto` of the recipe and the strategy filled in.

    Each source gives only what those before it have left open.
    """
    chosen = {key for key in given if _is_set(given[key], defaults.get(key))}
    filled = _under(given, {"recipe": _recipe_for(given, chosen)})
    filled = _under(filled, pretrained_recipe(filled))
    filled = _under(filled, RECIPES.get(values.plain_name(filled["recipe"]), RECIPES[MULTI_STEP]))
    filled = _under(filled, _for_the_server(filled))
    filled = _under(filled, presets.parts_for(filled))
    filled = _under(filled, _for_the_clients(filled))
    filled = _under(filled, _attack(filled, chosen))
    between = max(LEAST_BETWEEN_VALIDATIONS, _rounds(filled) // VALIDATIONS)
    return _under(filled, {"evaluate-every": between})


def _under(given: Given, more: Given) -> dict[str, object]:
    return {**given, **{key: v for key, v in more.items() if values.is_auto(given.get(key))}}


def _is_set(value: object, default: object) -> bool:
    with suppress(ValueError):
        return values.number(value) != values.number(default)
    return not (values.is_auto(value) or values.plain_name(value) == values.plain_name(default))


def _number(given: Given, key: str, otherwise: float = 0) -> float:
    with suppress(ValueError):  # The setting itself says what is wrong.
        return values.number(given.get(key))
    return otherwise


def _follows(given: Given, recipe: str) -> bool:
    return values.plain_name(given["recipe"]) == recipe


def _rounds(given: Given) -> int:
    """Return the schedule's length, or 0 if that is still open."""
    return int(_number(given, "schedule-rounds") or _number(given, "num-server-rounds"))


def _recipe_for(given: Given, chosen: set[str]) -> str:
    """A published method keeps its own step on the server."""
    if "server-optimizer" in chosen:
        is_adam = values.plain_name(given["server-optimizer"]) in SERVER_RATES
        return ONE_STEP if is_adam else MULTI_STEP
    if chosen & {"dp-noise-multiplier", "dp-epsilon"}:
        return MULTI_STEP  # Each round spends privacy, so many rounds need more noise.
    least = least_rounds_for_one_step(given)
    is_open = presets.preset_name(given) in presets.OUR_OWN and not chosen & OF_LOCAL_STEPS
    is_long = least is not None and (_rounds(given) or least) >= least
    return ONE_STEP if is_open and is_long else MULTI_STEP


def _for_the_server(given: Given) -> Recipe:
    if rate := SERVER_RATES.get(values.plain_name(given["server-optimizer"])):
        return {"server-learning-rate": rate, "server-momentum": FIRST_BETA}
    return {"server-learning-rate": 1}


def _for_the_clients(given: Given) -> Recipe:
    """A lower rate is clipped less, so that its longest step stays the same."""
    if rate := CLIENT_RATES.get(values.plain_name(given.get("optimizer"))):
        return {"learning-rate": rate, "gradient-clip": 0, "momentum": 0.9}
    if _follows(given, TEXTBOOK) or (is_pretrained(given) and _follows(given, MULTI_STEP)):
        return {"learning-rate": UNCLIPPED_RATE, "gradient-clip": 0, "momentum": 0.9}
    clip = max(1, round(LONGEST_STEP / (_number(given, "learning-rate") or _sgd_rate(given)), 2))
    has_one_step = _number(given, "local-steps") == 1 and not _number(given, "local-epochs")
    is_stateless = has_one_step and _follows(given, ONE_STEP)
    return {
        "learning-rate": _sgd_rate(given),
        "gradient-clip": clip,
        "momentum": 0.9 * (not is_stateless),
    }


def _sgd_rate(given: Given) -> float:
    """The high rate is safe only under its clip, and without a strong pull on the weights."""
    clip = _number(given, "gradient-clip", 1)
    if not clip or _number(given, "proximal-mu") > 1:
        return UNCLIPPED_RATE
    usual = SGD_RATES[ONE_STEP if _follows(given, ONE_STEP) else MULTI_STEP]
    return usual if clip <= 1 else max(UNCLIPPED_RATE, LONGEST_STEP / clip)


def _attack(given: Given, chosen: set[str]) -> Recipe:
    """One step is too few on features, and for TRADES."""
    if values.plain_name(given.get("attack")) == "n-fgsm":
        return PLAIN_ATTACK | {"attack-steps": 1}
    has_steps = not values.is_auto(given.get("attack-steps"))
    if has_steps or chosen & OF_THE_ATTACK or _follows(given, TEXTBOOK):
        return PLAIN_ATTACK
    attacked, objective = (values.plain_name(given[key]) for key in ("attack-on", "objective"))
    if (attacked, objective) != ("pixels", "adversarial") or not task_in(given).is_classifier:
        return SHORT_ATTACK
    radius = _number(given, "train-epsilon", _number(given, "epsilon", 1))
    watches = _number(given, "evaluate-every", 1) and not chosen & {"evaluate-beside", "round-time"}
    return CHEAP_ATTACK | {"collapse-guard": bool(radius and watches)}
