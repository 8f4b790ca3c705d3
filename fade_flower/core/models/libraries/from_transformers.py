"""The models named `hf:NAME` or `hf:FOLDER`."""

import inspect
import json
import logging
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from fade_flower.core.data.samples import DataSpec
from fade_flower.core.models.blocks import COLOUR_MEAN, COLOUR_STD
from fade_flower.core.models.libraries.base import (
    Config,
    Description,
    Library,
    Weights,
    downloading,
    failing_as,
    quiet,
)
from fade_flower.core.models.libraries.image_processors import (
    PROCESSOR_FILES,
    Processing,
    processing_in,
)
from fade_flower.errors import FadeError, did_you_mean

log = logging.getLogger(__name__)

USUAL_SIZE = 224


class Transformers(Library):
    package = "transformers"
    decided = ("num_labels", "id2label", "label2id", "image_size")
    forbidden = (
        *("dtype", "torch_dtype", "auto_map", "quantization_config"),
        *("attn_implementation", "_attn_implementation"),
    )

    def _folder(self, *files: str) -> Path:
        from huggingface_hub import snapshot_download

        if (folder := Path(self.name)).is_absolute():
            if not folder.is_dir():
                raise FadeError(f"model: there is no folder {folder}.")
            return folder
        with downloading(self.name), quiet("huggingface_hub"):
            return Path(snapshot_download(self.name, allow_patterns=list(files)))

    @cached_property
    def _configs(self) -> Path:
        return self._folder("config.json", *PROCESSOR_FILES)

    def _read(self, name: str) -> Config:
        path = self._configs / name
        try:
            return dict(json.loads(path.read_bytes())) if path.exists() else {}
        except (OSError, ValueError, TypeError) as error:
            raise FadeError(f"model: cannot read {path}: {error}") from None

    @cached_property
    def _processing(self) -> Processing:
        own = self._parsed(self._own_config())
        self._class_of(own)
        size = tuple(np.broadcast_to(getattr(own, "image_size", None) or USUAL_SIZE, 2).tolist())
        alone, with_others = map(self._read, PROCESSOR_FILES)
        if not alone and "image_processor" not in with_others:
            log.warning("%s has no preprocessor_config.json: taking ImageNet's pixels", self.name)
            channels = getattr(own, "num_channels", 3)
            return Processing(size, COLOUR_MEAN[:channels], COLOUR_STD[:channels], is_bgr=False)
        with failing_as(f"the image processor of {self.name} cannot be reproduced"):
            # transformers would take the usual processor of this type of model in its place.
            if "AutoImageProcessor" in with_others.get("image_processor", alone).get(
                "auto_map", ()
            ):
                raise ValueError("it is code that comes with the model, which is never run.")
            return processing_in(self._configs, own, size)

    def image_size(self) -> tuple[int, int]:
        return self._processing.size

    def describe(self, spec: DataSpec) -> Description:
        config = self._own_config()
        own, (_, height, width) = self._parsed(config), spec.shape
        # The others fit their positions to each image themselves, or have none.
        takes = inspect.signature(self._class_of(own).forward).parameters
        if "interpolate_pos_encoding" in takes:
            is_pair = height != width or isinstance(getattr(own, "image_size", 0), list | tuple)
            config["image_size"] = [height, width] if is_pair else height
        _, mean, std, is_bgr = self._processing
        return Description(self._with_classes(config, spec), mean, std, is_bgr)

    def _with_classes(self, config: Config, spec: DataSpec) -> Config:
        return {key: value for key, value in config.items() if key != "num_labels"} | {
            "id2label": {str(number): name for number, name in enumerate(spec.classes)},
            "label2id": {name: number for number, name in enumerate(spec.classes)},
        }

    def _own_config(self) -> Config:
        if not (config := self._read("config.json")):
            raise FadeError(f"model: {self.name} has no config.json.")
        known = self._parsed(config).to_dict()
        for key in self.options.keys() - known.keys():
            raise FadeError(f"model-options: {self.name} has no {key}.{did_you_mean(key, known)}")
        return config | self.options

    def _parsed(self, config: Config) -> Any:
        """Parse the config with transformers' own classes, and no option that fetches code."""
        from transformers import CONFIG_MAPPING

        kind = config.get("model_type")
        if kind == "timm_wrapper" or (kind is None and "architecture" in config):
            raise FadeError(f"model: {self.name} is one of timm's. Name it as timm:NAME.")
        if kind not in CONFIG_MAPPING:
            raise FadeError(
                f"model: {self.name} is of the type {kind!r}, which transformers does not have. "
                "Code that comes with a model is never run."
            )
        # Any key may name an attribute, and the attention's can name a kernel on the hub.
        allowed = {
            key: value for key, value in self._allowed(config).items() if not key.startswith("_")
        }
        with failing_as(f"the config of {self.name} is wrong", "Check model-options."):
            return CONFIG_MAPPING[kind].from_dict(allowed)

    def _class_of(self, config: Any) -> Any:
        from transformers import MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING as CLASSIFIERS

        if type(config) not in CLASSIFIERS:
            raise FadeError(
                f"model: {self.name} is a {config.model_type}, not an image classifier."
            )
        found = CLASSIFIERS[type(config)]
        return found[0] if isinstance(found, tuple | list) else found

    def create(self, config: Config) -> nn.Module:
        parsed = self._parsed(config)
        model: nn.Module = self._class_of(parsed)(parsed)
        return model

    def weights(self, config: Config) -> Weights:
        folder = self._folder("config.json", "model*.safetensors", "model.safetensors.index.json")
        if not (files := sorted(folder.glob("model*.safetensors"))):
            raise FadeError(
                f"model: {self.name} has no model.safetensors, and pickled weights are never read. "
                "Save it with save_pretrained, or set pretrained to false."
            )
        own = self._parsed(self._own_config())
        with quiet("transformers"):
            model, report = self._class_of(own).from_pretrained(
                folder, config=own, use_safetensors=True, output_loading_info=True
            )
        tensors = {n: t for n, t in model.state_dict().items() if n not in report["missing_keys"]}
        is_local = Path(self.name).is_absolute()
        source = self.name if is_local else f"https://huggingface.co/{self.name}/tree/{folder.name}"
        return Weights(tensors, source, files)
