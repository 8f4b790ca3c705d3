"""What a pretrained model takes for the settings that the user left alone.

They were tuned on validation data. `docs/recipes.md` has the method.
"""

import re
from collections.abc import Mapping
from contextlib import suppress

from pydantic import TypeAdapter

from fade_flower.core.options import values
from fade_flower.core.options.fields import Scalar
from fade_flower.federation.settings import presets
from fade_flower.federation.settings.choices import ONE_STEP
from fade_flower.federation.settings.tasks import (
    architecture_name,
    has_adapters,
    modality_of,
    task_recipe,
)

# The rate is relative, since a published ResNet's weights are several times as large as fresh ones.
CONVOLUTIONAL: dict[str, Scalar] = {
    "server-momentum": 0.0,
    "optimizer": "relative-adamw",
    "learning-rate": 0.03,
    "learning-rate-schedule": "cosine",
    "learning-rate-warmup": 0.05,
    "epsilon-delay": 0.05,
    "attack-steps": 3,
    "local-steps": 2,
    "batch-size": 32,
    "augment": True,
}
TRANSFORMER: dict[str, Scalar] = {
    **CONVOLUTIONAL,
    "optimizer": "adamw",
    "learning-rate": 0.0003,
    "attack-steps": 2,
}
# Adapters start at zero, so their scale says nothing.
ADAPTERS: dict[str, Scalar] = {"optimizer": "adamw", "learning-rate": 0.003}
# Adam would enlarge the decay of a weight that has no other gradient, as most embeddings have none.
STATELESS: dict[str, Scalar] = {"optimizer": "sgd", "weight-decay": 0, "local-steps": 1}
STATELESS |= {"num-server-rounds": 125, "batch-size": 16}
SERVER_RATES, TEXT_SERVER_RATE = {"adam": 0.0003, "relative-adam": 0.04}, 0.0002
LEAST_FRESH_ROUNDS, LEAST_PRETRAINED_ROUNDS = 120, 60
TRANSFORMER_NAMES = re.compile("vit|deit|beit|swin|dino|eva|former")
PHOTOGRAPHS = ("cifar10", "cifar100", "folder", "table")
OF_THE_OPTIMISER = ("optimizer", "learning-rate", "classifier-rate", "gradient-clip")


def pretrained_recipe(given: Mapping[str, object]) -> dict[str, Scalar]:
    """Return a pretrained model's defaults, without what would clash with the user's choices.

    Any other model gets none.
    """
    if not is_pretrained(given):
        return {}
    chosen = {key: values.plain_name(v) for key, v in given.items() if not values.is_auto(v)}
    recipe = task_recipe(given) or _for_images(given)
    if chosen.get("recipe") == ONE_STEP:
        recipe = _with_one_step(recipe, chosen.get("server-optimizer"))
    preset = presets.PRESETS.get(presets.preset_name(given), {})
    usual = "fednova" if chosen.get("allocation") == "per-device" else preset.get("aggregation")
    needs_sgd = chosen.get("aggregation", usual) == "fednova"
    optimizer = chosen.get("optimizer", "sgd" if needs_sgd else recipe["optimizer"])
    clashing = {
        OF_THE_OPTIMISER: optimizer != recipe["optimizer"],
        ("learning-rate-schedule",): "learning-rate-decay" in chosen,
        ("epsilon-delay",): "epsilon-ramp" in chosen,
        ("epsilon-ramp",): "epsilon-delay" in chosen,
        ("objective",): "objective" in preset,
        ("augment",): chosen.get("dataset") not in PHOTOGRAPHS
        and ":" not in chosen.get("dataset", ""),
    }
    left_out = {key for keys, clashes in clashing.items() if clashes for key in keys}
    return {key: value for key, value in recipe.items() if key not in left_out}


def least_rounds_for_one_step(given: Mapping[str, object]) -> int | None:
    """Return from how many rounds on one step in each is enough. None where it is not tuned."""
    if not is_pretrained(given):
        return LEAST_FRESH_ROUNDS if modality_of(given) == "images" else None
    return None if task_recipe(given) or has_adapters(given) else LEAST_PRETRAINED_ROUNDS


def recipe_in_use(written: Mapping[str, Scalar]) -> dict[str, Scalar]:
    """Return the settings of a run that have the recipe's value."""
    keys = "model", "modality", "pretrained", "trainable", "dataset", "recipe"
    about_the_model = {key: written[key] for key in keys}
    return {k: v for k, v in pretrained_recipe(about_the_model).items() if written[k] == v}


def _with_one_step(recipe: dict[str, Scalar], asked_for: str | None) -> dict[str, Scalar]:
    """Return the recipe for one step a round, in which the clients' AdamW moves to the server."""
    kind = "relative-adam" if recipe["optimizer"] == "relative-adamw" else "adam"
    rate = TEXT_SERVER_RATE if recipe["optimizer"] == "sgd" else recipe["learning-rate"]
    if "relative-adam" in (kind, asked_for):
        rate = SERVER_RATES.get(asked_for or kind, rate)
    left_out = {"learning-rate", "gradient-clip", "server-momentum"}
    if recipe is CONVOLUTIONAL:  # It has been tried with the usual cheap attack.
        recipe, left_out = recipe | {"epsilon-ramp": 0.3}, left_out | {"attack-steps"}
    kept = {key: value for key, value in recipe.items() if key not in left_out}
    server = {} if asked_for == "sgd" else {"server-optimizer": kind, "server-learning-rate": rate}
    return kept | STATELESS | server


def is_pretrained(given: Mapping[str, object]) -> bool:
    library = str(given.get("model", "")).partition(":")[0].strip().lower()
    return library in values.LIBRARIES and not _is_off(given.get("pretrained"))


def _for_images(given: Mapping[str, object]) -> dict[str, Scalar]:
    name = str(given["model"]).partition(":")[2].strip()
    recipe = TRANSFORMER if _is_transformer(name) else CONVOLUTIONAL
    return recipe | ADAPTERS if has_adapters(given) else recipe


def _is_off(switch: object) -> bool:
    with suppress(ValueError):  # The setting itself says what is wrong.
        return not TypeAdapter(bool).validate_python(switch)
    return False


def _is_transformer(name: str) -> bool:
    architecture = architecture_name(name)
    return "convnext" not in architecture and bool(TRANSFORMER_NAMES.search(architecture))
