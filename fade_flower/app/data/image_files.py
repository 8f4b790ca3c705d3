"""The half of a source that reads image files, whether folders or a table listed them."""

from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress
from statistics import median_low

import numpy as np
import torch
from numpy.typing import NDArray

from fade_flower.app.data import names, pictures
from fade_flower.app.data.cache import digest, stamp
from fade_flower.app.data.source import Decoded, Shape
from fade_flower.errors import FadeError

MOST_UNREADABLE_NAMED = 100


class ImageFiles:
    files: list[str]
    """One for each item."""
    version: str
    _decoder = pictures.STANDARD

    def use_decoder(self, decoder: str) -> None:
        if decoder != self._decoder:
            self._decoder, self.version = decoder, digest([self.version, decoder])

    def _stamps(self) -> Iterator[object]:
        return map(_stamp, self.files)

    def natural_shape(self) -> Shape:
        sizes, is_colour = [], False
        for file in self.files:
            with self._naming_all_unreadable(), pictures.opened(file) as image:
                sizes.append(pictures.upright_size(image))
                is_colour = is_colour or pictures.has_colour(image)
        height, width = map(median_low, zip(*sizes, strict=True))
        return 3 if is_colour else 1, height, width

    def images(self, shape: Shape) -> Iterator[Decoded]:
        check_channels(shape)
        results = pictures.decoded_together(
            self.files, shape, self._decoder, torch.get_num_threads()
        )
        with self._naming_all_unreadable():
            yield from (each.result() for each in results)

    def originals(self, rows: Container[int]) -> Iterator[NDArray[np.uint8]]:
        with self._naming_all_unreadable():
            yield from (original(file) for row, file in enumerate(self.files) if row in rows)

    @contextmanager
    def _naming_all_unreadable(self) -> Iterator[None]:
        """Name all unreadable files if the block meets one.

        After one failure every file is tried, so that they can all be mended at once.
        """
        try:
            yield
        except pictures.Unreadable as first:
            problems = {first.problem}
            for file in self.files:
                try:
                    pictures.decoded(file, (1, 1, 1))
                except pictures.Unreadable as error:
                    problems.add(error.problem)
            if len(problems) == 1:
                raise
            lines = names.listed(
                [f"\n  {each}" for each in sorted(problems)], MOST_UNREADABLE_NAMED, ""
            )
            raise FadeError(
                f"Cannot read {len(problems):,} images. Convert or remove them:{lines}"
            ) from None


def check_channels(shape: Shape) -> None:
    if shape[0] not in (1, 3):
        raise FadeError(f"channels: image files have 1 or 3, not {shape[0]}. Use a .npz file.")


def original(file: pictures.File) -> NDArray[np.uint8]:
    with pictures.opened(file) as image:
        return np.asarray(pictures.as_seen(image))


def _stamp(file: str) -> object:
    with suppress(OSError):  # A broken link is named later, with the other unreadable images.
        return stamp(file)
    return file
