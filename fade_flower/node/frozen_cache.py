"""Where a node keeps frozen weights between messages: a device on its disk, others in memory."""

import logging
import re
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Set
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from os import stat_result, utime
from pathlib import Path

from flwr.app import Array, ConfigRecord, RecordDict

from fade_flower.files import DRAFT_SUFFIX, write_whole
from fade_flower.wire.frozen import (
    CACHED,
    FROZEN,
    LACKING,
    MOST_CACHED,
    NAME,
    name_of,
    names_in,
    size_in,
)

log = logging.getLogger(__name__)

# Left free on the disk, for the client's own state and for Flower.
SPARE_BYTES = 64 * 2**20


class Cache(ABC):
    @abstractmethod
    def read(self, name: str) -> bytes | None: ...

    @abstractmethod
    def keep(self, arrays: Mapping[str, bytes], *, known: Set[str]) -> None:
        """Those of one message. The `known` ones have just been read."""

    def names(self) -> list[str]:
        """What the node tells the server that it holds."""
        return []

    def serve(self, content: RecordDict, work: Callable[[RecordDict], RecordDict]) -> RecordDict:
        """The reply of `work` to the whole message, or one that asks for what is not here."""
        if FROZEN not in content:
            return work(content)
        lacking = self._complete(content)
        reply = RecordDict({LACKING: ConfigRecord()}) if lacking else work(content)
        reply[CACHED] = ConfigRecord({"names": [n for n in self.names() if n not in lacking]})
        return reply

    def _complete(self, content: RecordDict) -> set[str]:
        """In place. Returns the names of the arrays that it still lacks."""
        names, arrays = names_in(content), content.array_records[FROZEN]
        sent = {names[key]: array.data for key, array in arrays.items()}
        left_out = {name for name in names.values() if name not in sent}
        known = {name: data for name in sorted(left_out) if (data := self.read(name))}
        self.keep(found := known | sent, known=known.keys())
        arrays.update({k: Array("", (), "", found[n]) for k, n in names.items() if n in found})
        return left_out - known.keys()


@dataclass(frozen=True)
class MemoryCache(Cache):
    """Shared by the simulated nodes that one process serves."""

    arrays: dict[str, bytes] = field(default_factory=dict)

    def read(self, name: str) -> bytes | None:
        return self.arrays.get(name)

    def keep(self, arrays: Mapping[str, bytes], *, known: Set[str]) -> None:
        if len(self.arrays.keys() | arrays.keys()) > MOST_CACHED:  # A strategy keeps changing them.
            self.arrays.clear()
        self.arrays.update(arrays)


@lru_cache(maxsize=1)
def memory_cache(run_id: int) -> MemoryCache:
    """The latest run's alone."""
    return MemoryCache()


@dataclass(frozen=True)
class DiskCache(Cache):
    """A file for each array. No fault of the disk is an error: the server sends it again."""

    folder: Path
    limit: int

    def read(self, name: str) -> bytes | None:
        with suppress(OSError):
            with (self.folder / name).open("rb") as file:
                data = file.read(size_in(name))
            if name_of(data) == name:
                return data
            log.warning("%s is damaged, and is asked for again", self.folder / name)
            (self.folder / name).unlink()
        return None

    def names(self) -> list[str]:
        """The most recently used first. A file is only checked against its hash when it is read."""
        files = sorted(self._files().items(), key=lambda each: -each[1].st_mtime_ns)
        whole = (n for n, stat in files if re.match(NAME, n) and stat.st_size == size_in(n))
        return list(whole)[:MOST_CACHED]

    def keep(self, arrays: Mapping[str, bytes], *, known: Set[str]) -> None:
        """In a cache that is too small, the same ones stay. So each round finds at least those."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            staying = self._make_room([*arrays, *self.names()])
            for name in (name for name in arrays if name in staying):
                if name in known:
                    utime(self.folder / name)
                else:
                    write_whole(self.folder / name, arrays[name])
        except OSError as error:
            log.warning("Frozen weights cannot be kept, and will be sent again: %s", error)
        else:
            if self.limit and not staying >= arrays.keys():
                log.warning("Frozen weights do not all fit. Raise cache-size, or free the disk")

    def _make_room(self, names: list[str]) -> set[str]:
        """For as many of these as fit, in their order. Returns those."""
        files = self._files()
        taken = sum(stat.st_size for stat in files.values())
        free = max(0, shutil.disk_usage(self.folder).free - SPARE_BYTES)
        room, staying = min(self.limit, taken + free), set[str]()
        for name in dict.fromkeys(names):
            if size_in(name) <= room:
                room -= size_in(name)
                staying.add(name)
        for name in files.keys() - staying:
            (self.folder / name).unlink(missing_ok=True)
        return staying

    def _files(self) -> dict[str, stat_result]:
        """Ours, with the drafts that a kill has left."""
        files = {}
        with suppress(OSError):
            for path in self.folder.iterdir():
                if re.match(NAME, path.name.removeprefix(".").removesuffix(DRAFT_SUFFIX)):
                    with suppress(OSError):
                        files[path.name] = path.stat()
        return files
