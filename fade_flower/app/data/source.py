"""What a user's own images look like to the rest of the package, be they files or arrays.

`tree.py` and `arrays.py` each have a `Source`, and `open_source` in `own.py` chooses one.
"""

from collections.abc import Container, Iterator
from pathlib import Path
from typing import Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

Role = Literal["train", "validation", "test"]
ROLES: dict[str, Role] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
UNLABELLED = "unlabelled"
"""The label of an image that has none, where a run accepts such images."""
Shape = tuple[int, ...]
ANY_SHAPE = (1, 1, 1)
"""What a device says of samples whose shape the run alone decides."""


class Item(NamedTuple):
    role: Role
    label: str
    client: str = ""


class Decoded(NamedTuple):
    pixels: NDArray[np.uint8]
    """Fitted to a shape: height, width, channel."""
    name: str
    """The user can find the image by this name."""
    brightest: int
    """This is the highest value before the image was fitted."""
    has_16_bits: bool = False
    has_frames: bool = False


class Listing(Protocol):
    """Lists labelled samples of any kind, before they are read."""

    path: Path
    items: list[Item]
    roles: set[Role]
    """These are the sets that the user set aside, even if they hold no image."""
    version: str
    """Changes when any file does."""
    notes: list[str]
    """What the user should know about how it was read."""


class Source(Listing, Protocol):
    def natural_shape(self) -> Shape:
        """Return the channels, height and width of a typical image."""

    def images(self, shape: Shape) -> Iterator[Decoded]:
        """Yield an image for each item."""

    def originals(self, rows: Container[int]) -> Iterator[NDArray[np.uint8]]:
        """Yield the images of these items in order, each at its own size."""
