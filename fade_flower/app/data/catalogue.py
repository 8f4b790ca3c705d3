"""What a device knows of its image files, kept on its disk from one message to the next.

A file is known by its stamp, and its picture by a hash of its bytes. So a file that is unchanged is
not read, and one that is renamed or copied is not decoded. SQLite writes only the pages that
change, and a kill takes it back to its last commit.
"""

import hashlib
import os
import sqlite3
import stat
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fade_flower.app.data import names
from fade_flower.app.data.cache import stamp
from fade_flower.app.data.findings import leave_out
from fade_flower.app.data.pictures import Unreadable
from fade_flower.app.data.source import Item
from fade_flower.app.data.survey import Facts, surveyed
from fade_flower.core.files import WriteFailed

NO_SLOT = -1
# Without the pragma, each look-up takes a lock of its own.
SCHEMA = f"""
PRAGMA locking_mode = EXCLUSIVE;
CREATE TABLE IF NOT EXISTS files (stamp INTEGER PRIMARY KEY, picture, place);
CREATE INDEX IF NOT EXISTS in_order ON files (place);
CREATE TABLE IF NOT EXISTS pictures
    (id INTEGER PRIMARY KEY, slot, problem, {", ".join(Facts._fields)});
CREATE TABLE IF NOT EXISTS fit (name);
"""
ENTRY = np.dtype(
    [(name, "i8") for name in ("stamp", "picture", "key")]
    + [(name, "i4") for name in ("slot", "height", "width")]
    + [(name, "u1") for name in ("brightest", "is_colour", "has_16_bits", "has_frames")]
    + [("has_problem", "?")]
)
Entries = NDArray[Any]
"""An `ENTRY` for each file."""
# FAT keeps times to 2 seconds, so a file that is younger may yet change and keep its stamp.
NANOSECONDS_TO_SETTLE = 2 * 10**9
SECONDS_BETWEEN_COMMITS, MOST_DEATHS = 10, 3


class Changed(OSError):
    def __init__(self) -> None:
        super().__init__(0, "it changed while it was read")


def _number(digest: bytes) -> int:
    return int.from_bytes(digest[:8], signed=True)


@contextmanager
def reading(file: str) -> Iterator[int]:
    """Yield the number of the file's picture. Raises OSError if the file changes meanwhile."""
    before = stamp(file)
    with Path(file).open("rb") as stream:
        picture = _number(hashlib.file_digest(stream, "sha256").digest())
    yield picture
    if stamp(file) != before:
        raise Changed


def reason_of(error: OSError | Unreadable) -> str:
    return error.reason if isinstance(error, Unreadable) else str(error.strerror)


@contextmanager
def catalogue_at(path: Path) -> Iterator["Catalogue"]:
    """Open the catalogue. One that the disk has damaged is deleted, and so begins anew."""
    os.close(os.open(path, os.O_CREAT, 0o600))
    try:
        with closing(sqlite3.connect(path)) as database:
            database.executescript(SCHEMA)
            yield Catalogue(database, path.with_name("decoding"))
    except sqlite3.DatabaseError as error:
        if not isinstance(error, sqlite3.OperationalError):
            path.unlink()
        raise WriteFailed(f"Cannot write {path}: {error}.") from None


class Catalogue:
    def __init__(self, database: sqlite3.Connection, marker: Path) -> None:
        self._database, self._marker = database, marker
        self._committed = time.monotonic()
        self._fatal: list[str] = []
        """The picture at which the last jobs have died, once for each."""
        with suppress(OSError, ValueError):
            self._fatal = marker.read_text().split()

    def take_in(self, item: Item, name: str, file: str) -> int | None:
        """Return the file's stamp, or None if it must be left out and tried again next time."""
        try:
            status = os.stat(file)  # noqa: PTH116 - a Path for each of a million files is slow.
            if not stat.S_ISREG(status.st_mode):
                raise OSError(0, "it is no ordinary file")
            is_settled = abs(time.time_ns() - status.st_ctime_ns) > NANOSECONDS_TO_SETTLE
            times = f"{status.st_mtime_ns} {status.st_ctime_ns} {is_settled}"
            text = f"{file}\0{name}\0{item.role} {item.label}\0{status.st_size} {times}"
            number = _number(hashlib.blake2b(_encoded(text)).digest())
            if not self._one("SELECT 1 FROM files WHERE stamp = ?", number):
                # The order of a run's own folder, which the folders of `fade split` must keep.
                place = "\0".join([*names.natural(name), names.key(item.label), file])
                self._add(number, _encoded(place), file)
        except (OSError, Unreadable) as error:
            leave_out(file, reason_of(error))
            return None
        return number

    def _add(self, number: int, place: bytes, file: str) -> None:
        with reading(file) as picture:
            is_known = self._one("SELECT 1 FROM pictures WHERE id = ?", picture)
            found = () if is_known else self._survey(picture, file)
        if found:
            values = picture, NO_SLOT, *found
            marks = ", ".join("?" * len(values))
            self._database.execute(f"INSERT INTO pictures VALUES ({marks})", values)
        self._database.execute("INSERT INTO files VALUES (?, ?, ?)", (number, picture, place))
        if self.is_due() or str(picture) in self._fatal:
            self.commit()

    def _survey(self, picture: int, file: str) -> tuple[object, ...]:
        """Return its problem, if any, and its facts. A marker outlives a job that this kills."""
        deaths = self._fatal.count(str(picture))
        if deaths >= MOST_DEATHS:
            return f"{deaths} jobs died in decoding it, perhaps for lack of memory", *Facts()
        with suppress(OSError):
            self._marker.write_text(f"{picture} " * (deaths + 1))
        try:
            return "", *surveyed(file)
        except Unreadable as error:
            if error.may_pass:
                raise
            return error.reason, *Facts()
        finally:
            self._marker.unlink(missing_ok=True)

    def keep_only(self, stamps: NDArray[np.int64]) -> Entries:
        """Forget all other files, and pictures that no file has. Return the rest in order."""
        columns = ", ".join(str(name) for name in ENTRY.names or ())
        query = (
            f"SELECT {columns.replace('has_problem', 'length(problem) > 0')} "
            "FROM files JOIN pictures ON picture = id ORDER BY place"
        )
        entries = np.fromiter(self._database.execute(query), ENTRY)
        if not (is_here := np.isin(entries["stamp"], stamps)).all():
            gone, entries = entries[~is_here], entries[is_here]
            self._each("DELETE FROM files WHERE stamp = ?", gone["stamp"])
            unused = np.setdiff1d(gone["picture"], entries["picture"])
            self._each("DELETE FROM pictures WHERE id = ?", unused)
        self.commit()
        return entries

    def file_of(self, entry: Any) -> str:
        [place] = self._one("SELECT place FROM files WHERE stamp = ?", int(entry["stamp"]))
        return str(place.rpartition(b"\0")[2].decode(errors="surrogatepass"))

    def problem_of(self, entry: Any) -> str:
        return str(self._one("SELECT problem FROM pictures WHERE id = ?", int(entry["picture"]))[0])

    def fit_to(self, name: str) -> bool:
        """Return whether the slots hold images of this fit. If not, all are given up."""
        if self._one("SELECT 1 FROM fit WHERE name = ?", name):
            return True
        self._database.execute("DELETE FROM fit")
        self._database.execute("INSERT INTO fit VALUES (?)", (name,))
        self._database.execute("UPDATE pictures SET slot = ?", (NO_SLOT,))
        self.commit()
        return False

    def set_slot(self, picture: int, slot: int) -> None:
        self._database.execute("UPDATE pictures SET slot = ? WHERE id = ?", (slot, picture))

    def is_due(self) -> bool:
        """Say whether to commit, so that a job that is stopped has not decoded in vain."""
        return time.monotonic() - self._committed > SECONDS_BETWEEN_COMMITS

    def commit(self) -> None:
        self._database.commit()
        self._committed = time.monotonic()

    def _one(self, query: str, value: object) -> Any:
        return self._database.execute(query, (value,)).fetchone()

    def _each(self, query: str, numbers: NDArray[np.int64]) -> None:
        self._database.executemany(query, ((int(number),) for number in numbers))


def _encoded(text: str) -> bytes:
    """Return bytes that sort as the text does, even if it is a name that is not UTF-8."""
    return text.encode(errors="surrogatepass")
