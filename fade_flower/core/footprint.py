"""The memory that a device's processes take together, and the limit on that."""

import os
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

import psutil

VARIABLE = "FADE_ALLOWANCE"
# Give a large block back once it is freed, use huge pages, which are quick to fault in, and keep
# one heap for all threads, so that each finds what another has freed.
TUNABLES = "mmap_threshold=131072", "hugetlb=1", "arena_max=1"
# On arm64, torch 2.10 and later take their tensors from mimalloc, whose idle memory we cannot give
# back. So that is to keep none.
MIMALLOC = {"MIMALLOC_PURGE_DELAY": "0"}
ALLOCATOR = MIMALLOC | {"GLIBC_TUNABLES": ":".join(f"glibc.malloc.{each}" for each in TUNABLES)}
"""A device's jobs get these environment variables."""


class Allowance(NamedTuple):
    """An allowance is a device's limit, which `fade join` hands to its jobs."""

    limit: int
    """This is in bytes, and 0 stands for no limit."""
    root: int
    """The id of the process from which all the device's others descend."""

    @classmethod
    def given(cls) -> Self | None:
        """Return this process's, if `fade join` has started it."""
        words = os.environ.get(VARIABLE, "").split()
        return cls(*map(int, words)) if words else None

    def as_variables(self) -> dict[str, str]:
        return {VARIABLE: f"{self.limit} {self.root}"}

    def family(self) -> list[psutil.Process]:
        root = psutil.Process(self.root)
        return [root, *root.children(recursive=True)]


def taken_by(family: list[psutil.Process]) -> int:
    """Return their resident bytes, with code and mapped files. What they share counts once."""
    if sys.platform != "linux":
        return sum(process.memory_info().rss for process in family)
    if len(family) == 1:
        return least_taken_by(family)
    files = Counter[str]()
    for process in family:
        with suppress(psutil.NoSuchProcess):
            for mapping in process.memory_maps():
                files[mapping.path] = max(files[mapping.path], mapping.rss - mapping.anonymous)
    return sum(_sizes(family, "smaps_rollup", "Pss_Anon:")) + files.total()


def least_taken_by(family: list[psutil.Process]) -> int:
    """Return a little less than `taken_by` does, far sooner: only one process's files count."""
    files = max(_sizes(family, "status", "RssFile:"), default=0)
    return sum(_sizes(family, "smaps_rollup", "Pss_Anon:")) + files


def roughly_taken_by(family: list[psutil.Process]) -> int:
    """Return at least what `least_taken_by` does, at once: what a fork shares counts for each."""
    files = max(_sizes(family, "status", "RssFile:"), default=0)
    return sum(_sizes(family, "status", "RssAnon:")) + files


def major_faults(family: list[psutil.Process]) -> int:
    """Return how often they have had to wait for a page from the disk."""
    return sum(int(text.rpartition(")")[2].split()[9]) for text in _texts(family, "stat"))


def _sizes(family: list[psutil.Process], file: str, field: str) -> Iterator[int]:
    lines = (line for text in _texts(family, file) for line in text.splitlines())
    return (1024 * int(line.split()[1]) for line in lines if line.startswith(field))


def _texts(family: Iterable[psutil.Process], file: str) -> Iterator[str]:
    for process in family:
        with suppress(OSError):  # It has ended, or this is not Linux.
            yield Path(f"/proc/{process.pid}/{file}").read_text()
