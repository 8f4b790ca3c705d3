"""From the `model` setting to a backbone."""

from collections.abc import Callable
from functools import partial

from torch import nn

from fade_flower.data.images import ImageSpec
from fade_flower.models.convnets import convnet
from fade_flower.models.own import own_builder
from fade_flower.models.resnet import resnet
from fade_flower.models.vit import vit

Builder = Callable[[ImageSpec, str], nn.Sequential]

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


def backbone_builder(model: str) -> Builder:
    return SHIPPED.get(model) or own_builder(model)
