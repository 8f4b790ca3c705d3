"""What training takes for the settings that the user left alone.

`one-step` asks each client for one gradient, and has the server step with Adam.
`multi-step` has clients take several clipped steps, and `textbook` is plain PGD-10 training.
`docs/recipes.md` says how the values were tuned.
"""

from contextlib import suppress

from fade_flower.core.options import values
from fade_flower.core.options.defaults import Given, filled_in, for_the_optimiser, number_in
from fade_flower.core.options.fields import Scalar
from fade_flower.federation.settings import presets
from fade_flower.federation.settings.choices import MULTI_STEP, ONE_STEP, TEXTBOOK
from fade_flower.federation.settings.pretrained import (
    is_pretrained,
    least_rounds_for_one_step,
    pretrained_recipe,
)
from fade_flower.federation.settings.tasks import task_in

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
    filled = filled_in(given, {"recipe": _recipe_for(given, chosen)})
    filled = filled_in(filled, pretrained_recipe(filled))
    filled = filled_in(
        filled, RECIPES.get(values.plain_name(filled["recipe"]), RECIPES[MULTI_STEP])
    )
    filled = filled_in(filled, _for_the_server(filled))
    filled = filled_in(filled, presets.parts_for(filled))
    filled = filled_in(filled, _for_the_clients(filled))
    filled = filled_in(filled, _attack(filled, chosen))
    between = max(LEAST_BETWEEN_VALIDATIONS, _rounds(filled) // VALIDATIONS)
    return filled_in(filled, {"evaluate-every": between})


def _is_set(value: object, default: object) -> bool:
    with suppress(ValueError):
        return values.number(value) != values.number(default)
    return not (values.is_auto(value) or values.plain_name(value) == values.plain_name(default))


def _follows(given: Given, recipe: str) -> bool:
    return values.plain_name(given["recipe"]) == recipe


def _rounds(given: Given) -> int:
    """Return the schedule's length, or 0 if that is still open."""
    return int(number_in(given, "schedule-rounds") or number_in(given, "num-server-rounds"))


def _recipe_for(given: Given, chosen: set[str]) -> str:
    """Choose the recipe for settings that name none.

    A published method keeps its own step on the server.
    """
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
    is_tuned_apart = is_pretrained(given) and _follows(given, MULTI_STEP)
    clips = not (_follows(given, TEXTBOOK) or is_tuned_apart)
    return for_the_optimiser(given, clips=clips, is_one_step=_follows(given, ONE_STEP))


def _attack(given: Given, chosen: set[str]) -> Recipe:
    """Return the attack's defaults. One step is too few on features, and for TRADES."""
    if values.plain_name(given.get("attack")) == "n-fgsm":
        return PLAIN_ATTACK | {"attack-steps": 1}
    has_steps = not values.is_auto(given.get("attack-steps"))
    if has_steps or chosen & OF_THE_ATTACK or _follows(given, TEXTBOOK):
        return PLAIN_ATTACK
    attacked, objective = (values.plain_name(given[key]) for key in ("attack-on", "objective"))
    if (attacked, objective) != ("pixels", "adversarial") or not task_in(
        given
    ).traits.is_classifier:
        return SHORT_ATTACK
    radius = number_in(given, "train-epsilon", number_in(given, "epsilon", 1))
    watches = number_in(given, "evaluate-every", 1) and not chosen & {
        "evaluate-beside",
        "round-time",
    }
    return CHEAP_ATTACK | {"collapse-guard": bool(radius and watches)}
