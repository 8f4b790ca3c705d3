"""Reading one image file as a person sees it, and fitting it to the model's shape."""

import errno
import io
import re
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError
from PIL.PngImagePlugin import PngImageFile

from fade_flower.app.data.source import Decoded, Shape
from fade_flower.core.file_names import legible
from fade_flower.errors import FadeError
from fade_flower.federation.data.limits import MAX_PIXELS

SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"),
    *(".ppm", ".pgm", ".pbm"),
    # Photographs that Pillow cannot read. Better to be told so than to lose them in silence.
    *(".heic", ".heif"),
}
# Judged by content, not by suffix. Pillow's other formats include ones that run programs.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
SIDEWAYS = (5, 6, 7, 8)
WHITE_IS_ZERO = 0
STANDARD = "standard"
"""The decoder that mends what Pillow gets wrong."""
# Pillow's raw modes of 16 bits a channel. It opens such a colour image as plain RGB.
SIXTEEN_BITS = re.compile(";16[BLN]")
# A thread may hold a whole photograph.
MOST_THREADS, FILES_A_THREAD = 8, 32
# Smaller images spend their time in Python, where threads only hinder each other.
LEAST_SIDE_FOR_THREADS = 64


class InMemory(NamedTuple):
    """Holds an image file that is a cell of a dataset."""

    name: str
    content: bytes

    def __str__(self) -> str:
        return self.name


File = str | Path | InMemory


class Unreadable(FadeError):
    def __init__(self, path: File, cause: Exception) -> None:
        self.reason = {
            UnidentifiedImageError: "no known format",
            MemoryError: "it is too large for the memory that is free",
        }.get(type(cause), str(cause) or type(cause).__name__)
        self.problem = legible(f"{path}: {self.reason}")
        code = cause.errno if isinstance(cause, OSError) else None
        self.may_pass = isinstance(cause, MemoryError) or code not in (None, errno.EINVAL)
        """The fault is the machine's, and not that of the file's content."""
        super().__init__(f"Cannot read the image {self.problem}. Convert or remove it.")


@contextmanager
def opened(path: File, decoder: str = STANDARD) -> Iterator[ImageFile.ImageFile]:
    try:
        with (
            # Pillow warns about odd metadata, and about sizes that are refused below.
            warnings.catch_warnings(action="ignore"),
            # Given a name, Pillow maps an uncompressed TIFF, and scrambles one that lies sideways.
            io.BytesIO(path.content)
            if isinstance(path, InMemory)
            else Path(path).open("rb") as file,
            Image.open(
                file if decoder == STANDARD or isinstance(path, InMemory) else path, formats=FORMATS
            ) as image,
        ):
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(f"it has over {MAX_PIXELS:,} pixels")
            if image.mode == "F":
                raise ValueError("its pixels are floats of unknown range")
            yield image
    except Exception as error:  # Pillow's decoders raise many kinds.
        raise Unreadable(path, error) from None


def upright_size(image: Image.Image) -> tuple[int, int]:
    """Return the height and width, from the header alone."""
    has_exif = "exif" in image.info
    is_sideways = has_exif and image.getexif().get(ExifTags.Base.Orientation) in SIDEWAYS
    return (image.width, image.height) if is_sideways else (image.height, image.width)


def has_colour(image: Image.Image) -> bool:
    """Return whether the image has colour, by its content: grey images are often saved as RGB."""
    if Image.getmodebase(image.mode) == "L" and image.mode != "P":
        return False
    pixels = np.asarray(as_seen(image))
    return bool((pixels != pixels[..., :1]).any())


def as_seen(image: Image.Image, decoder: str = STANDARD) -> Image.Image:
    """Return a file that was just opened as upright RGB of 8 bits, on white where transparent."""
    alpha = _alpha_by_colour(image) if decoder == STANDARD else None
    if image.mode.startswith("I"):
        image = _in_8_bits(image, decoder)
    if alpha is not None:
        image = image.convert("RGBA")
        image.putalpha(alpha)
    ImageOps.exif_transpose(image, in_place=True)  # A copy of a photograph takes 50 MB.
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _in_8_bits(image: Image.Image, decoder: str) -> Image.Image:
    """Scale a grey image of 16 bits, which Pillow would clip."""
    values, tags = np.asarray(image), getattr(image, "tag_v2", {})
    if values.min() < 0 or values.max() >= 2**16:
        raise ValueError(f"its pixels run from {values.min()} to {values.max()}, not 0..65535")
    # Pillow leaves a TIFF's 12 bits unscaled, and heeds WhiteIsZero only up to 8 bits.
    bits = 12 if tags.get(ExifTags.Base.BitsPerSample) == (12,) else 16
    is_inverted = tags.get(ExifTags.Base.PhotometricInterpretation) == WHITE_IS_ZERO
    scaled = (values >> (bits - 8)).astype(np.uint8)
    result = Image.fromarray(255 - scaled if is_inverted and decoder == STANDARD else scaled)
    result.info = {key: value for key, value in image.info.items() if key != "transparency"}
    return result


def _alpha_by_colour(image: Image.Image) -> Image.Image | None:
    """Return the alpha of a PNG that names one colour as transparent, unless it has 8 bits.

    Pillow would compare that colour with pixels that it has already scaled to 8 bits.
    """
    if not isinstance(image, PngImageFile) or "transparency" not in image.info:
        return None
    colour, [tile] = image.info["transparency"], image.tile
    match tile.args:
        case "1":
            is_clear = np.asarray(image) == bool(colour)
        case "L;2" | "L;4":
            # The lowest bits are the same whether or not this Pillow has scaled the colour.
            highest = 2 ** int(tile.args[-1]) - 1
            is_clear = np.asarray(image) & highest == colour & highest
        case "I;16B":
            is_clear = np.asarray(image) == colour
        case "RGB;16B":
            assert image.fp is not None
            image.fp.seek(0)
            low = PngImageFile(image.fp)
            low.tile = [tile._replace(args="RGB;16L")]  # Takes the other byte of each value.
            values = np.asarray(low) | np.asarray(image).astype(np.uint16) << 8
            is_clear = (values == colour).all(axis=-1)
        case _:
            return None
    del image.info["transparency"]
    return Image.fromarray(~is_clear).convert("L")


def fitted(image: Image.Image, height: int, width: int) -> Image.Image:
    """Crop the image about its centre to the right proportions, and then scale it."""
    if image.size == (width, height):
        return image
    return ImageOps.fit(image, (width, height), Image.Resampling.BICUBIC)


def steps_in_words(shape: Shape, decoder: str) -> list[str]:
    """Say what `decoded` does, so that others can do the same."""
    channels, height, width = shape
    fit = (
        f"Crop about the centre and scale to width {width} and height {height}, "
        "as Pillow's ImageOps.fit does with bicubic resampling."
    )
    if channels not in (1, 3):
        return ["Take each channel as a grey image of 8 bits.", fit]
    inverted, named = "Invert a TIFF in which zero is white", "a colour that the file names"
    if decoder != STANDARD:
        inverted, named = f"{inverted}, unless it has 16 bits", f"{named} in 8 bits"
    return [
        "Read the first frame. Decode a JPEG at the smallest of 1/8, 1/4, 1/2 and full size that "
        f"leaves both sides at least {_least_decoded_side(shape)} pixels (Pillow's Image.draft).",
        f"Of 12 or 16 bits, keep the highest 8. {inverted}.",
        "Turn the image upright by its EXIF orientation (Pillow's ImageOps.exif_transpose).",
        f"Lay it on white where it is transparent, by its alpha or by {named}.",
        "Convert it to RGB" + (", and that to grey (Pillow's mode L)." if channels == 1 else "."),
        fit,
    ]


def _least_decoded_side(shape: Shape) -> int:
    """Return the least side to which a file may be decoded.

    A large JPEG decodes several times faster at a fraction of its size.
    """
    return 2 * max(shape[1:])


def oddities(image: ImageFile.ImageFile) -> tuple[bool, bool]:
    """Return whether a file that was just opened has 16 bits, and whether it has several frames."""
    has_16_bits = image.mode.startswith("I") or bool(SIXTEEN_BITS.search(str(image.tile)))
    # The further frames of a camera's JPEG are previews and depth maps.
    return has_16_bits, image.format != "MPO" and getattr(image, "is_animated", False)


def decoded(path: File, shape: Shape, decoder: str = STANDARD) -> Decoded:
    channels, height, width = shape
    with opened(path, decoder) as image:
        has_16_bits, has_frames = oddities(image)
        image.draft(None, (_least_decoded_side(shape),) * 2)
        seen = as_seen(image, decoder)
        brightest = int(np.max(seen.getextrema()))
        pixels = np.asarray(fitted(seen.convert("RGB" if channels == 3 else "L"), height, width))
    name = legible(str(path))
    return Decoded(
        pixels.reshape(height, width, channels), name, brightest, has_16_bits, has_frames
    )


def decoded_together(
    paths: Sequence[File], shape: Shape, decoder: str, threads: int
) -> Iterator[Future[Decoded]]:
    """Yield each file's finished result in order. Pillow's decoders let other threads run."""
    threads = min(threads, MOST_THREADS) if max(shape[1:]) >= LEAST_SIDE_FOR_THREADS else 1
    with ThreadPoolExecutor(threads) as pool:
        for first in range(0, len(paths), count := FILES_A_THREAD * threads):
            some = paths[first : first + count]
            with warnings.catch_warnings():  # Threads restore the filters in any order.
                wait(results := [pool.submit(decoded, path, shape, decoder) for path in some])
            yield from results
