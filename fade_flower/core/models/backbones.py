"""From the `model` setting to a backbone.

A shipped model is listed in `SHIPPED`, and in `MODELS` of `federation/settings/choices.py`.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import cast

import torch
from torch import nn

from fade_flower.core.data.samples import DataSpec
from fade_flower.core.files import run_of
from fade_flower.core.models.blueprint import Blueprint, Whole, blueprint_in
from fade_flower.core.models.checkpointing import avoid_reentrant_checkpoints
from fade_flower.core.models.convnets import convnet
from fade_flower.core.models.libraries import LIBRARIES, Description, Library
from fade_flower.core.models.lora import merged
from fade_flower.core.models.own import is_plain_sequential, own_function
from fade_flower.core.models.pretrained import Origin
from fade_flower.core.models.resnet import resnet
from fade_flower.core.models.skeletons import clear_meta_caches
from fade_flower.core.models.vit import vit
from fade_flower.core.options import values
from fade_flower.core.seeds import seeded_torch
from fade_flower.errors import FadeError

Builder = Callable[[DataSpec, str], nn.Sequential]

SHIPPED: dict[str, Builder] = {
    "cnn7-small": partial(convnet, widths=(8, 16, 16, 32, 64), pool_after={1, 3, 5}, hidden=64),
    "cnn7": partial(convnet, widths=(32, 32, 64, 64, 128), pool_after={2, 4, 5}, hidden=128),
    "vgg11": partial(
        convnet, widths=(64, 128, 256, 256, 512, 512, 512, 512), pool_after={1, 2, 4, 6, 8}
    ),
    "vgg16": partial(
        convnet,
        widths=(64, 64, 128, 128, 256, 256, 256, 512, 512, 512, 512, 512, 512),
        pool_after={2, 4, 7, 10, 13},
    ),
    "resnet18": partial(resnet, blocks=(2, 2, 2, 2)),
    "resnet34": partial(resnet, blocks=(3, 4, 6, 3)),
    "vit-small": vit,
}


@dataclass(frozen=True)
class Choices:
    """Holds what the settings say of a model, beside its name and its norm."""

    options: str = ""
    pretrained: bool = False
    trainable: str = "all"
    lora_rank: int = 0
    frozen_statistics: bool = False
    head: str = "grid"
    start_weights: str = ""
    create: Callable[[], nn.Module] | None = None
    """Makes the model, where a program has given one in place of a name."""
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    """That model's pixels are normalised by this and the mean."""


PLAIN = Choices()


def library_of(model: str, options: str) -> Library | None:
    prefix, _, name = model.partition(":")
    return LIBRARIES[prefix](name, values.options(options)) if prefix in LIBRARIES else None


def _with_pixels_of(run_folder: Path, description: Description) -> Description:
    """Return the description with an earlier run's preprocessing, which that run's weights need."""
    earlier = Blueprint.read(written).description if (written := blueprint_in(run_folder)) else None
    if earlier is None or len(earlier.mean) != len(description.mean):
        return description
    return replace(earlier, config=description.config)


class Backbone:
    """Makes a model's layers.

    A plain nn.Sequential is used as it is. Any other module is cut, as its blueprint says.
    """

    library: Library | None = None
    """This is also None if the blueprint describes the library's modules."""
    own_classes: tuple[type[nn.Module], ...] = ()
    """The modules of this package that its layers hold beside a library's."""

    def __init__(
        self, model: str, spec: DataSpec, norm: str, choices: Choices, written: str
    ) -> None:
        """Prepare the backbone.

        Without a `written` blueprint, this makes any that is needed, which may ask a hub.
        """
        blueprint = Blueprint.read(written) if written else None
        if not (blueprint and blueprint.tree):
            self.library = library_of(model, choices.options)
        self.pretrained = choices.pretrained
        self._create: Callable[[], nn.Module]
        if blueprint and blueprint.tree:
            description, self._create = blueprint.description, blueprint.tree.skeleton
        elif self.library:
            description = blueprint.description if blueprint else self.library.describe(spec)
            if choices.start_weights and not blueprint:
                description = _with_pixels_of(run_of(Path(choices.start_weights)), description)
            self._create = partial(self.library.created, description.config)
        elif choices.create:
            avoid_reentrant_checkpoints()
            own = Description({}, choices.mean, choices.std)
            description, self._create = blueprint.description if blueprint else own, choices.create
        else:
            function = SHIPPED.get(model) or own_function(model, values.options(choices.options))
            description, self._create = Description({}), partial(function, spec, norm)
        self._whole = Whole(model, spec, description, self._create)
        is_cut = bool(blueprint or self.library or choices.create)
        is_cut = is_cut or not (model in SHIPPED or self._is_sequential())
        self.blueprint = (blueprint or self._whole.blueprint()) if is_cut else None
        self.origin: Origin | None = None
        """This is known once the pretrained weights have been read."""

    def _is_sequential(self) -> bool:
        # After an error, it may only need values. Any other fault will show again.
        with suppress(FadeError), torch.device("meta"):
            if is_plain_sequential(self._create()):
                return True
        clear_meta_caches()
        return False

    def skeleton(self) -> nn.Sequential:
        if self.blueprint:
            return self._whole.skeleton(self.blueprint)
        with torch.device("meta"):
            return cast(nn.Sequential, self._create())

    def build(self) -> nn.Sequential:
        if not self.blueprint:
            is_shipped = self._whole.name in SHIPPED
            return cast(nn.Sequential, self._create() if is_shipped else self._whole.uncut())
        weights = None
        if self.library and self.pretrained:
            weights = self.library.read_weights(self.blueprint.description.config)
            self.origin = Origin.of(weights)
        return self._whole.build(self.blueprint, weights)

    def original(self, tensors: Mapping[str, torch.Tensor]) -> nn.Module:
        """Return the library's own class, in eval mode, with a run's tensors. It needs no hub."""
        with seeded_torch(0):
            model = self._create()
        model.load_state_dict(merged(tensors))
        return model.eval()
