"""Where a node keeps frozen weights between messages: a device on its disk, others in memory."""

import hashlib
import logging
import mmap
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Set
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial
from os import stat_result, utime
from pathlib import Path

from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict

from fade_flower.core.disks import free_space
from fade_flower.core.files import DRAFT_SUFFIX, private_folder, write_whole, writing
from fade_flower.core.memory import trim_heap
from fade_flower.core.models.architecture import Tensors
from fade_flower.errors import FadeError
from fade_flower.federation.settings.device_disk import too_little_room
from fade_flower.federation.wire.arrays import LAYOUT, tensors_in, vectors_loaded
from fade_flower.federation.wire.frozen import (
    CACHED,
    FROZEN,
    LACKING,
    MOST_CACHED,
    NAME,
    PIECES,
    changing_in,
    names_in,
    size_in,
)
from fade_flower.federation.wire.messages import ARRAYS, PREFIX, layout_of, take_tensors

log = logging.getLogger(__name__)

Take = Callable[[], Tensors]
"""Gives all the tensors of a message, once."""


class Cache(ABC):
    @abstractmethod
    def read(self, name: str) -> bytes | None: ...

    @abstractmethod
    def keep(self, arrays: Mapping[str, bytes], *, known: Set[str]) -> None:
        """Keep the arrays of one message. The `known` ones have just been read."""

    def names(self) -> list[str]:
        """Return the names that the node tells the server it holds."""
        return []

    def serve(self, content: RecordDict, work: Callable[[Take], RecordDict]) -> RecordDict:
        """Return the reply of `work` to the whole message, or one that asks for what is lacking."""
        if FROZEN not in content:
            return work(partial(take_tensors, content))
        lacking, take = self._complete(content)
        reply = RecordDict({LACKING: ConfigRecord()}) if lacking else work(take)
        reply[CACHED] = ConfigRecord({"names": [n for n in self.names() if n not in lacking]})
        return reply

    def _complete(self, content: RecordDict) -> tuple[set[str], Take]:
        """Complete the message in place.

        Return the names of the arrays that it still lacks, and what takes its tensors.
        """
        names, arrays = names_in(content), content.array_records[FROZEN]
        sent = {names[key]: array.data for key, array in arrays.items()}
        left_out = {name for name in names.values() if name not in sent}
        known = {name: data for name in sorted(left_out) if (data := self.read(name))}
        self.keep(found := known | sent, known=known.keys())
        arrays.update({k: Array("", (), "", found[n]) for k, n in names.items() if n in found})
        return left_out - known.keys(), partial(take_tensors, content)


@dataclass(frozen=True)
class MemoryCache(Cache):
    """Keeps arrays in memory, for all the simulated nodes that one process serves."""

    arrays: dict[str, bytes] = field(default_factory=dict)

    def read(self, name: str) -> bytes | None:
        return self.arrays.get(name)

    def keep(self, arrays: Mapping[str, bytes], *, known: Set[str]) -> None:
        if len(self.arrays.keys() | arrays.keys()) > MOST_CACHED:  # A strategy keeps changing them.
            self.arrays.clear()
        self.arrays.update(arrays)


@lru_cache(maxsize=1)
def memory_cache(run_id: int) -> MemoryCache:
    """Return this run's cache, and drop that of an earlier run."""
    return MemoryCache()


@dataclass(frozen=True)
class DiskCache(Cache):
    """Keeps each array in a file that is named by its SHA-256, and checked when it is read.

    The least recently used go first. A cache that is lost, too small or read-only costs only
    downloads, since the server sends an array again. Narrowed models travel whole.
    """

    folder: Path
    limit: int
    owner: str = ""
    """Which of the nodes that may share the folder this is."""
    job_space: int = 0
    """What the job takes of the limit, with its arrays. Other arrays give way to it."""

    def read(self, name: str) -> bytes | None:
        with suppress(OSError):
            return (self.folder / name).read_bytes() if self._is_sound(name) else None
        return None

    def _is_sound(self, name: str) -> bool:
        """Check a file against its hash, block by block, and delete it if it is damaged."""
        with suppress(OSError):
            with (self.folder / name).open("rb") as file:
                if f"{hashlib.file_digest(file, 'sha256').hexdigest()}-{file.tell()}" == name:
                    return True
            log.warning("%s is damaged, and is asked for again", self.folder / name)
            (self.folder / name).unlink()
        return False

    def _complete(self, content: RecordDict) -> tuple[set[str], Take]:
        if PIECES not in content:
            return super()._complete(content)
        names = names_in(content)
        try:
            self.replace_changing(changing_in(content), needed=set(names.values()))
            self._write(content.array_records[FROZEN], names)
        except FadeError:
            self.replace_changing(set())
            raise
        lacking = set(names.values()) - set(self.names())
        lacking = lacking or {name for name in names.values() if not self._is_sound(name)}
        return lacking, lambda: take_tensors(content, (PREFIX, ARRAYS)) | self._mapped(content)

    def replace_changing(self, names: Set[str], needed: Set[str] = frozenset()) -> None:
        """Delete the arrays that earlier rounds needed only for themselves, and note the new."""
        note = self.folder / f"changing-{self.owner}"
        with writing(self.folder):
            old = set(note.read_text(errors="replace").split()) if note.exists() else set()
            for name in (old & self._files().keys()) - names - needed:
                (self.folder / name).unlink(missing_ok=True)
            if not names:
                note.unlink(missing_ok=True)
            elif names != old:
                private_folder(self.folder)
                write_whole(note, "\n".join(sorted(names)).encode(), private=True)

    def _write(self, piece: ArrayRecord, names: Mapping[str, str]) -> None:
        """Write a piece to the disk, and empty it.

        The job cannot do without the disk, so here a fault is an error.
        """
        needed = set(names.values())
        with writing(self.folder):
            private_folder(self.folder)
            if (size := sum(map(size_in, needed))) > (room := self.room()):
                raise FadeError(too_little_room(size, room))
            room = max(size, room - max(0, self.job_space - size))
            self._make_room([*needed, *(held := self.names())], room)
            for key, name in names.items():
                array = piece.pop(key, None)
                if name in held:
                    utime(self.folder / name)
                elif array:
                    write_whole(self.folder / name, array.data, private=True)
        trim_heap()

    def _mapped(self, content: RecordDict) -> Tensors:
        """Return the frozen tensors, with their matrices left on the disk.

        Nothing that is done to a private mapping reaches the file.
        """
        names, tensors = names_in(content), Tensors()
        for key, shapes in LAYOUT.validate_json(layout_of(content, FROZEN)).items():
            with (self.folder / names[key]).open("rb") as file:
                pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
            tensors |= vectors_loaded(tensors_in(memoryview(pages), shapes, key))
        return tensors

    def room(self) -> int:
        taken = sum(stat.st_size for stat in self._files().values())
        return min(self.limit, taken + free_space(self.folder))

    def bytes_to_write(self, content: RecordDict) -> tuple[int, int]:
        """Return the bytes of the arrays that it lacks: in this very message, and in all."""
        if not (names := names_in(content)):
            return 0, 0
        lacking = set(names.values()) - set(self.names())
        here = lacking & {names[key] for key in content.array_records[FROZEN]}
        room = self.room()
        return min(room, sum(map(size_in, here))), min(room, sum(map(size_in, lacking)))

    def names(self) -> list[str]:
        """Return the names of the whole files, the most recently used first.

        A file is only checked against its hash when it is read.
        """
        files = sorted(self._files().items(), key=lambda each: -each[1].st_mtime_ns)
        whole = (n for n, stat in files if re.match(NAME, n) and stat.st_size == size_in(n))
        return list(whole)[:MOST_CACHED]

    def keep(self, arrays: Mapping[str, bytes], *, known: Set[str]) -> None:
        """Store as many of the arrays as fit.

        In a cache that is too small, the same ones stay. So each round finds at least those.
        """
        try:
            private_folder(self.folder)
            staying = self._make_room([*arrays, *self.names()], self.room())
            for name in (name for name in arrays if name in staying):
                if name in known:
                    utime(self.folder / name)
                else:
                    write_whole(self.folder / name, arrays[name], private=True)
        except OSError as error:
            log.warning("Frozen weights cannot be kept, and will be sent again: %s", error)
        else:
            if self.limit and not staying >= arrays.keys():
                log.warning("Frozen weights do not all fit. Raise cache-size, or free the disk")

    def _make_room(self, names: list[str], room: int) -> set[str]:
        """Make room for as many of these arrays as fit, in their order, and return those."""
        files, staying = self._files(), set[str]()
        for name in dict.fromkeys(names):
            if size_in(name) <= room:
                room -= size_in(name)
                staying.add(name)
        for name in files.keys() - staying:
            (self.folder / name).unlink(missing_ok=True)
        return staying

    def _files(self) -> dict[str, stat_result]:
        """Return the cache's files, with the drafts that a kill has left."""
        files = {}
        with suppress(OSError):
            for path in self.folder.iterdir():
                if re.match(NAME, path.name.removeprefix(".").removesuffix(DRAFT_SUFFIX)):
                    with suppress(OSError):
                        files[path.name] = path.stat()
        return files
