"""The models named `timm:NAME`."""

from pathlib import Path
from typing import Any

from torch import nn

from fade_flower.core.data.samples import DataSpec
from fade_flower.core.models.libraries.base import (
    Config,
    Description,
    Library,
    Weights,
    downloading,
    quiet,
)
from fade_flower.errors import FadeError


class Timm(Library):
    package = "timm"
    decided = ("model_name", "num_classes", "img_size")
    forbidden = (
        *("in_chans", "device", "dtype", "cache_dir"),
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

    def describe(self, spec: DataSpec) -> Description:
        defaults = self._defaults()
        config = self.options | {"num_classes": len(spec.classes)}
        if defaults.fixed_input_size and spec.shape[1:] != self.image_size():
            config["img_size"] = list(spec.shape[1:])
        return Description(config, defaults.mean, defaults.std)

    def create(self, config: Config, **more: Any) -> nn.Module:
        import timm

        self._defaults()  # A name such as `hf-hub:...` would have timm download.
        allowed = self._allowed(config)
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
        with downloading(f"model.safetensors of {repository}"), quiet("huggingface_hub"):
            file = hf_hub_download(repository, "model.safetensors")
        # timm fits the positions to another size. With its own classes, it misses no tensor.
        overlay = {"file": file, "custom_load": False}
        own = config | {"num_classes": defaults.num_classes}
        with quiet("timm"):
            model = self.create(own, pretrained=True, pretrained_cfg_overlay=overlay)
        return Weights(model.state_dict(), f"https://huggingface.co/{repository}", [Path(file)])
