"""An export's steps, done with NumPy on the values that were saved, give the pixels of predict."""

import re

import numpy as np
import pytest
from helpers import random_images, save_image
from picture_files import write_grey_tiff, write_png
from PIL import Image

from fade_flower.app.runs.prediction import GivenImages
from fade_flower.app.runs.preprocessing import Preprocessing

# From EXIF's standard: the mirroring, and then the quarter turns to the left, that make it upright.
TURNS = {1: (0, 0), 2: (1, 0), 3: (0, 2), 4: (1, 2), 5: (1, 1), 6: (0, 3), 7: (1, 3), 8: (0, 1)}
VALUES = np.random.default_rng(0).integers(2**16, size=(45, 70, 4))


def saved(kind, orientation):
    """The file's name, and what a reader finds in it."""
    bits = 16 if "16" in kind else 8
    channels = 4 if "alpha" in kind else 1 if "grey" in kind else 3
    values = VALUES[..., :channels] >> (16 - bits)
    found = {"values": values, "bits": bits, "orientation": orientation}
    if "tiff" in kind:
        write_grey_tiff("a", values[..., 0], bits, white_is_zero=True, orientation=orientation)
        return found | {"white_is_zero": True}
    if "png" in kind:
        colour = values[0, 0].copy() if "named" in kind else None
        values[::3] = values[0, 0]
        write_png("a", values, bits, colour, orientation)
        return found | {"colour": colour}
    (exif := Image.Exif())[0x0112] = orientation
    save_image(random_images(1, (130, 200, 3))[0], "a", format="JPEG", exif=exif)
    return found | {"values": None}


def bicubic(side, start, stop, size):
    """The matrix that scales a span of an axis, by Keys's kernel, widened when it shrinks."""
    scale = (stop - start) / size
    centres = start + (np.arange(size)[:, None] + 0.5) * scale
    x = abs(np.arange(side) + 0.5 - centres) / max(scale, 1)
    near, far = (1.5 * x - 2.5) * x * x + 1, ((-0.5 * x + 2.5) * x - 4) * x + 2
    weights = np.where(x < 1, near, far * (x < 2))
    return weights / weights.sum(axis=1, keepdims=True)


def followed(steps, values, bits, orientation, white_is_zero=False, colour=None):
    """Does only what a step says, with the numbers in it."""
    is_named = colour is not None and (values == colour).all(axis=-1, keepdims=True)
    for step in steps:
        numbers = [int(each) for each in re.findall(r"\d+", step)]
        if "Decode a JPEG" in step and values is None:
            with Image.open("a") as image:
                image.draft(None, (numbers[-1],) * 2)
                values = np.asarray(image).astype(int)
        if "keep the highest 8" in step:
            values = values >> (bits - 8)
        if "Invert a TIFF" in step and white_is_zero:
            values = 255 - values
        if "upright by its EXIF" in step:
            is_mirrored, turns = TURNS[orientation]
            values, is_named = (
                np.rot90(each[:, ::-1] if is_mirrored else each, turns)
                for each in np.broadcast_arrays(values, is_named)
            )
        if "Lay it on white" in step:
            alpha = values[..., 3:] / 255 if values.shape[-1] == 4 else 1 - is_named
            values = np.rint(values[..., :3] * alpha + 255 * (1 - alpha))
        if "Convert it to RGB" in step:
            values = values * np.ones(3)
        if "to grey" in step:
            values = np.rint(values @ [[0.299], [0.587], [0.114]])
        if "Crop about the centre" in step:
            scale = min(values.shape[1] / numbers[0], values.shape[0] / numbers[1])
            for axis, size in zip((1, 0), numbers, strict=True):
                margin = ((side := values.shape[axis]) - size * scale) / 2
                matrix = bicubic(side, margin, side - margin, size)
                values = np.moveaxis(np.tensordot(matrix, values, (1, axis)), 0, axis)
                values = np.rint(values).clip(0, 255)
        if "Divide by 255" in step:
            values = np.moveaxis(values / 255, -1, 0)[None]
    return values


@pytest.mark.parametrize("shape", [(3, 12, 12), (1, 10, 16), (3, 90, 60)], ids=str)
@pytest.mark.parametrize(
    "kind",
    [
        *("jpeg", "png", "png alpha", "png 16", "png 16 alpha", "png 16 grey", "png named"),
        *("png 16 named", "png 16 grey named", "tiff grey", "tiff 16 grey"),
    ],
)
def test_the_steps_give_the_pixels_of_predict(kind, shape):
    channels, height, width = shape
    steps = Preprocessing(channels=channels, height=height, width=width, mean=(0,), std=(1,))
    for orientation in TURNS:
        expected = followed(steps.steps(), **saved(kind, orientation))
        [(_, found)] = GivenImages(["a"], shape, "standard", threads=2).batches(100)
        # Pillow rounds between the two axes, and may take either first.
        np.testing.assert_allclose(found, expected, rtol=0, atol=2.01 / 255)
        assert abs(found.numpy() - expected).mean() < 0.4 / 255


def test_the_steps_of_a_librarys_own_class_end_with_its_order_and_statistics():
    given = {"height": 1, "width": 1, "mean": (0.5, 0, 0), "std": (2, 1, 4)}
    given |= {"channel_order": "BGR", "includes_normalization": False}
    last = "Subtract (0.5, 0, 0) from the channels, and divide by (2, 1, 4)."
    colour, grey = (Preprocessing(channels=each, **given).steps()[-2:] for each in (3, 1))
    assert colour == ["Reverse the order of the channels, to BGR.", last]
    assert grey == ["Repeat the grey channel 3 times.", last]
