"""Which task a run has, and the settings and defaults of the tasks other than labelled images."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Annotated

from pydantic import BaseModel, BeforeValidator

from fade_flower.core.options import values
from fade_flower.core.options.fields import ColumnName, Count, Scalar, listed, setting
from fade_flower.core.options.topics import WITH_PGD
from fade_flower.federation.settings import presets

if TYPE_CHECKING:
    from fade_flower.federation.task import Task

BY_MODALITY = {
    "images": "fade_flower.federation.task:Task",
    "text": "fade_flower.methods.text.task:Text",
}
BY_STRATEGY = {"fedmkd": "fade_flower.methods.mkd.task:Byol"}
MODALITIES = tuple(BY_MODALITY)
STRONG_ATTACKS = ("autoattack", "edits")
"""Tests use these beside PGD. Each task has one."""

TEST_ATTACKS = (*WITH_PGD, *STRONG_ATTACKS)
ENCODER_NAMES = re.compile("bert|minilm")
# Batches differ in length, which a recorded graph cannot follow.
TEXT: dict[str, Scalar] = {"threat": "l2", "epsilon": 0.3, "augment": False, "cuda-graphs": False}
TEXT |= {"bfloat16-update": False}  # Its accuracy has not been checked on text.
PRETRAINED_TEXT: dict[str, Scalar] = {
    "gradient-clip": 0,
    "server-momentum": 0.0,
    "optimizer": "adamw",
    "learning-rate": 0.0001,
    "classifier-rate": 100,
    "learning-rate-schedule": "cosine",
    "learning-rate-warmup": 0.05,
    "objective": "freelb",
    "attack-steps": 2,
    "local-steps": 12,
    "batch-size": 16,
}
WITH_ADAPTERS: dict[str, Scalar] = {"learning-rate": 0.001, "classifier-rate": 10}
# Its features already tell texts apart, so SGD learns far sooner. BERT diverges at these rates.
MINILM: dict[str, Scalar] = {"optimizer": "sgd", "learning-rate": 0.03, "classifier-rate": 30}
MINILM |= {"local-steps": 4}
MINILM_WITH_ADAPTERS = MINILM | {"learning-rate": 0.1, "gradient-clip": 1}


class TaskSettings(BaseModel):
    """[Text](text.md)"""

    modality: Annotated[str, BeforeValidator(values.one_of(MODALITIES))] = setting(
        values.AUTO,
        f"What the model classifies: {listed(MODALITIES)}. `auto` goes by the model's name.",
    )
    text_column: ColumnName = setting(
        "",
        "The column of a table that holds the texts. If it is empty, a usual name is looked for.",
    )
    text_length: Count = setting(128, "How many tokens of a text are kept.", ge=3, le=8192)
    edit_count: Count = setting(
        2, "The most edits that the attacker may make to a text.", ge=1, le=100
    )
    edit_queries: Count = setting(
        50, "How many edited versions of a text the attacker may try.", ge=1, le=10_000
    )
    edit_samples: Count = setting(
        200, "The most texts that are attacked by edits when a run ends. 0 skips that test.", ge=0
    )


OWN_KEYS = tuple(name.replace("_", "-") for name in TaskSettings.model_fields)
IN_A_TEST = ("edit-count", "edit-queries", "edit-samples")
"""A resumed run may change these."""


def idle_settings(settings: TaskSettings) -> Iterator[str]:
    for name, field in TaskSettings.model_fields.items() if settings.modality != "text" else ():
        if name != "modality" and getattr(settings, name) != field.default:
            yield f"{name.replace('_', '-')}: it needs a model for text, or modality = 'text'"


def modality_of(given: Mapping[str, object]) -> str:
    if not values.is_auto(given.get("modality")):
        return values.plain_name(given["modality"])
    library, _, name = (part.strip() for part in str(given.get("model", "")).partition(":"))
    is_encoder = library.lower() == "hf" and ENCODER_NAMES.search(architecture_name(name))
    return "text" if is_encoder or given.get("text-column") else "images"


def architecture_name(model: str) -> str:
    """Return a model's kind, from a library's name for it or from a folder's config."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        model = json.loads(Path(model, "config.json").expanduser().read_bytes())["model_type"]
    # Neither the owner nor the weights' tag says what the model is.
    return str(model).lower().rpartition("/")[2].partition(".")[0]


def task_defaults(given: Mapping[str, object]) -> dict[str, Scalar]:
    modality = modality_of(given)
    return {"modality": modality, **(TEXT if modality == "text" else {})}


def has_adapters(given: Mapping[str, object]) -> bool:
    return values.plain_name(given.get("trainable")) == "lora"


def task_recipe(given: Mapping[str, object]) -> dict[str, Scalar]:
    """Return the task's defaults for a pretrained model, or none if the task goes by the model."""
    if modality_of(given) != "text":
        return {}
    if "minilm" in architecture_name(str(given.get("model", "")).partition(":")[2]):
        return PRETRAINED_TEXT | (MINILM_WITH_ADAPTERS if has_adapters(given) else MINILM)
    return PRETRAINED_TEXT | (WITH_ADAPTERS if has_adapters(given) else {})


def task_in(given: Mapping[str, object]) -> "Task":
    """Return the task of settings that have not been checked yet."""
    return task_of(presets.preset_name(given), modality_of(given))


@cache
def task_of(strategy: str, modality: str) -> "Task":
    name = BY_MODALITY.get(modality) if modality != "images" else BY_STRATEGY.get(strategy)
    task: Task = resolve_name(name or BY_MODALITY["images"])()
    return task
