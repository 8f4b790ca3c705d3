"""The models named `torchvision:NAME`."""

from pathlib import Path
from typing import Any, ClassVar
from urllib.parse import urlparse

import torch
from torch import nn

from fade_flower.core.data.samples import DataSpec
from fade_flower.core.models.libraries.base import (
    Config,
    Description,
    Library,
    Weights,
    downloading,
)


class Torchvision(Library):
    package = "torchvision"
    decided = ("num_classes", "image_size")
    forbidden = ("weights", "pretrained", "progress")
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

    def describe(self, spec: DataSpec) -> Description:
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
        model: nn.Module = models.get_model(self.name, **self._allowed(config))
        return model

    def weights(self, config: Config) -> Weights:
        from torchvision import models

        chosen = self._default_weights()
        # torchvision has only torch's own format. This reads tensors, and refuses all else.
        with downloading(chosen.url):
            chosen.get_state_dict(progress=False, check_hash=True, weights_only=True)
        file = Path(torch.hub.get_dir(), "checkpoints", Path(urlparse(chosen.url).path).name)
        model = models.get_model(self.name, weights=chosen, **self.options)
        return Weights(model.state_dict(), chosen.url, [file])
