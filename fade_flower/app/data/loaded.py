"""`dataset = "module:function"` and `hf:NAME`: examples that code gives, as a source."""

import hashlib
from collections.abc import Container, Iterator, Mapping
from pathlib import Path
from statistics import median_low
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fade_flower.app.data import names, pictures
from fade_flower.app.data.arrays import fitted_array
from fade_flower.app.data.cache import SCANS
from fade_flower.app.data.examples import Content, Part, digest_of, parts_of
from fade_flower.app.data.image_files import original
from fade_flower.app.data.source import Decoded, Item, Role, Shape
from fade_flower.app.data.table import Columns
from fade_flower.core.data.samples import DataSpec
from fade_flower.errors import FadeError
from fade_flower.federation.data.limits import MAX_CLASSES
from fade_flower.federation.settings import Settings

HIDDEN_LABEL = -1


class Scan(NamedTuple):
    parts: Mapping[Role, Part]
    items: list[Item]
    classes: tuple[str, ...]
    version: str
    """This is a digest of the content, since nothing else tells whether a function gives what it
    gave before."""
    notes: list[str]


def scan_of(settings: Settings) -> Scan:
    """Read every example, once for a run in this process."""
    is_text = settings.modality == "text"
    content = settings.text_column if is_text else settings.file_column
    columns = Columns(content, settings.label_column, settings.client_column)
    if (key := (settings.data_place, columns, is_text)) not in SCANS:
        SCANS.clear()
        SCANS[key] = _scan(settings.dataset, settings.dataset_options, columns, is_text)
    scan: Scan = SCANS[key]
    return scan


def _scan(name: str, options: str, columns: Columns, is_text: bool) -> Scan:
    notes, hasher = list[str](), hashlib.sha256()
    parts, rows = parts_of(name, options, columns, notes), []
    for role, part in list(parts.items()):
        part.check_steady()
        own = []
        for content, label, client in part.examples():
            if isinstance(content, str) != is_text:
                raise FadeError(
                    f"dataset: {part.name} holds no texts, which the model needs."
                    if is_text
                    else f"dataset: {part.name} holds text, not images. Choose a model for text, "
                    "or give the images themselves in place of their files' names."
                )
            hasher.update(digest_of(content))
            own.append((role, label, client))
        if role != "train" and {label for _, label, _ in own} == {HIDDEN_LABEL}:
            notes.append(f"Skipped {parts.pop(role).name}, since all its labels are -1")
        else:
            rows += own
    for part in parts.values():
        if part.classes and parts["train"].classes and [*part.classes] != [*parts["train"].classes]:
            raise FadeError(
                f"dataset: {part.name} has other classes than the training set, so its labels "
                "mean other things. Give all sets the same classes, or give the labels as names."
            )
    named = _class_names({label for _, label, _ in rows}, parts["train"])
    shared = {row: Item(row[0], named[row[1]], row[2]) for row in set(rows)}
    hasher.update(ascii([rows, named]).encode())
    items, classes = [shared[row] for row in rows], tuple(named.values())
    if any(isinstance(label, str) for label in named):
        notes += names.merges(classes, name)
        classes = names.agreed_classes((i.label for i in items if i.role == "train"), name)
    if len({item.label for item in items if item.role == "train"}) < 2:
        raise FadeError(f"dataset: {parts['train'].name} has only one class.")
    return Scan(parts, items, classes, hasher.hexdigest()[:20], notes)


def _class_names(labels: set[int | str], train: Part) -> dict[int | str, str]:
    """Return the name of each label's class.

    Numbers keep their places, so that the model's output 3 is the user's label 3.
    """
    numbers = [label for label in labels if isinstance(label, int)]
    if len(numbers) < len(labels):
        return {label: str(label) for label in sorted(labels, key=str)}
    if min(numbers) < 0 or max(numbers) >= MAX_CLASSES:
        raise FadeError(
            f"dataset: its labels run from {min(numbers)} to {max(numbers)}. Number them from 0, "
            f"below {MAX_CLASSES:,}, or give them as names."
        )
    given = [str(each) for each in train.classes]
    are_usable = max(numbers) < len(given) == len(set(map(names.key, given))) <= MAX_CLASSES
    return dict(enumerate(given if are_usable else map(str, range(max(numbers) + 1))))


class Loaded:
    def __init__(self, settings: Settings) -> None:
        scan = scan_of(settings)
        self.path, self.version = Path(settings.data_place), scan.version
        self.classes, self.roles, self.notes = scan.classes, set(scan.parts), list(scan.notes)
        self.items, self._parts = scan.items, scan.parts
        if not settings.reads_clients:
            self.items = [Item(role, label) for role, label, _ in scan.items]
        elif not all(item.client for item in self.items if item.role == "train"):
            raise FadeError(f"client-column: name the column of {self.path} that has the clients.")

    def spec(self, shape: Shape) -> DataSpec:
        return DataSpec(shape, self.classes, version=self.version)

    def check(self, spec: DataSpec) -> None:
        """Refuse to train a node on other examples than the server has, and tests on."""
        if spec.version not in ("", self.version):
            raise FadeError(
                f"dataset: {self.path} gives other examples or labels in each process. Sort its "
                "files and sets, and give a seed to any random generator of its own."
            )

    def contents(self) -> Iterator[Content]:
        return (each.content for part in self._parts.values() for each in part.examples())


class LoadedImages(Loaded):
    def natural_shape(self) -> Shape:
        channels, heights, widths = zip(*map(_shape_of, self.contents()), strict=True)
        return max(channels), median_low(heights), median_low(widths)

    def images(self, shape: Shape) -> Iterator[Decoded]:
        for row, image in enumerate(self.contents()):
            channels = image.shape[2] if isinstance(image, np.ndarray) else 3
            if channels != shape[0] and {channels, shape[0]} != {1, 3}:
                raise FadeError(
                    f"channels: {self.path} has images with {channels}, not {shape[0]}."
                )
            if isinstance(image, np.ndarray):
                yield Decoded(fitted_array(image, shape), f"image {row}", int(image.max()))
            else:
                yield pictures.decoded(image, shape)

    def originals(self, rows: Container[int]) -> Iterator[NDArray[np.uint8]]:
        chosen = (image for row, image in enumerate(self.contents()) if row in rows)
        return (image if isinstance(image, np.ndarray) else original(image) for image in chosen)


def _shape_of(image: Content) -> Shape:
    if isinstance(image, np.ndarray):
        return image.shape[2], *image.shape[:2]
    with pictures.opened(image) as opened:
        size = pictures.upright_size(opened)
        return 3 if pictures.has_colour(opened) else 1, *size
