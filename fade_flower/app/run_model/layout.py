"""From a run's settings, and its folder, to the layers of its model."""

import json
from contextlib import suppress
from pathlib import Path

from fade_flower.core.data.samples import DataSpec
from fade_flower.core.models.architecture import Architecture
from fade_flower.core.models.backbones import Choices, library_of
from fade_flower.core.models.blueprint import Blueprint, blueprint_in
from fade_flower.core.options.own_code import OWN_NAME
from fade_flower.federation.settings import Settings


def architecture_of(settings: Settings, spec: DataSpec, blueprint: str = "") -> Architecture:
    """Return the architecture that the settings name.

    Given the `blueprint` of a run or a message, it asks no hub and does not trace the model.
    """
    return settings.task.architecture()(
        *(settings.model, spec, settings.norm),
        choices=choices_of(settings),
        blueprint=blueprint,
    )


def choices_of(settings: Settings) -> Choices:
    return Choices(
        options=settings.model_options,
        pretrained=settings.is_pretrained and not settings.start_weights,
        trainable=settings.trainable,
        lora_rank=settings.lora_rank,
        # Pretrained statistics are public. Those of a client's images would go round the noise.
        frozen_statistics=settings.is_pretrained and settings.is_private,
        head=settings.head,
        start_weights=settings.start_weights,
    )


def layout_in(run_folder: Path) -> str:
    """Return the run's blueprint or, for a user's nn.Sequential, its layers' names as JSON."""
    if written := blueprint_in(run_folder):
        return written
    with suppress(OSError, ValueError, KeyError, TypeError):
        summary = json.loads((run_folder / "summary.json").read_bytes())
        return json.dumps(summary["layers"]) if OWN_NAME.fullmatch(summary["model"]) else ""
    return ""


def resumed_blueprint(settings: Settings) -> str:
    """Return the blueprint of a run that is resumed, or "".

    Until a round is done, the model may still be mended, and is cut anew.
    """
    folder = Path(settings.output_dir)
    has_begun = settings.resume and (folder / "checkpoint.safetensors").exists()
    return layout_in(folder) if has_begun else ""


def sized(settings: Settings) -> Settings:
    """Return the settings for reading images: with a library's model, `auto` is its own size."""
    if settings.modality == "text" or settings.image_size:
        return settings
    if (library := library_of(settings.model, settings.model_options)) is None:
        return settings
    written = resumed_blueprint(settings)
    size = Blueprint.read(written).size if written else library.image_size()
    return settings.model_copy(update={"image_size": size})
