"""From the `model` setting to a backbone."""

from collections.abc import Callable
from functools import partial

from torch import nn

from fade_flower.data.images import ImageSpec
from fade_flower.models.convnets import convnet

SHIPPED: dict[str, Callable[[ImageSpec, str], nn.Sequential]] = {
    "cnn7-small": partial(convnet, widths=(8, 16, 16, 32, 32), pool_after={1, 3, 5}, hidden=64),
    "cnn7": partial(convnet, widths=(32, 32, 64, 64, 128), pool_after={2, 4, 5}, hidden=128),
    "vgg11": partial(
        convnet, widths=(64, 128, 256, 256, 512, 512, 512, 512), pool_after={1, 2, 4, 6, 8}
    ),
}


def build_backbone(model: str, spec: ImageSpec, norm: str) -> nn.Sequential:
    return SHIPPED[model](spec, norm)
