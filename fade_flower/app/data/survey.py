"""The first look at a file that has arrived on a device: is it whole, and what does it show?"""

import io
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from fade_flower.app.data import pictures
from fade_flower.app.data.content import planes_key
from fade_flower.app.data.quality import NEARLY_BLACK, RESCALE

START_OF_SCAN, END_OF_IMAGE, PIECE = b"\xda", b"\xff\xd9", 2**16
# What libjpeg paints where a file's data has run out.
FILLER = (128, 128, 128)
CUT_SHORT = "it is cut short"


class Facts(NamedTuple):
    """Holds the facts about an image that are true whatever size a run gives it."""

    key: int = 0
    height: int = 0
    width: int = 0
    is_colour: bool = False
    brightest: int = 0
    has_16_bits: bool = False
    has_frames: bool = False


def surveyed(file: str) -> Facts:
    """Decode all of the image. Raises Unreadable also for damage that Pillow passes over."""
    with pictures.opened(file) as image:
        if is_jpeg := image.format in ("JPEG", "MPO"):
            end = _end_of_jpeg(file)
        else:
            image.verify()  # Decoding alone ignores a PNG's checksums.
    with pictures.opened(file) as image:
        size, oddities = pictures.upright_size(image), pictures.oddities(image)
        if is_jpeg and image.getpixel((-1, -1)) in (FILLER, FILLER[0]):
            _check_filled(file, end)
        seen = pictures.as_seen(image)
        planes = (seen.getchannel(band).tobytes() for band in "RGB")
        key, is_grey = planes_key(seen.height, seen.width, planes)
        brightest = int(np.max(seen.getextrema()))
        facts = Facts(
            int.from_bytes(key, "little", signed=True), *size, not is_grey, brightest, *oddities
        )
        if facts.has_16_bits and brightest <= NEARLY_BLACK:
            raise ValueError(f"its 16 bits are nearly black. {RESCALE}")
    return facts


def _end_of_jpeg(file: str) -> int:
    """Return where the image ends. A file that was given its size beforehand ends in zeros.

    The header is skipped, since it may hold a whole preview. A video may follow the image.
    """
    with Path(file).open("rb") as stream:
        stream.seek(2)
        while byte := stream.read(1):
            if byte != b"\xff" or (kind := stream.peek(1)[:1]) in (b"\xff", b"\0"):
                continue
            length = int.from_bytes(stream.read(3)[1:])
            stream.seek(max(0, length - 2), io.SEEK_CUR)
            if kind == START_OF_SCAN:
                break
        carried = b""
        while piece := stream.read(PIECE):
            if (at := (carried + piece).find(END_OF_IMAGE)) >= 0:
                return stream.tell() - len(piece) - len(carried) + at
            carried = piece[-1:]
    raise ValueError(CUT_SHORT)


def _check_filled(file: str, end: int) -> None:
    """Tell an image that ends in grey from one that was closed early: more data changes that."""
    with Path(file).open("rb") as stream:
        content = stream.read(end)

    def small(more: bytes) -> bytes:
        with Image.open(io.BytesIO(content + more + END_OF_IMAGE), formats=["JPEG"]) as image:
            image.draft(None, (1, 1))
            return image.tobytes()

    if small(b"") != small(bytes(range(255))):
        raise ValueError(CUT_SHORT)
