"""Writing images as a device would hold them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from fade_flower.app.data.names import file_name
from fade_flower.core.data.images import Images
from fade_flower.core.data.samples import DataSpec


def write_images(parts: Mapping[str, Images], spec: DataSpec, folder: Path) -> None:
    (_write_pictures if spec.shape[0] in (1, 3) else _write_arrays)(parts, spec, folder)


def _write_pictures(parts: Mapping[str, Images], spec: DataSpec, folder: Path) -> None:
    for role, images in parts.items():
        # Also when empty, or the device would hold out some of its training images instead.
        (folder / role).mkdir()
        for row, label in zip(images.rows, images.labels, strict=True):
            path = folder / role / file_name(spec.classes[label]) / f"{row:07}.png"
            path.parent.mkdir(exist_ok=True)
            pixels = images.store[row]
            Image.fromarray(pixels if spec.shape[0] == 3 else pixels[..., 0]).save(path)


def _write_arrays(parts: Mapping[str, Images], spec: DataSpec, folder: Path) -> None:
    """Write the images as arrays, for the channel counts that PNG cannot hold."""
    arrays = {f"x_{role}": images.pixels() for role, images in parts.items()}
    labels = {f"y_{role}": np.array(spec.classes)[images.labels] for role, images in parts.items()}
    named: dict[str, Any] = arrays | labels
    np.savez(folder / "images.npz", **named)
