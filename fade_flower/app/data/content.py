"""An example's key is a hash of its decoded content. Copies share it, however they are stored."""

import hashlib
import unicodedata
from collections.abc import Iterable, Iterator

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
    return planes_key(height, width, (pixels[..., at].tobytes() for at in range(channels)))[0]


def planes_key(height: int, width: int, planes: Iterator[bytes]) -> tuple[bytes, bool]:
    """Return the key, and whether the image has three equal planes. It holds two at a time."""
    hasher = hashlib.sha256(b"%dx%d:" % (height, width))
    hasher.update(first := next(planes))
    of_first, are_equal = hasher.digest(), []
    for plane in planes:
        hasher.update(plane)
        are_equal.append(plane == first)
    is_grey = are_equal == [True, True]
    return (of_first if is_grey else hasher.digest())[:8], is_grey


def text_key(text: str) -> bytes:
    """Hash a text, whatever its spacing, line ends and invisible marks, and its form of accents."""
    plain = " ".join(unicodedata.normalize("NFC", visible(text)).split())
    return hashlib.sha256(plain.encode(errors="surrogatepass")).digest()[:8]


def as_keys(hashes: Iterable[bytes]) -> Keys:
    return np.frombuffer(b"".join(hashes), "<u8")
