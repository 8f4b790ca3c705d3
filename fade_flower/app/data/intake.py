"""A device's image files, which come and go while it trains. Only new ones are decoded.

An image that arrives during the final test can make that test score another twice, or skip one.
"""

import os
import shutil
from array import array
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import compress
from pathlib import Path

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from fade_flower.app.data import own, pictures
from fade_flower.app.data.cache import ORIGIN, PIXELS, decoded_root, digest, forget_images, home_of
from fade_flower.app.data.catalogue import (
    ENTRY,
    NO_SLOT,
    Catalogue,
    Changed,
    Entries,
    catalogue_at,
    reading,
    reason_of,
)
from fade_flower.app.data.content import Keys
from fade_flower.app.data.findings import leave_out
from fade_flower.app.data.image_files import check_channels
from fade_flower.app.data.quality import DARK, QualityCheck
from fade_flower.app.data.slots import Slots
from fade_flower.app.data.source import Decoded, Item, Role, Shape
from fade_flower.core.data.images import Images
from fade_flower.core.data.samples import Dataset, DataSpec, Rows
from fade_flower.core.disks import SPARE_BYTES
from fade_flower.core.file_names import legible
from fade_flower.core.files import private_folder, write_whole, writing
from fade_flower.core.options.budgets import size_text

NO_ROOM = "the cache's disk lacks room. Free some, or lower image-size"


@contextmanager
def intake_of(path: Path) -> Iterator["Intake"]:
    """Open the cache of a device's data. Any other process that wants it waits meanwhile."""
    private_folder(decoded_root())
    home = home_of(("device", own.DECODER_VERSION, path.absolute()))
    if not any(home.glob(f"*/{PIXELS}")):  # Whatever an earlier release has decoded is of no use.
        forget_images(path.absolute(), but=home)
    with (
        writing(home),
        FileLock(home.with_suffix(".lock")),
        catalogue_at(private_folder(home) / "catalogue") as catalogue,
    ):
        yield Intake(path, home, catalogue)


class Intake:
    """This is a `Listing` once it has been given every file with `add`, and told to `settle`."""

    def __init__(self, path: Path, home: Path, catalogue: Catalogue) -> None:
        self.path, self._home, self._catalogue = path, home, catalogue
        self.items: list[Item] = []
        self.roles: set[Role] = set()
        self.notes: list[str] = []
        self.version = ""
        self._stamps, self._shared = array("q"), dict[Item, Item]()
        self._entries: Entries = np.empty(0, ENTRY)

    def add(self, item: Item, name: str, file: str) -> None:
        if (stamp := self._catalogue.take_in(item, name, file)) is not None:
            self._stamps.append(stamp)
            self.items.append(self._shared.setdefault(item, item))

    def settle(self) -> None:
        """Forget the files that have gone, leave out damaged ones, and put the rest in order."""
        stamps = np.array(self._stamps, np.int64)
        self._entries = entries = self._catalogue.keep_only(stamps)
        by_stamp = np.argsort(stamps)
        places = by_stamp[np.searchsorted(stamps, entries["stamp"], sorter=by_stamp)]
        self.items = [self.items[place] for place in places]
        for entry in entries[entries["has_problem"]]:
            leave_out(self._catalogue.file_of(entry), self._catalogue.problem_of(entry))
        self._keep(~entries["has_problem"])
        if not self.items:
            self._catalogue.fit_to("")
            self._delete_pixels()

    def _keep(self, is_kept: NDArray[np.bool_]) -> None:
        self._entries, self.items = self._entries[is_kept], list(compress(self.items, is_kept))

    def natural_shape(self) -> Shape:
        middle = (len(self.items) - 1) // 2
        height, width = (int(np.sort(self._entries[side])[middle]) for side in ("height", "width"))
        return 3 if self._entries["is_colour"].any() else 1, height, width

    @property
    def keys(self) -> Keys:
        return self._entries["key"].astype(np.uint64)

    def quality_notes(self) -> list[str]:
        """Raise FadeError where training would be in vain."""
        entries, quality = self._entries, QualityCheck(self.path)
        is_odd = (entries["brightest"] < DARK) | (
            entries["has_16_bits"] | entries["has_frames"] > 0
        )
        for item, count in Counter(compress(self.items, ~is_odd)).items():
            quality.add_ordinary(item.role, count)
        for entry, item in zip(entries[is_odd], compress(self.items, is_odd), strict=True):
            facts = entry[["brightest", "has_16_bits", "has_frames"]].item()
            name = legible(self._catalogue.file_of(entry))
            quality.add(Decoded(np.empty(0, np.uint8), name, *facts), item.role)
        return quality.notes()

    def without_pixels(self, spec: DataSpec) -> Dataset:
        """Return the dataset with black images. The cache keeps those of the run that it serves."""
        check_channels(spec.shape)
        channels, *sides = spec.shape
        store = np.broadcast_to(np.uint8(0), (len(self.items), *sides, channels))
        held = sum(file.stat().st_size for file in self._home.glob(f"*/{PIXELS}"))
        if store.size > held + shutil.disk_usage(self._home).free - SPARE_BYTES:
            self.notes.append(f"Decoded, they need {size_text(store.size)}, so {NO_ROOM}")
        images = Images.of(store, own.label_numbers(self, spec.classes))
        return self._by_role(spec, images, self.keys)

    def dataset(self, spec: DataSpec, decoder: str, *, unlabelled: bool) -> Dataset:
        """Return the images as a dataset, decoding those that are new.

        An image of no known class gets the number after the last class's.

        It has pixels only if the run takes `unlabelled` images.
        """
        check_channels(spec.shape)
        labels = own.label_numbers(self, spec.classes, unlabelled=True)
        is_wanted = (labels < len(spec.classes)) | unlabelled
        with self._slots(spec.shape, decoder) as slots:
            rows = self._stored(slots, is_wanted, spec.shape, decoder)
            store = slots.mapped()
        keys, has_slot = np.zeros(len(store), np.uint64), rows != NO_SLOT
        keys[rows[has_slot]] = self.keys[has_slot]
        self._keep(is_kept := has_slot | ~is_wanted)
        return self._by_role(spec, Images(store, rows[is_kept], labels[is_kept]), keys)

    def _by_role(self, spec: DataSpec, images: Images, keys: Keys) -> Dataset:
        """Return a dataset of the images by their roles.

        It has no fingerprint, since a run cannot hold a device to its data.
        """
        parts = {
            role: images[np.flatnonzero([item.role == role for item in self.items])]
            for role in self.roles | {"train"}
        }
        return Dataset(spec, parts["train"], parts.get("test"), parts.get("validation"), keys=keys)

    @contextmanager
    def _slots(self, shape: Shape, decoder: str) -> Iterator[Slots]:
        """Open the pixels for a run. Those of any other size are deleted."""
        folder = self._home / digest([shape, decoder])
        if not self._catalogue.fit_to(folder.name):
            self._entries["slot"] = NO_SLOT
        self._delete_pixels(but=folder)
        if not (folder / ORIGIN).exists():
            origin = os.fsencode(self.path.absolute())
            write_whole(private_folder(folder) / ORIGIN, origin, private=True)
        os.close(os.open(folder / PIXELS, os.O_CREAT, 0o600))
        with (folder / PIXELS).open("r+b") as file:
            yield Slots(file, shape)

    def _delete_pixels(self, but: Path | None = None) -> None:
        for folder in self._home.iterdir():
            if folder.is_dir() and folder != but:
                shutil.rmtree(folder)

    def _stored(
        self, slots: Slots, is_wanted: NDArray[np.bool_], shape: Shape, decoder: str
    ) -> Rows:
        """Bring the slots up to date, and return each file's. Copies of a file share one.

        A slot is given up in the catalogue before it is written, and claimed there only after.
        """
        catalogue, entries = self._catalogue, self._entries
        ids, firsts, picture_of = np.unique(entries["picture"], True, True)
        slot_of = entries["slot"][firsts].astype(np.int64)
        is_needed = np.bincount(picture_of[is_wanted], minlength=len(ids)) > 0

        def assign(picture: int, slot: int) -> None:
            slot_of[picture] = slot
            catalogue.set_slot(int(ids[picture]), slot)

        def commit() -> None:
            slots.sync()
            catalogue.commit()

        for picture in np.flatnonzero(slot_of >= len(slots) * is_needed).tolist():
            assign(picture, NO_SLOT)
        catalogue.commit()
        free, problems = slots.free(slot_of), {}
        slot, lacking = next(free), np.flatnonzero(is_needed & (slot_of == NO_SLOT))
        for picture in lacking[np.argsort(firsts[lacking])]:
            try:
                if not slots.has_room(slot):
                    raise OSError(0, NO_ROOM)
                with reading(file := catalogue.file_of(entries[firsts[picture]])) as found:
                    if found != ids[picture]:
                        raise Changed
                    pixels = pictures.decoded(file, shape, decoder).pixels
            except (OSError, pictures.Unreadable) as error:
                problems[picture] = reason_of(error)
                continue
            slots.write(slot, pixels.tobytes())
            assign(picture, slot)
            slot = next(free)
            if catalogue.is_due():
                commit()
        commit()
        used = slot_of[slot_of != NO_SLOT]
        moves = slots.fill_holes(used)
        for picture in np.flatnonzero(np.isin(slot_of, list(moves))).tolist():
            assign(picture, moves[slot_of[picture]])
        commit()
        slots.cut(len(used))
        for row in np.flatnonzero(is_wanted & np.isin(picture_of, list(problems))):
            leave_out(catalogue.file_of(entries[row]), problems[picture_of[row]])
        return np.asarray(slot_of[picture_of])
