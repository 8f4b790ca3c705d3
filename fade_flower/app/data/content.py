"""An example's key is a hash of its decoded content. Copies share it, however they are stored."""

import hashlib
import unicodedata
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from fade_flower.app.data.lines import visible

Keys = NDArray[np.uint64]

OPAQUE = 255
WITH_ALPHA = 2, 4


def image_key(pixels: NDArray[np.uint8]) -> bytes:
    """Hash an image of height, width and channels, before it is fitted to a model.

    Opaque alpha, and the equal channels of a grey image, add nothing to its content.
    """
    height, width, channels = pixels.shape
    if channels in WITH_ALPHA and pixels[..., -1].min() == OPAQUE:
        channels -= 1
    planes = [pixels[..., at].tobytes() for at in range(channels)]
    if channels == 3 and planes[0] == planes[1] == planes[2]:
        del planes[1:]
    hasher = hashlib.sha256(b"%dx%d:" % (height, width))
    for plane in planes:
        hasher.update(plane)
    return hasher.digest()[:8]


def text_key(text: str) -> bytes:
    """Hash a text, whatever its spacing, line ends and invisible marks, and its form of accents."""
    plain = " ".join(unicodedata.normalize("NFC", visible(text)).split())
    return hashlib.sha256(plain.encode(errors="surrogatepass")).digest()[:8]


def as_keys(hashes: Iterable[bytes]) -> Keys:
    return np.frombuffer(b"".join(hashes), "<u8")
