"""Reading one image file as a person sees it, and fitting it to the model's shape."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError

from fade_flower.data.source import Decoded, Shape
from fade_flower.errors import FadeError
from fade_flower.file_names import legible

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
# Pillow's raw modes of 16 bits a channel. It opens such a colour image as plain RGB.
SIXTEEN_BITS = re.compile(";16[BLN]")


class Unreadable(FadeError):
    def __init__(self, path: str | Path, cause: Exception) -> None:
        reason = {
            UnidentifiedImageError: "no known format",
            MemoryError: "it is too large for the memory that is free",
        }.get(type(cause), str(cause) or type(cause).__name__)
        self.problem = legible(f"{path}: {reason}")
        super().__init__(f"Cannot read the image {self.problem}. Convert or remove it.")


@contextmanager
def opened(path: str | Path) -> Iterator[ImageFile.ImageFile]:
    try:
        # Pillow warns about odd metadata, and about sizes that are refused below.
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(f"it has over {MAX_PIXELS:,} pixels")
            if image.mode == "F":
                raise ValueError("its pixels are floats of unknown range")
            yield image
    except Exception as error:  # Pillow's decoders raise many kinds.
        raise Unreadable(path, error) from None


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
    # A TIFF can say that it has 12 bits, and Pillow leaves those unscaled.
    bits = 12 if getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample) == (12,) else 16
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # 16 bits, which `convert` would clip instead of scale.
        values = np.asarray(image)
        if values.min() < 0 or values.max() >= 2**16:
            raise ValueError(f"its pixels run from {values.min()} to {values.max()}, not 0..65535")
        image = Image.fromarray((values >> (bits - 8)).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def fitted(image: Image.Image, height: int, width: int) -> Image.Image:
    """Cropped about its centre to the right proportions, then scaled."""
    if image.size == (width, height):
        return image
    return ImageOps.fit(image, (width, height), Image.Resampling.BICUBIC)


def decoded(path: str | Path, shape: Shape) -> Decoded:
    channels, height, width = shape
    with opened(path) as image:
        has_16_bits = image.mode.startswith("I") or bool(SIXTEEN_BITS.search(str(image.tile)))
        # The further frames of a camera's JPEG are previews and depth maps.
        has_frames = image.format != "MPO" and getattr(image, "is_animated", False)
        # A large JPEG decodes several times faster at a fraction of its size.
        image.draft(None, (2 * max(height, width),) * 2)
        seen = as_seen(image)
        brightest = int(np.max(seen.getextrema()))
        pixels = np.asarray(fitted(seen.convert("RGB" if channels == 3 else "L"), height, width))
    name = legible(path)
    return Decoded(
        pixels.reshape(height, width, channels), name, brightest, has_16_bits, has_frames
    )
