"""The examples of a torch Dataset or of a Hugging Face dataset, one at a time."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch.utils.data import Subset

from fade_flower.app.data import pictures
from fade_flower.app.data.arrays import channels_come_first
from fade_flower.app.data.source import ROLES, Role
from fade_flower.app.data.table import Columns
from fade_flower.core.data.datasets import TO_MODEL, checked_pixels, length_of
from fade_flower.core.options import values
from fade_flower.core.options.own_code import import_own, with_place
from fade_flower.core.seeds import seeded_libraries
from fade_flower.errors import FadeError, missing_extra, unknown_choice
from fade_flower.federation.data.limits import MAX_IMAGES

Content = NDArray[np.uint8] | pictures.InMemory | str
"""Pixels as height, width and channel, an image file, or a text."""
USUAL_CONTENT = ("image", "img", "pixel_values", "text", "sentence")
USUAL_LABEL = ("label", "labels", "target")
TRIED_TWICE = 20


class Example(NamedTuple):
    content: Content
    label: int | str
    client: str


def parts_of(name: str, options: str, columns: Columns, notes: list[str]) -> dict[Role, "Part"]:
    """Call the function or the library that `dataset` names."""
    load, keywords = _loader(name), values.options(options)
    try:
        with seeded_libraries(0):  # So that every node gets the same `random_split`.
            found = load(**keywords)
    except Exception as error:
        reason = with_place(error, name.partition(":")[0])
        raise FadeError(f"dataset: {name} cannot be loaded: {reason}") from None
    if not isinstance(found, Mapping):
        if isinstance(found, tuple | list) and len(found) < 4:
            raise FadeError(f"dataset: {name} must return a dict, as in {{'train': a, 'test': b}}.")
        found = {"train": found}
    parts: dict[Role, Part] = {}
    for key, dataset in found.items():
        if (role := ROLES.get(str(key).strip().lower())) is None:
            notes.append(f"Skipped {key!r} of {name}, as it is not train, validation or test")
        elif role in parts:
            raise FadeError(f"dataset: {name} has two {role} sets. Keep one.")
        else:
            parts[role] = Part(f"{name}[{key!r}]", dataset, columns)
    if "train" not in parts:
        raise FadeError(f"dataset: {name} has no 'train' among {list(found)}.")
    return dict(sorted(parts.items()))


def _loader(name: str) -> Callable[..., object]:
    if not name.startswith("hf:"):
        return import_own("dataset", name, "function")
    if find_spec("datasets") is None:
        raise missing_extra(f"dataset: {name}", "datasets")
    if Path(name[3:]).is_absolute() and not Path(name[3:]).is_dir():
        raise FadeError(f"dataset: {name[3:]} is no folder. Name the one that holds the files.")
    import datasets

    if any(Path(name[3:], file).exists() for file in ("dataset_dict.json", "state.json")):
        return partial(datasets.load_from_disk, name[3:])
    return partial(datasets.load_dataset, name[3:])


class Part:
    """Reads one of the sets.

    Its items are tuples of content, label and perhaps client, or dicts.
    """

    def __init__(self, name: str, dataset: Any, columns: Columns) -> None:
        if length_of(dataset) > MAX_IMAGES:
            raise FadeError(f"dataset: {name} has over {MAX_IMAGES:,} examples.")
        self.name, self._columns = name, columns
        features = getattr(dataset, "features", None) if hasattr(dataset, "cast_column") else None
        kinds = {key: type(kind).__name__ for key, kind in (features or {}).items()}
        self._usual_content = (*USUAL_CONTENT, *_only(kinds, "Image"))
        self._usual_label = (*USUAL_LABEL, *_only(kinds, "ClassLabel"))
        self._is_table = bool(features) and dataset.format["type"] is None
        if features and self._is_table:
            for key in (key for key, kind in kinds.items() if kind == "Image"):
                # We decode the files ourselves, to the pixels that `fade predict` gets.
                dataset = dataset.cast_column(key, type(features[key])(decode=False))
        self._dataset, named = dataset, dataset
        while isinstance(named, Subset):
            named = named.dataset
        classes = getattr(named, "classes", ())
        self.classes: Sequence[object] = classes if isinstance(classes, list | tuple) else ()
        """The names of the labels from 0 up, if it has them."""
        if features and (key := self._key(kinds, "label", required=False)):
            self.classes = getattr(features[key], "names", ())

    def examples(self) -> Iterator[Example]:
        dataset = self._dataset
        items = iter(dataset) if self._is_table else map(dataset.__getitem__, range(len(dataset)))
        for row in range(len(dataset)):
            yield self._example(row, partial(next, items))

    def check_steady(self) -> None:
        """Refuse a dataset that gives other examples each time.

        Examples are read once, so a random transform would be stuck at its first draw.
        """
        count = 0 if self._is_table else min(TRIED_TWICE, len(self._dataset))

        def drawn(seed: int) -> list[bytes]:
            with seeded_libraries(seed):
                return [digest_of(each.content) for each in islice(self.examples(), count)]

        if drawn(1) != drawn(2):
            raise FadeError(
                f"dataset: {self.name} gives other images each time. A run reads each image once, "
                "so move the random transforms into a function that the setting augment names."
            )

    def _example(self, row: int, read: Callable[[], Any]) -> Example:
        place = f"{self.name}[{row}]"
        try:
            item = read()
        except Exception as error:
            raise FadeError(f"dataset: {place} fails: {type(error).__name__}: {error}") from None
        if isinstance(item, Mapping):
            kinds = ("content", "label", "client")[: 2 + bool(self._columns.client)]
            item = [item[self._key(item, kind)] for kind in kinds]
        elif self._columns.client:
            raise FadeError(f"client-column: {place} is no dict. A tuple has its client third.")
        if not (isinstance(item, tuple | list) and len(item) in (2, 3)):
            raise FadeError(f"dataset: {place} must be (image, label), or a dict of those.")
        content, label, *client = item
        whose = str(_plain(client[0], place, "client")) if client else ""
        return Example(_content(content, place), _plain(label, place, "label"), whose)

    def _key(self, item: Mapping[str, Any], kind: str, required: bool = True) -> str:
        chosen = getattr(self._columns, kind)
        usual = self._usual_content if kind == "content" else self._usual_label
        known = {str(key).lower(): key for key in item}
        for name in (name.lower() for name in ([chosen] if chosen else usual)):
            if name in known:
                return chosen if chosen in item else known[name]
        if not required:
            return ""
        setting = "file-column or text-column" if kind == "content" else f"{kind}-column"
        if chosen:
            raise FadeError(f"{setting}: {unknown_choice(chosen, item)}.")
        raise FadeError(f"{setting}: name one of the columns of {self.name}: {', '.join(item)}.")


def digest_of(content: Content) -> bytes:
    if isinstance(content, np.ndarray):
        return hashlib.sha256(str(content.shape).encode() + content.tobytes()).digest()
    raw = ascii(content).encode() if isinstance(content, str) else content.content
    return hashlib.sha256(raw).digest()


def _only(kinds: Mapping[str, str], kind: str) -> list[str]:
    keys = [key for key in kinds if kinds[key] == kind]
    return keys if len(keys) == 1 else []


def _plain(value: Any, place: str, what: str) -> int | str:
    if hasattr(value, "reshape") and len(value.reshape(-1)) == 1:
        value = value.item()
    if isinstance(value, int) or (isinstance(value, float) and value.is_integer()):
        return int(value)
    if not (isinstance(value, str) and value.strip()):
        raise FadeError(
            f"dataset: the {what} of {place} is {value!r:.60}. Give one whole number or name."
        )
    return value.strip()


def _content(given: Any, place: str) -> Content:
    if isinstance(given, Mapping) and (given.get("bytes") or given.get("path")):
        try:
            given = given.get("bytes") or Path(given["path"]).read_bytes()
        except OSError as error:
            raise pictures.Unreadable(place, error) from None
    if isinstance(given, str | bytes):
        return given if isinstance(given, str) else pictures.InMemory(place, given)
    if isinstance(given, Image.Image):
        try:
            return np.atleast_3d(
                np.asarray(given if given.mode == "L" else pictures.as_seen(given.copy()))
            )
        except (OSError, ValueError) as error:
            raise pictures.Unreadable(place, error) from None
    if not (isinstance(given, torch.Tensor | np.ndarray) and given.ndim in (2, 3)):
        raise FadeError(
            f"dataset: {place} holds no image. Give a PIL image, or a tensor or an array with two "
            "or three dimensions."
        )
    image = (
        torch.tensor(given.copy())
        if isinstance(given, np.ndarray)
        else given.detach().cpu().clone()
    )
    if image.dtype != torch.uint8:
        image = checked_pixels(image.float(), TO_MODEL).mul_(255).round_().byte()
    has_channels_first = image.ndim == 3 and channels_come_first(*image.shape)
    return np.atleast_3d((image.permute(1, 2, 0) if has_channels_first else image).numpy())
