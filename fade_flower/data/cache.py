"""Images are decoded once, into files that every process maps into memory."""

import hashlib
import os
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path

from filelock import FileLock

from fade_flower.files import cache_home, writing

LAYOUT = 1


def cache_root() -> Path:
    return cache_home() / "fade-flower"


def digest(items: Iterable[object]) -> str:
    hasher = hashlib.sha256()
    for item in items:
        hasher.update(ascii(item).encode())
    return hasher.hexdigest()[:20]


def stamp(path: str | Path) -> tuple[str, int, int, int]:
    """Changes when the file does, also if a tool then restores its modification time."""
    status = os.stat(path)  # noqa: PTH116 - a Path for each of a million files is slow.
    return str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def cached(source: object, version: str, fill: Callable[[Path], None]) -> Path:
    """The folder that `fill` wrote for this version of `source`. Other versions are deleted.

    When several processes start together, one fills it and the others wait.
    """
    home = cache_root() / "decoded" / digest([LAYOUT, source])
    entry = home / version
    if not entry.is_dir():
        home.parent.mkdir(parents=True, exist_ok=True)
        with writing(home), FileLock(home.with_suffix(".lock")):
            if not entry.is_dir():
                shutil.rmtree(home, ignore_errors=True)
                draft = home / "draft"
                draft.mkdir(parents=True)
                try:
                    fill(draft)
                    draft.rename(entry)
                finally:
                    shutil.rmtree(draft, ignore_errors=True)
    return entry
