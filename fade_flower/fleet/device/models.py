"""The published models on a device's disk. A kill at any moment leaves a whole one in place.

Each has a folder in `models/`, and the link `model` is moved to a folder once that is checked.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from fade_flower.core.disks import room_in
from fade_flower.core.files import only_writer, write_whole, writing
from fade_flower.core.limits import device_limit
from fade_flower.core.options.budgets import size_text
from fade_flower.errors import FadeError
from fade_flower.fleet.folders import DeviceFolder
from fade_flower.fleet.publications import (
    FILE_NAME,
    PIECE_BYTES,
    File,
    Model,
    Publication,
    digest_of,
    remove_models,
)
from fade_flower.fleet.reports import PieceRequest
from fade_flower.fleet.versions import LEVEL

FOLDER, LINK, DESCRIPTION, LIMIT = "models", "model", "model.json", "memory-limit"

Fetch = Callable[[PieceRequest], bytes]


class Models:
    def __init__(self, device: DeviceFolder) -> None:
        self.device, self.folder, self.link = device, device.state / FOLDER, device.state / LINK
        self.publication: Publication | None = None
        """The newest that this device has accepted."""
        self.memory_limit = device.limit_bytes()
        with suppress(OSError, FadeError):
            self.publication = self._checked((self.folder / FILE_NAME).read_bytes())

    def in_place(self) -> str:
        return self.link.readlink().name if self.link.is_symlink() and self.link.exists() else ""

    def accept(self, signed: bytes) -> None:
        """Keep a publication if it is genuine and newer, and otherwise raise FadeError."""
        new = self._checked(signed)
        if self.publication and new.sequence <= self.publication.sequence:
            raise FadeError("it is older than one that this device has had")
        with writing(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
        write_whole(self.folder / FILE_NAME, signed)
        self.publication = new

    def _checked(self, signed: bytes) -> Publication:
        if not self.device.signers:
            raise FadeError("device.toml has no signers")
        return Publication.checked(signed, self.device.signers, self.device.authority)

    def install(self, model: Model, fetch: Fetch) -> None:
        """Put it in place. Only pieces that the disk lacks, or has damaged, are fetched."""
        if model.level > LEVEL:
            raise FadeError("it needs a later version of fade-flower")
        if lacking := [name for name in model.imports if not find_spec(name)]:
            raise FadeError(
                f"it needs the package {lacking[0]}. Install that (docs/installing-devices.md)"
            )
        place, old = self.folder / model.name, self.in_place()
        with only_writer(self.folder, rival="`fade join`", patience=0), writing(place):
            if old != model.name:  # The one in place is about to be the one before.
                remove_models(self.folder, but=[old, model.name])
            held = sum(each.stat().st_size for each in place.rglob("*") if each.is_file())
            if model.size - held > room_in(self.folder):
                raise FadeError(f"state-dir has no room on a disk for its {size_text(model.size)}")
            for name, file in model.files.items():
                _complete(place, name, file, fetch)
            with suppress(OSError):
                write_whole(self.folder / LIMIT, b"%d" % self.memory_limit)
            if old != model.name:
                self._point_at(place)

    def _point_at(self, place: Path) -> None:
        _flush(*place.glob("**/"), self.folder)
        (draft := self.folder / ".link").unlink(missing_ok=True)
        draft.symlink_to(Path(FOLDER, place.name))
        draft.replace(self.link)
        _flush(self.link.parent)


def published_at(path: Path) -> tuple[Path, int] | None:
    """Return the model's folder and the memory limit, if `path` is a device's or its model's."""
    if (path / DeviceFolder.FILE_NAME).is_file():
        device = DeviceFolder.read(path)
        if not (link := device.state / LINK).exists():
            raise FadeError(
                f"{link} is not there: no model has reached this device. `fade fleet status` "
                "says why. If `fade join` has a --state-dir, name the folder `model` in that."
            )
        return link, device.limit_bytes() or device_limit(None)
    if not (path / DESCRIPTION).is_file():
        return None
    with suppress(OSError, ValueError):  # As `fade join` has it, whatever set it.
        return path, device_limit(int((path.resolve().parent / LIMIT).read_bytes()) or None)
    return path, device_limit(None)


def _complete(place: Path, name: str, file: File, fetch: Fetch) -> None:
    (path := place / name).parent.mkdir(parents=True, exist_ok=True)
    with path.open("rb+" if path.exists() else "wb+") as opened:
        if path.stat().st_size > file.size:
            opened.truncate(file.size)
        for number, digest in enumerate(file.pieces):
            if digest_of(opened.read(PIECE_BYTES)) != digest:
                piece = fetch(PieceRequest(model=place.name, file=name, number=number))
                if digest_of(piece) != digest:
                    raise FadeError(f"the server's {name} is missing, or not what was signed")
                opened.seek(number * PIECE_BYTES)
                opened.write(piece)
    _flush(path)


def _flush(*paths: Path) -> None:
    """Write files, or folders' lists of files, to the disk, in case the power fails."""
    for path in paths:
        handle = os.open(path, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)
