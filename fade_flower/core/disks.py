"""What a disk has room for, and what a job takes of it."""

import shutil
from pathlib import Path
from typing import NamedTuple

import psutil

from fade_flower.core.files import cache_home

IN_MEMORY = ("tmpfs", "ramfs", "devtmpfs")
# Left free, for the client's own state and for Flower.
SPARE_BYTES = 64 * 2**20


class DiskUse(NamedTuple):
    """Holds the bytes that one round takes of a disk, and writes to it."""

    space: int = 0
    written: int = 0

    def plus(self, other: "DiskUse") -> "DiskUse":
        return DiskUse(self.space + other.space, self.written + other.written)


class Disk(NamedTuple):
    """Says what a client allows of its disk, in bytes."""

    room: int
    """0 if the disk is really memory."""
    daily_writes: int | None = None
    holds_messages: bool = True
    """What a device is sent, and what it sends, passes through it. The library sends nothing."""


def scratch_folder() -> Path:
    """Return the default place. The system's own for such files is often in memory."""
    return cache_home() / "fade-flower" / "scratch"


def is_memory(folder: Path) -> bool:
    path = folder.resolve()
    mounts = [m for m in psutil.disk_partitions(all=True) if path.is_relative_to(m.mountpoint)]
    # Of two at one place, the later hides the earlier.
    own = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return own is not None and (own.fstype in IN_MEMORY or own.device.startswith("/dev/zram"))


def free_space(folder: Path) -> int:
    """Return the bytes that files there may take. The folder need not exist yet."""
    path = folder.absolute()
    there = next(each for each in (path, *path.parents) if each.exists())
    return max(0, shutil.disk_usage(there).free - SPARE_BYTES)


def room_in(folder: Path) -> int:
    return 0 if is_memory(folder) else free_space(folder)
