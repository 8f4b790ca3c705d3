"""A user's own images, in folders, arrays or a table, decoded once into the cache."""

import hashlib
import json
import logging
import math
import os
import shutil
from collections.abc import Container, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fade_flower.app.data import names, table
from fade_flower.app.data.arrays import Arrays
from fade_flower.app.data.cache import ORIGIN, PIXELS, cached, digest, forget_images, home_of
from fade_flower.app.data.content import Keys, as_keys, image_key
from fade_flower.app.data.image_table import ImageTable
from fade_flower.app.data.loaded import Loaded
from fade_flower.app.data.quality import QualityCheck
from fade_flower.app.data.source import ROLES, UNLABELLED, Listing, Role, Shape, Source
from fade_flower.app.data.tree import LAYOUT, Tree, has_classes, loose_data
from fade_flower.core.data.images import Images
from fade_flower.core.data.samples import Dataset, DataSpec, Samples, Withheld
from fade_flower.core.file_names import check_utf8, legible
from fade_flower.core.options.budgets import size_text
from fade_flower.errors import FadeError, did_you_mean
from fade_flower.federation.settings import Settings

log = logging.getLogger(__name__)

# Larger images, photographs mostly, are scaled down unless `image-size` asks for more.
LARGEST_AUTO_SIDE = 224
ARCHIVES = {".zip", ".tar", ".tgz", ".gz", ".bz2", ".xz", ".zst", ".7z", ".rar"}
# Raise it with any change in decoding, which images in the cache would otherwise escape.
DECODER_VERSION = 3


def dataset_at(path: Path, expected: str) -> str:
    """Return `table` or `folder` for what lies there, since each device may hold either."""
    if not path.is_dir():
        return "table" if path.suffix.lower() in table.SUFFIXES | table.WORKBOOKS else "folder"
    tables = table.tables_in(path)
    if expected == "table":
        return "table" if tables else "folder"
    has_table = "train" in map(table.role_of, tables)
    return "table" if has_table and not has_classes(path) else "folder"


def open_source(
    data_dir: str,
    *,
    by_folder: bool = False,
    unlabelled: bool = False,
    columns: table.Columns | None = None,
) -> Source:
    """Open the user's images.

    With `unlabelled`, images that are in no class count too. With `columns`, it is a table.
    """
    path = Path(data_dir)
    source: Source
    with naming_legibly(data_dir):
        if columns is not None:
            source = ImageTable(path, columns, by_client=by_folder, unlabelled=unlabelled)
        else:
            source = arrays_at(path, unlabelled=unlabelled) or _tree(path, by_folder, unlabelled)
    source.notes = list(map(legible, source.notes))
    return source


@contextmanager
def naming_legibly(data_dir: str) -> Iterator[None]:
    check_utf8(data_dir, "data-dir:")
    try:
        yield
    except FadeError as error:
        error.args = (legible(error),)
        raise


def arrays_at(path: Path, *, unlabelled: bool) -> Arrays | None:
    """Return the .npz file that is meant, or None for a folder of images."""
    if not path.exists():
        raise FadeError(f"data-dir: {path} does not exist.")
    if path.is_file():
        if dataset_at(path, "folder") == "table":
            raise FadeError(f"data-dir: {path} needs dataset = 'table', as it is no .npz file.")
        if path.suffix.lower() != ".npz":
            hint = " Unpack it." if path.suffix.lower() in ARCHIVES else ""
            raise FadeError(
                f"data-dir: {path} is neither a folder of images nor a .npz file.{hint}"
            )
        return Arrays(path, unlabelled=unlabelled)
    visible = [entry for entry in path.iterdir() if entry.name[0] != "."]
    arrays = [entry for entry in visible if entry.suffix.lower() == ".npz"]
    if not arrays or any(entry.is_dir() for entry in visible):
        return None
    if len(arrays) > 1:
        raise FadeError(f"data-dir: {path} holds several .npz files. Name one of them.")
    check_utf8(arrays[0], "data-dir:")
    source = Arrays(arrays[0], unlabelled=unlabelled)
    if beside := sorted(set(loose_data(path)) - {str(source.path)}):
        source.notes.append(f"Skipped the images beside {source.path}: {names.listed(beside)}")
    return source


def unread_tables(path: Path) -> list[str]:
    tables = (each for each in table.tables_in(path) if table.role_of(each) == "train")
    return [f"Skipped {each}. To read it, set dataset = 'table'" for each in tables]


def _tree(path: Path, by_folder: bool, unlabelled: bool) -> Tree:
    unread = unread_tables(path)
    try:
        tree = Tree(path, by_folder=by_folder, unlabelled=unlabelled)
    except FadeError as error:
        raise FadeError("\n".join([str(error), *unread])) from None
    tree.notes += unread
    return tree


def untested_classes(source: Listing, noun: str = "image") -> list[str]:
    """Return notes on the classes that are missing from a set which the user put aside."""
    items, notes = set(source.items), []
    trained = names.agreed({item.label for item in items if item.role == "train"} - {UNLABELLED})
    for role in sorted({item.role for item in items} - {"train"}):
        present = {names.key(item.label) for item in items if item.role == role}
        if absent := [repr(name) for name in trained if names.key(name) not in present]:
            notes.append(f"The {role} set of {source.path} has no {noun} of {names.listed(absent)}")
    return notes


def natural_shape(source: Source) -> Shape:
    def fill(folder: Path) -> None:
        (folder / "shape.json").write_text(json.dumps(source.natural_shape()))

    entry = cached(("shape", source.path), _version(source), fill)
    channels, height, width = json.loads((entry / "shape.json").read_bytes())
    return channels, height, width


def chosen_shape(natural: Shape, settings: Settings) -> Shape:
    channels, *sides = natural
    scale = min(1, LARGEST_AUTO_SIDE / max(sides))
    height, width = settings.image_size or (max(1, round(side * scale)) for side in sides)
    return settings.channels or channels, height, width


def read_spec(source: Source, settings: Settings) -> DataSpec:
    if isinstance(source, Loaded):
        return source.spec(chosen_shape(natural_shape(source), settings))
    trained = {item.label for item in source.items if item.role == "train"}
    if not settings.task.reads_labels:
        classes = names.agreed_classes(trained - {UNLABELLED} or trained, source.path)
        return DataSpec(chosen_shape(natural_shape(source), settings), classes)
    classes = names.agreed_classes(trained, source.path)
    if isinstance(source, ImageTable):
        if len(classes) < 2:
            raise FadeError(f"label-column: {source.path} has only the class {classes[0]!r}.")
    elif all(names.key(name) in ROLES for name in classes):
        raise FadeError(f"data-dir: {source.path / classes[0]} has no folders of classes. {LAYOUT}")
    if len(classes) < 2:
        raise FadeError(
            f"data-dir: {source.path} has only the class {classes[0]!r}. "
            "Name the folder that holds a folder for each class."
        )
    return DataSpec(chosen_shape(natural_shape(source), settings), classes)


def load_own(
    source: Source,
    spec: DataSpec,
    *,
    unlabelled: bool = False,
    withheld: Withheld | None = None,
    is_only_copy: bool = False,
) -> Dataset:
    """Load the user's images, decoding them into the cache if need be.

    With `unlabelled`, an image of no known class gets the number after the last class's.

    What decoding has to say is added to the source's notes. Withheld images are black.
    With `is_only_copy`, the cache keeps these images in no other size.
    """
    labels = label_numbers(source, spec.classes, unlabelled=unlabelled)
    channels, height, width = spec.shape
    shape, left_out = (len(labels), height, width, channels), list[int]()
    name: tuple[object, ...] = source.path, spec.shape
    if withheld:
        blank = Images.of(np.broadcast_to(np.uint8(0), shape), labels)
        left_out = withheld(by_role(source, spec, blank, "", _keys(source))).tolist()
        name += (digest(left_out),)
    if withheld or (is_only_copy and not home_of(name).exists()):
        forget_images(source.path, but=home_of(name))
    entry = cached(name, _version(source), partial(_decode, source, spec, set(left_out)))
    source.notes += json.loads((entry / "notes.json").read_bytes())
    images = Images.of(np.memmap(entry / PIXELS, np.uint8, "r", shape=shape), labels)
    return by_role(source, spec, images, (entry / "sha256").read_text(), _keys(source))


def _version(source: Source) -> str:
    return digest([DECODER_VERSION, source.version])


def keys_of(source: Source, rows: Container[int]) -> Keys:
    return as_keys(map(image_key, source.originals(rows)))


def _keys(source: Source) -> Keys:
    """Return every image's key. They are cached apart, since no image-size changes them."""

    def fill(folder: Path) -> None:
        keys_of(source, range(len(source.items))).tofile(folder / "keys")

    return as_keys([(cached(("keys", source.path), _version(source), fill) / "keys").read_bytes()])


def by_role(
    source: Listing, spec: DataSpec, everything: Samples, content: str, keys: Keys
) -> Dataset:
    """Return a dataset, given a sample and a key for each item and a digest of their `content`."""
    roles = np.array([item.role for item in source.items])

    def having(role: Role) -> Samples:
        return everything[np.flatnonzero(roles == role)]

    clients = [item.client for item in source.items if item.role == "train"]
    in_order = sorted(set(clients), key=lambda name: (names.natural(name), name))
    number = {name: place for place, name in enumerate(in_order)}
    owners, labels = np.array([number[name] for name in clients], np.int64), everything.labels
    return Dataset(
        spec,
        having("train"),
        having("test") if "test" in source.roles else None,
        having("validation") if "validation" in source.roles else None,
        owners=owners,
        clients=tuple(in_order),
        row_owners=np.array([number.get(item.client, -1) for item in source.items]),
        fingerprint=digest([content, labels.tobytes(), roles.tobytes(), owners.tobytes()]),
        keys=keys,
    )


def label_numbers(
    source: Listing, classes: tuple[str, ...], *, unlabelled: bool = False, noun: str = "image"
) -> NDArray[np.int64]:
    known = {names.key(name): number for number, name in enumerate(classes)}
    number = {}
    for label in sorted({item.label for item in source.items}):
        if names.key(label) not in known and not unlabelled:
            row = source.first_rows[label] if isinstance(source, table.LabelledRows) else None
            raise FadeError(
                f"data-dir: {row.table if row else source.path} has {noun}s of the class {label!r}"
                f"{f' from line {row.line} on' if row else ''}, which the run does "
                f"not train on.{did_you_mean(label, classes)}"
            )
        number[label] = known.get(names.key(label), len(classes))
    return np.array([number[item.label] for item in source.items])


def _decode(source: Source, spec: DataSpec, left_out: Container[int], folder: Path) -> None:
    needed, free = len(source.items) * math.prod(spec.shape), shutil.disk_usage(folder).free
    if needed > free:
        raise FadeError(
            f"data-dir: decoded, the images need {size_text(needed)}, but the cache at {folder} "
            f"has {size_text(free)} free. Lower image-size, or set XDG_CACHE_HOME to a larger disk."
        )
    log.info("Decoding %s images into the cache, once", f"{len(source.items):,}")
    hasher, quality = hashlib.sha256(), QualityCheck(source.path)
    (folder / ORIGIN).write_bytes(os.fsencode(source.path))
    with (folder / PIXELS).open("wb") as file:
        images = zip(source.images(spec.shape), source.items, strict=True)
        for row, (image, item) in enumerate(images):
            hasher.update(raw := image.pixels.tobytes())
            file.write(bytes(len(raw)) if row in left_out else raw)
            quality.add(image, item.role)
    (folder / "notes.json").write_text(json.dumps(quality.notes()))
    (folder / "sha256").write_text(hasher.hexdigest())
