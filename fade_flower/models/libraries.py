"""Models from timm, torchvision and transformers.

Only `describe` and `weights` may reach a hub. From a description, `create` works offline.
"""

import inspect
import json
import logging
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ClassVar, NamedTuple
from urllib.parse import urlparse

import torch
from pydantic import JsonValue
from torch import Tensor, nn

from fade_flower.data.images import ImageSpec
from fade_flower.errors import FadeError, did_you_mean, missing_extra
from fade_flower.models.blocks import COLOUR_MEAN, COLOUR_STD

log = logging.getLogger(__name__)

Config = dict[str, Any]
USUAL_SIZE, MOST_QUOTED = 224, 500


@dataclass(frozen=True)
class Description:
    config: dict[str, JsonValue]
    """What the library makes the model from."""
    mean: tuple[float, ...] = ()
    """Of the pixels that it expects. Empty if it takes them as they are."""
    std: tuple[float, ...] = ()


class Weights(NamedTuple):
    tensors: dict[str, Tensor]
    source: str
    files: list[Path]


class Library(ABC):
    package: ClassVar[str]
    reserved: ClassVar[tuple[str, ...]]
    """Options that the settings decide, or that would read files or code."""

    def __init__(self, name: str, options: Config) -> None:
        if find_spec(self.package) is None:
            raise missing_extra(f"A model from {self.package}", self.package)
        for key in options.keys() & self.reserved:
            raise FadeError(f"model-options: {key} is not yours to set.")
        self.name, self.options = name, options

    @abstractmethod
    def image_size(self) -> tuple[int, int]:
        """The height and width that the model was trained on."""

    @abstractmethod
    def describe(self, spec: ImageSpec) -> Description: ...

    @abstractmethod
    def create(self, config: Config) -> nn.Module:
        """With fresh weights."""

    @abstractmethod
    def weights(self, config: Config) -> Weights:
        """Under the names that `create` gives them."""

    def created(self, config: Config) -> nn.Module:
        """As `create`. Wrong options can make a library fail in any way."""
        with _failing_as(f"{self.package} cannot make {self.name}", "Check model-options."):
            return self.create(config)

    def read_weights(self, config: Config) -> Weights:
        """As `weights`. So can a damaged file."""
        with _failing_as(f"cannot read the weights of {self.name}"):
            return self.weights(config)

    def _unknown(self, names: list[str]) -> FadeError:
        hint = did_you_mean(self.name, names)
        return FadeError(f"model: {self.package} has no image classifier {self.name!r}.{hint}")


@contextmanager
def _failing_as(what: str, advice: str = "") -> Iterator[None]:
    try:
        yield
    except FadeError:
        raise
    except Exception as error:
        reason = " ".join(str(error).split())[:MOST_QUOTED]
        raise FadeError(f"model: {what}: {reason}\n{advice}".strip()) from None


def _downloading(what: str) -> AbstractContextManager[None]:
    return _failing_as(f"cannot get {what}", "Check the name, and that the hub can be reached.")


class Timm(Library):
    package = "timm"
    reserved = (
        *("model_name", "num_classes", "img_size", "in_chans", "device", "dtype", "cache_dir"),
        *("pretrained", "pretrained_cfg", "pretrained_cfg_overlay", "checkpoint_path"),
    )

    def _defaults(self) -> Any:
        import timm

        if timm.is_model(self.name):
            try:
                return timm.get_pretrained_cfg(self.name) or timm.models.PretrainedCfg()
            except RuntimeError:  # It has no weights with that tag.
                pass
        raise self._unknown([*timm.list_models(), *timm.list_pretrained()])

    def image_size(self) -> tuple[int, int]:
        _, height, width = self._defaults().input_size
        return height, width

    def describe(self, spec: ImageSpec) -> Description:
        defaults = self._defaults()
        config = self.options | {"num_classes": len(spec.classes)}
        if defaults.fixed_input_size and spec.shape[1:] != self.image_size():
            config["img_size"] = list(spec.shape[1:])
        return Description(config, defaults.mean, defaults.std)

    def create(self, config: Config, **more: Any) -> nn.Module:
        import timm

        self._defaults()  # A name such as `hf-hub:...` would have timm download.
        allowed = {key: value for key, value in config.items() if key not in self.reserved[3:]}
        if "img_size" in allowed:
            allowed["img_size"] = tuple(allowed["img_size"])
        model: nn.Module = timm.create_model(self.name, **(allowed | more))
        return model

    def weights(self, config: Config) -> Weights:
        from huggingface_hub import hf_hub_download

        defaults = self._defaults()
        if not (repository := defaults.hf_hub_id):
            raise FadeError(
                f"model: timm has no weights for {self.name} as safetensors. "
                "Set pretrained to false, or choose another."
            )
        with _downloading(f"model.safetensors of {repository}"), _quiet("huggingface_hub"):
            file = hf_hub_download(repository, "model.safetensors")
        # timm fits the positions to another size. With its own classes, it misses no tensor.
        overlay = {"file": file, "custom_load": False}
        own = config | {"num_classes": defaults.num_classes}
        with _quiet("timm"):
            model = self.create(own, pretrained=True, pretrained_cfg_overlay=overlay)
        return Weights(model.state_dict(), f"https://huggingface.co/{repository}", [Path(file)])


class Torchvision(Library):
    package = "torchvision"
    reserved = ("num_classes", "image_size", "weights", "pretrained", "progress")
    # As their pretrained weights expect, and without the logits from halfway.
    INCEPTION: ClassVar = {"aux_logits": False, "transform_input": True, "init_weights": True}

    def _default_weights(self) -> Any:
        from torchvision import models

        if self.name not in (names := models.list_models(models)):
            raise self._unknown(names)
        return models.get_model_weights(self.name).DEFAULT

    def image_size(self) -> tuple[int, int]:
        [side] = self._default_weights().transforms().crop_size
        return side, side

    def describe(self, spec: ImageSpec) -> Description:
        transform = self._default_weights().transforms()
        config = self.options | {"num_classes": len(spec.classes)}
        if self.name.startswith("vit_"):
            config["image_size"] = spec.shape[1]
        if self.name in ("googlenet", "inception_v3"):
            config = self.INCEPTION | config
        return Description(config, tuple(transform.mean), tuple(transform.std))

    def create(self, config: Config) -> nn.Module:
        from torchvision import models

        self._default_weights()
        allowed = {key: value for key, value in config.items() if key not in self.reserved[2:]}
        model: nn.Module = models.get_model(self.name, **allowed)
        return model

    def weights(self, config: Config) -> Weights:
        from torchvision import models

        chosen = self._default_weights()
        # torchvision has only torch's own format. This reads tensors, and refuses all else.
        with _downloading(chosen.url):
            chosen.get_state_dict(progress=False, check_hash=True, weights_only=True)
        file = Path(torch.hub.get_dir(), "checkpoints", Path(urlparse(chosen.url).path).name)
        model = models.get_model(self.name, weights=chosen, **self.options)
        return Weights(model.state_dict(), chosen.url, [file])


class Transformers(Library):
    package = "transformers"
    reserved = (
        *("num_labels", "id2label", "label2id", "image_size", "dtype", "torch_dtype"),
        *("auto_map", "quantization_config", "attn_implementation", "_attn_implementation"),
    )

    def _folder(self, *files: str) -> Path:
        from huggingface_hub import snapshot_download

        if (folder := Path(self.name)).is_absolute():
            if not folder.is_dir():
                raise FadeError(f"model: there is no folder {folder}.")
            return folder
        with _downloading(self.name), _quiet("huggingface_hub"):
            return Path(snapshot_download(self.name, allow_patterns=list(files)))

    @cached_property
    def _configs(self) -> Path:
        return self._folder("config.json", "preprocessor_config.json")

    def _read(self, name: str) -> Config:
        path = self._configs / name
        try:
            return dict(json.loads(path.read_bytes())) if path.exists() else {}
        except (OSError, ValueError, TypeError) as error:
            raise FadeError(f"model: cannot read {path}: {error}") from None

    def image_size(self) -> tuple[int, int]:
        steps = self._read("preprocessor_config.json")
        size = steps.get("crop_size") if steps.get("do_center_crop", True) else None
        match size or steps.get("size") or self._read("config.json").get("image_size"):
            case {"height": int(height), "width": int(width)} | [int(height), int(width)]:
                return height, width
            case {"shortest_edge": int(side)} | int(side):
                return side, side
        return USUAL_SIZE, USUAL_SIZE

    def describe(self, spec: ImageSpec) -> Description:
        config = self._own_config()
        own, (_, height, width) = self._parsed(config), spec.shape
        # The others fit their positions to each image themselves, or have none.
        takes = inspect.signature(self._class_of(own).forward).parameters
        if "interpolate_pos_encoding" in takes:
            config["image_size"] = height if height == width else [height, width]
        config |= {"id2label": {str(number): name for number, name in enumerate(spec.classes)}}
        config |= {"label2id": {name: number for number, name in enumerate(spec.classes)}}
        config.pop("num_labels", None)
        return Description(config, *self._statistics(getattr(own, "num_channels", 3)))

    def _own_config(self) -> Config:
        if not (config := self._read("config.json")):
            raise FadeError(f"model: {self.name} has no config.json.")
        known = self._parsed(config).to_dict()
        for key in self.options.keys() - known.keys():
            raise FadeError(f"model-options: {self.name} has no {key}.{did_you_mean(key, known)}")
        return config | self.options

    def _statistics(self, channels: int) -> tuple[tuple[float, ...], tuple[float, ...]]:
        if not (steps := self._read("preprocessor_config.json")):
            log.warning("%s has no preprocessor_config.json: taking ImageNet's pixels", self.name)
            return COLOUR_MEAN[:channels], COLOUR_STD[:channels]
        for step in filter(steps.get, ("do_flip_channel_order", "rescale_offset")):
            log.warning("%s was trained with %s, which is left out here", self.name, step)
        scale = 255 * (steps.get("rescale_factor", 1 / 255) if steps.get("do_rescale", True) else 1)

        def of_our_pixels(key: str, neutral: float) -> tuple[float, ...]:
            given = steps.get(key, neutral) if steps.get("do_normalize", True) else neutral
            values = given[:channels] if isinstance(given, list) else [given] * channels
            return tuple(value / scale for value in values)

        return of_our_pixels("image_mean", 0), of_our_pixels("image_std", 1)

    def _parsed(self, config: Config) -> Any:
        """Only transformers' own classes, with none of the options that fetch code."""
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
            key: value
            for key, value in config.items()
            if key not in self.reserved[4:] and not key.startswith("_")
        }
        with _failing_as(f"the config of {self.name} is wrong", "Check model-options."):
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
        with _quiet("transformers"):
            model, report = self._class_of(own).from_pretrained(
                folder, config=own, use_safetensors=True, output_loading_info=True
            )
        tensors = {n: t for n, t in model.state_dict().items() if n not in report["missing_keys"]}
        is_local = Path(self.name).is_absolute()
        source = self.name if is_local else f"https://huggingface.co/{self.name}/tree/{folder.name}"
        return Weights(tensors, source, files)


@contextmanager
def _quiet(package: str) -> Iterator[None]:
    """The libraries report each request and each fresh classifier, and draw bars in the log."""
    from huggingface_hub.utils import disable_progress_bars

    disable_progress_bars()
    if package == "transformers":
        from transformers.utils.logging import disable_progress_bar

        disable_progress_bar()
    logger = logging.getLogger(package)
    before = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(before)


LIBRARIES: dict[str, type[Library]] = {"timm": Timm, "torchvision": Torchvision, "hf": Transformers}
