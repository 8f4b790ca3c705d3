"""Images in a `.npz` file, read a block at a time so that it may be larger than memory."""

import math
import re
import zipfile
import zlib
from collections.abc import Container, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray
from PIL import Image

from fade_flower.app.data import names
from fade_flower.app.data.cache import digest, stamp
from fade_flower.app.data.pictures import fitted
from fade_flower.app.data.source import ROLES, UNLABELLED, Decoded, Item, Role, Shape
from fade_flower.core.file_names import check_utf8
from fade_flower.core.options.values import MAX_CHANNELS
from fade_flower.errors import FadeError
from fade_flower.federation.data.limits import MAX_IMAGES, MAX_PIXELS

IMAGE_WORDS, LABEL_WORDS = {"x", "images", "data"}, {"y", "labels", "targets"}
BLOCK_BYTES = 2**24
ROUNDING = 0.001
MAX_LABEL_BYTES = 2**30
NAMING = "Name the arrays x_train and y_train, and if you have them x_val, y_val, x_test and y_test"


class Arrays:
    def __init__(self, path: Path, *, unlabelled: bool = False) -> None:
        self.path, self.version = path, digest([stamp(path)])
        self.notes: list[str] = []
        self.items: list[Item] = []
        self._image_keys: list[str] = []
        with self._reading(), zipfile.ZipFile(path) as archive:
            keys = [name.removesuffix(".npy") for name in archive.namelist()]
            images, labels = _by_role(keys, IMAGE_WORDS), _by_role(keys, LABEL_WORDS)
        if "train" not in images or not (unlabelled or images.keys() == labels.keys()):
            raise self._error(f"it holds {', '.join(keys) or 'nothing'}. {NAMING}")
        used = {*images.values(), *(labels[role] for role in labels.keys() & images.keys())}
        if unused := [key for key in keys if key not in used]:
            self.notes.append(f"Skipped {names.listed(unused)} in {path}. {NAMING}")
        self.roles = set(images)
        for role in sorted(images):
            count = self._layout(images[role])[0]
            found = self._labels(labels[role]) if role in labels else [UNLABELLED] * count
            if role == "train" and count == 0:
                raise self._error(f"{images[role]} is empty")
            if len(found) != count:
                raise self._error(f"{images[role]} has {count} images for {len(found)} labels")
            self.notes += names.merges(found, path)
            items = {label: Item(role, label) for label in set(found)}
            self.items += [items[label] for label in found]
            self._image_keys += [images[role]] if count else []

    def _error(self, reason: object) -> FadeError:
        return FadeError(f"data-dir: cannot use {self.path}: {reason}.")

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise self._error(error) from None

    @contextmanager
    def _opened(self, key: str) -> Iterator[tuple[IO[bytes], tuple[int, ...], bool, np.dtype[Any]]]:
        """Yield the array's bytes, and what its header says of them."""
        with self._reading(), zipfile.ZipFile(self.path) as npz, npz.open(f"{key}.npy") as file:
            is_old = npy.read_magic(file) == (1, 0)
            header = (npy.read_array_header_1_0 if is_old else npy.read_array_header_2_0)(file)
            shape, _, dtype = header
            if dtype.kind not in "biufSU":
                raise self._error(f"{key} holds Python objects. Save plain numbers or strings")
            if not shape or shape[0] > MAX_IMAGES:
                raise self._error(f"{key} must be an array of at most {MAX_IMAGES:,} rows")
            yield file, *header

    def _blocks(self, key: str) -> Iterator[NDArray[Any]]:
        with self._opened(key) as (file, shape, column_major, dtype):
            row_bytes = dtype.itemsize * math.prod(shape[1:])
            rows = shape[0] if column_major else max(1, BLOCK_BYTES // max(1, row_bytes))
            for start in range(0, shape[0], rows):
                count = min(rows, shape[0] - start)
                flat = np.frombuffer(file.read(count * row_bytes), dtype)
                yield flat.reshape(count, *shape[1:], order="F" if column_major else "C")

    def _labels(self, key: str) -> list[str]:
        with self._opened(key) as (_, shape, _, dtype):
            if dtype.itemsize * math.prod(shape) > MAX_LABEL_BYTES:
                raise self._error(f"{key} is over {MAX_LABEL_BYTES:,} bytes")
        if shape[0] == 0:
            return []
        labels = np.concatenate(list(self._blocks(key))).reshape(shape[0], -1)
        if labels.shape[1] != 1:
            if not (np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all()):
                raise self._error(f"{key} gives an image several labels, or none")
            if unused := [str(column) for column in np.flatnonzero(~labels.any(axis=0))]:
                self.notes.append(
                    f"{key} in {self.path} has no image of class {names.listed(unused)}"
                )
            labels = labels.argmax(axis=1)
        if labels.dtype.kind in "bf":
            if not (np.isfinite(labels) & (labels == labels.astype(float).round())).all():
                raise self._error(f"{key} holds labels that are not whole numbers")
            labels = labels.astype(np.int64)
        if labels.dtype.kind == "S":
            labels = np.char.decode(labels, "utf-8", "surrogateescape")
        found = [str(label) for label in labels.ravel().astype(str)]
        for label in sorted(set(found)):
            check_utf8(label, f"data-dir: in {key} of {self.path}, the class")
        return found

    def _layout(self, key: str) -> tuple[int, Shape, bool]:
        """Return the number of images, their shape, and whether channels come first."""
        with self._opened(key) as (_, (count, *sides), _, dtype):
            if len(sides) not in (2, 3) or dtype.kind in "SU" or 0 in sides:
                raise self._error(
                    f"{key} has shape {(count, *sides)} and type {dtype}. It must hold numbers, "
                    "as (images, height, width) or (images, height, width, channels)"
                )
        a, b, c = [*sides, 1][:3]
        first = len(sides) == 3 and channels_come_first(a, b, c)
        shape = (a, b, c) if first else (c, a, b)
        if shape[0] > MAX_CHANNELS or math.prod(shape) > MAX_PIXELS:
            raise self._error(
                f"{key} has images of {shape}: "
                f"over {MAX_CHANNELS} channels or {MAX_PIXELS:,} values"
            )
        return count, shape, first

    def natural_shape(self) -> Shape:
        return self._layout(self._image_keys[0])[1]

    def _scale(self, key: str) -> int:
        """Return the factor that brings this array's values to 0..255."""
        ends = np.array([(block.min(), block.max()) for block in self._blocks(key)], dtype=float)
        low, high = ends.min(), ends.max()
        if not (low >= -ROUNDING and high <= 255 + ROUNDING):
            raise self._error(
                f"{key} runs from {low:g} to {high:g}. Pixels must lie in 0..1 or 0..255, "
                "not yet standardised"
            )
        return 255 if high <= 1 + ROUNDING else 1

    def images(self, shape: Shape) -> Iterator[Decoded]:
        for key in self._image_keys:
            _, (channels, _, _), _ = self._layout(key)
            if channels != shape[0] and {channels, shape[0]} != {1, 3}:
                raise self._error(f"{key} has {channels} channels, not {shape[0]}")
            for row, image in enumerate(self._images_in(key)):
                yield Decoded(fitted_array(image, shape), f"{key}[{row}]", int(image.max()))

    def originals(self, rows: Container[int]) -> Iterator[NDArray[np.uint8]]:
        images = (image for key in self._image_keys for image in self._images_in(key))
        return (image for row, image in enumerate(images) if row in rows)

    def _images_in(self, key: str) -> Iterator[NDArray[np.uint8]]:
        _, (channels, height, width), channels_first = self._layout(key)
        scale = self._scale(key)
        for block in self._blocks(key):
            block = np.moveaxis(block, 1, -1) if channels_first else block
            if block.dtype != np.uint8 or scale != 1:
                block = np.rint(block * np.float32(scale)).astype(np.uint8)
            yield from block.reshape(-1, height, width, channels)


def channels_come_first(a: int, b: int, c: int) -> bool:
    """Return whether the first of these three axes is the channels.

    Two equal sides are height and width. Otherwise the shorter end is the channels.
    """
    return a != b and (b == c or a < c)


def _by_role(keys: list[str], words: set[str]) -> dict[Role, str]:
    """Return the key for each role, from names like `x_train`, `train_images` or a bare `x`."""
    found: dict[Role, str] = {}
    for key in keys:
        parts = set(re.split("[-_ ]", key.lower()))
        rest = parts - words
        if rest != parts and len(rest) <= 1 and rest <= ROLES.keys():
            role = ROLES[rest.pop()] if rest else "train"
            if role in found:
                raise ValueError(f"{found[role]} and {key} are both for the {role} set. Keep one")
            found[role] = key
    return found


def fitted_array(image: NDArray[np.uint8], shape: Shape) -> NDArray[np.uint8]:
    channels, height, width = shape
    if image.shape == (height, width, channels):
        return image
    if image.shape[2] == 3 and channels == 1:
        planes = [Image.fromarray(image).convert("L")]
    else:
        planes = [Image.fromarray(image[..., at % image.shape[2]]) for at in range(channels)]
    return np.stack([np.asarray(fitted(plane, height, width)) for plane in planes], axis=-1)
