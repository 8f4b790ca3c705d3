"""A run's weights for the class that they came from: as safetensors, or as a library's folder."""

import json
import logging
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from safetensors.torch import save
from torch import nn

from fade_flower.app.runs.exportable import Exportable, Exported
from fade_flower.app.runs.preprocessing import Preprocessing
from fade_flower.core.models.backbones import SHIPPED
from fade_flower.core.models.libraries import Timm, Torchvision, Transformers, quiet
from fade_flower.core.models.libraries.image_processors import processing_in
from fade_flower.core.models.lora import merged
from fade_flower.core.models.own import arguments_for
from fade_flower.core.options import values
from fade_flower.core.options.own_code import import_own
from fade_flower.core.seeds import seeded_torch
from fade_flower.errors import FadeError

log = logging.getLogger(__name__)

WEIGHTS = "model.safetensors"
# What timm knows of a model that fine-tuning leaves true.
TIMM_KEEPS = ("first_conv", "classifier", "fixed_input_size", "license")


def as_safetensors(run: Exportable, target: str) -> Exported:
    run, model = _in_own_class(run)
    run.check(model)
    tensors, more = f"safetensors.torch.load_file({target!r})", {}
    match library := run.architecture.backbone.library:
        case Timm():
            made = _call("timm.create_model", library.name, **_config(run))
        case Torchvision():
            made = _call("torchvision.models.get_model", library.name, **_config(run))
        case Transformers():
            config: Any = model.config
            more = {"config": config.to_json_string()}
            stored = f"json.loads(safetensors.safe_open({target!r}, 'pt').metadata()['config'])"
            parsed = f"transformers.{type(config).__name__}.from_dict({stored})"
            made = f"transformers.{type(model).__name__}({parsed})"
        case _:
            made = "" if run.architecture.model in SHIPPED else _own(run)[1]
    code = f"model = {made}.eval()\nmodel.load_state_dict({tensors})" if made else tensors
    return Exported({"": _saved(run, model, more)}, code, run.preprocessing.in_words())


def as_folder(run: Exportable, target: str) -> Exported:
    library = run.architecture.backbone.library
    if not isinstance(library, Timm | Transformers):
        raise FadeError("only timm and transformers load a model from a folder.")
    run, model = _in_own_class(run)
    with tempfile.TemporaryDirectory() as scratch, quiet(library.package):
        write = _for_timm if isinstance(library, Timm) else _for_transformers
        code = write(run, model, Path(scratch), target)
        files = {file.name: file.read_bytes() for file in Path(scratch).iterdir()}
    files |= {f"{key}.json": text.encode() for key, text in run.metadata().items()}
    if run.preprocessing.channels < len(run.preprocessing.mean):
        log.warning(
            "The model learnt from grey images. Make others grey before its library's steps"
        )
    return Exported(files, code, run.preprocessing.in_words())


def _for_timm(run: Exportable, model: Any, folder: Path, target: str) -> str:
    import timm

    steps, known = run.preprocessing, model.pretrained_cfg
    defaults = {key: known[key] for key in TIMM_KEEPS if key in known} | {
        "input_size": [len(steps.mean), steps.height, steps.width],
        "interpolation": steps.interpolation,
        "crop_mode": steps.crop,
        "crop_pct": 1.0,
        "mean": steps.mean,
        "std": steps.std,
    }
    config = {
        "architecture": known["architecture"],
        "num_classes": len(run.architecture.spec.classes),
        "label_names": run.architecture.spec.classes,
        "model_args": {key: value for key, value in _config(run).items() if key != "num_classes"},
        "pretrained_cfg": defaults,
    }
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    (folder / WEIGHTS).write_bytes(_saved(run, model, {}))
    run.check(timm.create_model(f"local-dir:{folder}", pretrained=True).eval())
    return (
        f"model = {_call('timm.create_model', f'local-dir:{target}', pretrained=True)}.eval()\n"
        "prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))"
    )


def _for_transformers(run: Exportable, model: Any, folder: Path, target: str) -> str:
    steps = run.preprocessing
    size = {"height": steps.height, "width": steps.width}
    if not (is_square := steps.height == steps.width):
        log.warning(
            "transformers cannot crop to fill an oblong size, and stretches instead. "
            f"Crop images to the proportions {steps.width}:{steps.height} first"
        )
    processor = {
        "do_convert_rgb": len(steps.mean) == 3,
        "size": {"shortest_edge": steps.height} if is_square else size,
        "resample": Image.Resampling[steps.interpolation.upper()],
        "crop_size": size,
        "rescale_factor": 1 / 255,
        "image_mean": steps.mean,
        "image_std": steps.std,
    } | dict.fromkeys(("do_resize", "do_center_crop", "do_rescale", "do_normalize"), True)
    model.save_pretrained(folder)
    _write_processor(processor, steps, model.config, folder)
    run.check(type(model).from_pretrained(folder, use_safetensors=True))
    return (
        f"model = transformers.AutoModelForImageClassification.from_pretrained({target!r})\n"
        f"prepare = transformers.AutoImageProcessor.from_pretrained({target!r})"
    )


def _write_processor(
    options: dict[str, Any], steps: Preprocessing, config: Any, folder: Path
) -> None:
    """Write the first kind of image processor that is found to give the run's pixels."""
    size, is_bgr = (steps.height, steps.width), steps.channel_order == "BGR"
    # Many models' own cannot crop, or keep a margin. These do only what they are told.
    kinds: dict[str, dict[str, Any]] = {"Bit": {}}
    if is_bgr:
        in_rgb = {"image_mean": steps.mean[::-1], "image_std": steps.std[::-1]}
        kinds = {
            "MobileViT": {"do_flip_channel_order": True},
            "PPLCNet": in_rgb | {"resize_short": None},
        }
    for kind, own in kinds.items():
        written = {"image_processor_type": f"{kind}ImageProcessor"} | options | own
        (folder / "preprocessor_config.json").write_text(json.dumps(written, indent=2))
        found = processing_in(folder, config, size)
        if (found.size, found.is_bgr) == (size, is_bgr) and np.allclose(
            found.mean + found.std, steps.mean + steps.std, 1e-4, 1e-6
        ):
            return
    raise FadeError("no image processor of transformers gives the run's pixels.")


def _in_own_class(run: Exportable) -> tuple[Exportable, nn.Module]:
    """Return the run and its model, in the class that the model came from.

    A library's class leaves the mean and std to its caller.
    """
    backbone = run.architecture.backbone
    if backbone.library or run.architecture.model in SHIPPED:
        steps = replace(run.preprocessing, includes_normalization=not backbone.library)
        return replace(run, preprocessing=steps), backbone.original(run.tensors)
    model, _ = _own(run)
    # A run also holds the buffers that the class does not save, and a shared tensor only once.
    model.load_state_dict(merged(run.tensors), strict=False)
    return run, model.eval()


def _own(run: Exportable) -> tuple[nn.Module, str]:
    """Return just what the user's function makes, and the call that makes it."""
    architecture = run.architecture
    function = import_own("model", architecture.model, "function")
    arguments = arguments_for(function, architecture.spec, architecture.norm)
    arguments |= values.options(architecture.choices.options)
    with seeded_torch(0):
        made: Any = function(**arguments)
    code = _call(architecture.model.replace(":", "."), **arguments)
    if isinstance(made, list | tuple | nn.ModuleList):
        return nn.Sequential(*made), f"torch.nn.Sequential(*{code})"
    return made, code


def _config(run: Exportable) -> dict[str, Any]:
    blueprint = run.architecture.backbone.blueprint
    return blueprint.description.config if blueprint else {}


def _call(function: str, /, *arguments: object, **keywords: object) -> str:
    words = [*map(repr, arguments), *(f"{key}={value!r}" for key, value in keywords.items())]
    return f"{function}({', '.join(words)})"


def _saved(run: Exportable, model: nn.Module, more: dict[str, str]) -> bytes:
    # Copies, since safetensors refuses two names for the same memory.
    tensors = {name: each.contiguous().clone() for name, each in model.state_dict().items()}
    return save(tensors, {"format": "pt", "model": run.architecture.model} | run.metadata() | more)
