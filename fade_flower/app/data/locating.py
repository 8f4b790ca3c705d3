"""Finding the files that a table names, though it was written on another system."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path, PureWindowsPath

from fade_flower.app.data.pictures import SUFFIXES

ROWS_TRIED = 50


class Locator:
    """Finds the files that a table names.

    All the names of one table start from one folder: that in which most of them are found.
    """

    def __init__(self, table: Path, written: Sequence[str]) -> None:
        self._listings: dict[str, dict[str, list[str]]] = {}
        home, tried = table.parent, written[:: len(written) // ROWS_TRIED + 1]
        beside = (table.stem, f"{table.stem}_images", "images")
        folders = [home, *(Path(f) for name in beside for f in self._in(str(home), name))]
        # A path from the root of another machine has lost some of its first folders here.
        depth = max((len(_parts(name)) for name in tried if _is_absolute(name)), default=1)
        starts = [(folder, lost) for lost in range(depth) for folder in (*folders, home.parent)]
        self.folder, self._lost = max(
            starts, key=lambda start: sum(bool(self._find(name, *start)) for name in tried)
        )

    def find(self, written: str) -> list[str]:
        """Return every file that the name may mean."""
        return self._find(written, self.folder, self._lost)

    def _find(self, written: str, folder: Path, lost: int) -> list[str]:
        # Not `Path.is_file`, which raises for a name that is too long.
        if os.path.isfile(exact := os.path.join(folder, os.path.expanduser(written))):  # noqa: PTH111, PTH113, PTH118
            return [exact]
        found = [str(folder)]
        for part in _parts(written)[lost if _is_absolute(written) else 0 :]:
            found = [entry for each in found for entry in self._in(each, part)]
        return list(filter(os.path.isfile, found))

    def _in(self, folder: str, name: str) -> list[str]:
        """Return the files of this name in the folder.

        Failing the name itself, they may have another letter case, or an image's suffix.
        """
        if folder not in self._listings:
            self._listings[folder] = listing = defaultdict(list, {"..": [".."]})
            with suppress(OSError):
                for entry in sorted(os.listdir(folder)):  # noqa: PTH208
                    stem, dot, suffix = _folded(entry).rpartition(".")
                    listing[_folded(entry)].append(entry)
                    if dot + suffix in SUFFIXES:
                        listing[stem].append(entry)
        alike = self._listings[folder].get(_folded(name), [])
        return [f"{folder}/{entry}" for entry in ([name] if name in alike else alike)]


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _is_absolute(written: str) -> bool:
    return bool(PureWindowsPath(written).anchor)


def _parts(written: str) -> tuple[str, ...]:
    """Return a path's parts between slashes of either kind, and after any drive."""
    return PureWindowsPath(written).parts[_is_absolute(written) :]
