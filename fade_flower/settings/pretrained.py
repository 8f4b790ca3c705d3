"""What a pretrained model takes for the settings that the user left alone.

They were tuned on validation data. `docs/pretrained.md` has the method.
"""

import re
from collections.abc import Mapping
from contextlib import suppress

from pydantic import TypeAdapter

from fade_flower.settings import presets, values
from fade_flower.settings.fields import Scalar
from fade_flower.settings.tasks import architecture_name, task_recipe

CONVOLUTIONAL: dict[str, Scalar] = {
    "num-server-rounds": 60,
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
TRANSFORMER_NAMES = re.compile("vit|deit|beit|swin|dino|eva|former")
PHOTOGRAPHS = ("cifar10", "cifar100", "folder", "table")
OF_THE_OPTIMISER = ("optimizer", "learning-rate", "classifier-rate", "gradient-clip")


def pretrained_recipe(given: Mapping[str, object]) -> dict[str, Scalar]:
    """Empty unless the model is pretrained. Without what would clash with the user's choices."""
    library, _, name = str(given.get("model", "")).partition(":")
    if library.strip().lower() not in values.LIBRARIES or _is_off(given.get("pretrained")):
        return {}
    chosen = {key: values.plain_name(v) for key, v in given.items() if not values.is_auto(v)}
    recipe = task_recipe(given) or _for_images(name.strip(), chosen.get("trainable") == "lora")
    preset = presets.PRESETS.get(presets.preset_name(given), {})
    usual = "fednova" if chosen.get("allocation") == "per-device" else preset.get("aggregation")
    needs_sgd = chosen.get("aggregation", usual) == "fednova"
    optimizer = chosen.get("optimizer", "sgd" if needs_sgd else recipe["optimizer"])
    clashing = {
        OF_THE_OPTIMISER: optimizer != recipe["optimizer"],
        ("learning-rate-schedule",): "learning-rate-decay" in chosen,
        ("epsilon-delay",): "epsilon-ramp" in chosen,
        ("objective",): "objective" in preset,
        ("augment",): chosen.get("dataset") not in PHOTOGRAPHS,
    }
    left_out = {key for keys, clashes in clashing.items() if clashes for key in keys}
    return {key: value for key, value in recipe.items() if key not in left_out}


def recipe_in_use(written: Mapping[str, Scalar]) -> dict[str, Scalar]:
    """The settings of a run that have the recipe's value."""
    keys = "model", "modality", "pretrained", "trainable", "dataset"
    about_the_model = {key: written[key] for key in keys}
    return {k: v for k, v in pretrained_recipe(about_the_model).items() if written[k] == v}


def _for_images(name: str, has_adapters: bool) -> dict[str, Scalar]:
    recipe = TRANSFORMER if _is_transformer(name) else CONVOLUTIONAL
    return recipe | ADAPTERS if has_adapters else recipe


def _is_off(switch: object) -> bool:
    with suppress(ValueError):  # The setting itself says what is wrong.
        return not TypeAdapter(bool).validate_python(switch)
    return False


def _is_transformer(name: str) -> bool:
    architecture = architecture_name(name)
    return "convnext" not in architecture and bool(TRANSFORMER_NAMES.search(architecture))
