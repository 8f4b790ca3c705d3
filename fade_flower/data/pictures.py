"""Reading one image file as a person sees it, and fitting it to the model's shape."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from fade_flower.data.source import Shape
from fade_flower.errors import FadeError

SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"),
    *(".ppm", ".pgm", ".pbm"),
    # Photographs that Pillow cannot read. Better to be told so than to lose them in silence.
    *(".heic", ".heif"),
}
# Judged by content, not by suffix. Pillow's other formats include ones that run programs.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
MAX_PIXELS = 80_000_000
SIDEWAYS = (5, 6, 7, 8)


@contextmanager
def opened(path: str | Path) -> Iterator[Image.Image]:
    try:
        # Pillow warns about odd metadata, and about sizes that are refused below.
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(f"it has over {MAX_PIXELS:,} pixels")
            if image.mode == "F":
                raise ValueError("its pixels are floats of unknown range")
            yield image
    except Exception as error:  # Pillow's decoders raise many kinds.
        reason = "no known format" if isinstance(error, UnidentifiedImageError) else error
        raise FadeError(f"Cannot read the image {path}: {reason}. Convert or remove it.") from None


def upright_size(image: Image.Image) -> tuple[int, int]:
    """Height and width, from the header alone."""
    has_exif = "exif" in image.info
    is_sideways = has_exif and image.getexif().get(ExifTags.Base.Orientation) in SIDEWAYS
    return (image.width, image.height) if is_sideways else (image.height, image.width)


def has_colour(image: Image.Image) -> bool:
    """By content: grey images are often saved as RGB."""
    if Image.getmodebase(image.mode) == "L" and image.mode != "P":
        return False
    pixels = np.asarray(as_seen(image))
    return bool((pixels != pixels[..., :1]).any())


def as_seen(image: Image.Image) -> Image.Image:
    """Upright RGB of 8 bits, with anything transparent on white."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # 16 bits, which `convert` would clip instead of scale.
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def fitted(image: Image.Image, height: int, width: int) -> Image.Image:
    """Cropped about its centre to the right proportions, then scaled."""
    if image.size == (width, height):
        return image
    return ImageOps.fit(image, (width, height), Image.Resampling.BICUBIC)


def read_picture(path: str | Path, shape: Shape) -> NDArray[np.uint8]:
    channels, height, width = shape
    with opened(path) as image:
        # A large JPEG decodes several times faster at a fraction of its size.
        image.draft(None, (2 * max(height, width),) * 2)
        seen = as_seen(image).convert("RGB" if channels == 3 else "L")
        return np.asarray(fitted(seen, height, width)).reshape(height, width, channels)
