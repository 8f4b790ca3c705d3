"""ResNets with basic blocks (He et al., 2016). Each block is one layer."""

import re
from collections.abc import Sequence

from torch import nn

from fade_flower.core.data.samples import DataSpec
from fade_flower.core.models.blocks import Residual, Standardise, chain, conv, norm_layer

WIDTHS = (64, 128, 256, 512)
# From this side up, the stem is ImageNet's, which quarters the image. Below it, CIFAR's.
LARGE_IMAGE = 64


def resnet(spec: DataSpec, norm: str, *, blocks: Sequence[int]) -> nn.Sequential:
    channels, is_large = spec.shape[0], min(spec.shape[1:]) >= LARGE_IMAGE
    inputs = WIDTHS[0]
    kernel, stride = (7, 2) if is_large else (3, 1)
    layers: dict[str, nn.Module] = {
        "stem": chain(
            standardise=Standardise(channels),
            conv1=conv(channels, inputs, norm, kernel=kernel, stride=stride),
            bn1=norm_layer(inputs, norm),
            pool=nn.MaxPool2d(3, 2, 1) if is_large else None,
            relu=nn.ReLU(inplace=True),
        )
    }
    for stage, (outputs, count) in enumerate(zip(WIDTHS, blocks, strict=True), start=1):
        for number in range(count):
            layers[f"layer{stage}_{number}"] = _block(inputs, outputs, norm)
            inputs = outputs
    layers["fc"] = chain(
        pool=nn.AdaptiveAvgPool2d(1),
        flatten=nn.Flatten(),
        linear=nn.Linear(inputs, len(spec.classes)),
    )
    return chain(**layers)


def _block(inputs: int, outputs: int, norm: str) -> nn.Sequential:
    stride = 1 if inputs == outputs else 2
    last = conv(outputs, outputs, norm)
    if norm == "none":
        # Or the variance would double with every block.
        last.weight.data.mul_(0.1)
    body = chain(
        conv1=conv(inputs, outputs, norm, stride=stride),
        bn1=norm_layer(outputs, norm),
        relu=nn.ReLU(inplace=True),
        conv2=last,
        bn2=norm_layer(outputs, norm),
    )
    shortcut = chain()
    if stride > 1:
        narrow = conv(inputs, outputs, norm, kernel=1, stride=stride)
        shortcut = chain(conv=narrow, bn=norm_layer(outputs, norm))
    return chain(block=Residual(body, shortcut), relu=nn.ReLU(inplace=True))


_RENAMES = (
    (r"^(conv1|bn1)\.", r"stem.\1."),
    (r"^layer(\d)\.(\d+)\.downsample\.0\.", r"layer\1_\2.block.shortcut.conv."),
    (r"^layer(\d)\.(\d+)\.downsample\.1\.", r"layer\1_\2.block.shortcut.bn."),
    (r"^layer(\d)\.(\d+)\.", r"layer\1_\2.block.body."),
    (r"^fc\.(weight|bias)$", r"fc.linear.\1"),
)


def our_name(name: str) -> str:
    """Return what a tensor of torchvision's or timm's ResNet is called here."""
    for pattern, replacement in _RENAMES:
        name = re.sub(pattern, replacement, name)
    return name
