"""Images are decoded once, into files that every process maps into memory."""

import hashlib
import os
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from fade_flower.core.files import cache_home, make_private, private_folder, writing

LAYOUT = 1
PIXELS, ORIGIN = "pixels", "origin"
"""The files with a user's decoded images, and with the path that they were read from."""


def cache_root() -> Path:
    return cache_home() / "fade-flower"


def decoded_root() -> Path:
    return cache_root() / "decoded"


def digest(items: Iterable[object]) -> str:
    hasher = hashlib.sha256()
    for item in items:
        hasher.update(ascii(item).encode())
    return hasher.hexdigest()[:20]


def stamp(path: str | Path) -> tuple[str, int, int, int]:
    """Return a stamp that changes when the file does, even if its modification time is restored."""
    status = os.stat(path)  # noqa: PTH116 - a Path for each of a million files is slow.
    return str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def home_of(source: object) -> Path:
    return decoded_root() / digest([LAYOUT, source])


def forget_images(path: Path, but: Path | None = None) -> None:
    """Delete all decoded images that may be of the data at this path, except in one home.

    That includes those whose origin is unknown, or has gone, since the data may have moved.
    """
    for pixels in list(decoded_root().glob(f"*/*/{PIXELS}")):
        home, record = pixels.parents[1], pixels.with_name(ORIGIN)
        with writing(home), suppress(FileNotFoundError):  # Another process may be at it too.
            origin = Path(os.fsdecode(record.read_bytes())) if record.exists() else path
            has_gone = origin.is_absolute() and not os.path.exists(origin)  # noqa: PTH110 - Path.exists raises where it may not look.
            if home != but and (origin.is_relative_to(path) or has_gone):
                with FileLock(home.with_suffix(".lock")):
                    shutil.rmtree(home)


def forget_all_but(path: Path) -> None:
    """Delete the decoded images of all other data, such as a device's earlier `data-dir`."""
    for record in list(decoded_root().glob(f"*/*/{ORIGIN}")):
        with writing(home := record.parents[1]), suppress(FileNotFoundError):
            if not Path(os.fsdecode(record.read_bytes())).is_relative_to(path):
                with FileLock(home.with_suffix(".lock")):
                    shutil.rmtree(home)


def cached(source: object, version: str, fill: Callable[[Path], None]) -> Path:
    """Return the folder that `fill` wrote for this version of `source`. Other versions are deleted.

    When several processes start together, one fills it and the others wait.
    """
    private_folder(decoded_root())
    home = home_of(source)
    entry = home / version
    if not entry.is_dir():
        with writing(home), FileLock(home.with_suffix(".lock")):
            if not entry.is_dir():
                shutil.rmtree(home, ignore_errors=True)
                draft = home / "draft"
                draft.mkdir(parents=True)
                try:
                    fill(draft)
                    make_private(home)
                    draft.rename(entry)
                finally:
                    shutil.rmtree(draft, ignore_errors=True)
    return entry


SCANS: dict[object, Any] = {}
"""What this process has learnt of the latest loaded dataset. A new run starts by clearing it."""
