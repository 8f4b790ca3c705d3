"""Reading the columns of a CSV file as spreadsheets save it, and as people type it."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from fade_flower.data import names
from fade_flower.errors import FadeError, did_you_mean

MAX_BYTES = 2**28
MAX_TITLE_ROWS = 100
DELIMITERS = ",;\t|"
# Marks of byte order and of direction, spaces of no width, a DOS file's end, a terminal's colours.
INVISIBLE = re.compile("[\ufeff\u200b\u200e\u200f\u202a\u202c\u2060\x1a]|\x1b\\[[0-9;]*m")
# How a spreadsheet is told to keep a cell's leading zeros.
AS_TEXT = re.compile(r'^="(.*)"$')
SAVE_AS = 'Save it as "CSV UTF-8"'

Row = tuple[int, list[str]]
"""The line on which it begins, and its cells."""


class Column(NamedTuple):
    setting: str
    usual: Sequence[str]
    """Patterns for its header, in letters and digits alone. An earlier one wins."""
    chosen: str = ""

    def places(self, header: Sequence[str]) -> list[int]:
        if self.chosen and self.chosen in header:
            return [at for at, cell in enumerate(header) if cell == self.chosen]
        for pattern in [re.escape(_plain(self.chosen))] if self.chosen else self.usual:
            if found := [at for at, c in enumerate(header) if re.fullmatch(pattern, _plain(c))]:
                return found
        return []


class Sheet:
    """Its header is the row near the top that names the most of the `expected` columns."""

    def __init__(self, path: Path, expected: Sequence[Column]) -> None:
        self.path, self._text = path, read_text(path)

        def likeness(candidate: tuple[str, Row]) -> tuple[int, ...]:
            _, (line, cells) = candidate
            named = sum(bool(column.places(cells)) for column in expected)
            width = sum(map(bool, cells))
            # With no known name, the first row of several cells is the likeliest header.
            return (named, width) if named else (0, width > 1, -line, width)

        candidates = [(each, row) for each in DELIMITERS for row in self._top(each)]
        if not candidates or not re.search(r"\w", self._text):
            raise FadeError(f"data-dir: {path} is empty.")
        self._delimiter, (self._line, self.header) = max(candidates, key=likeness)

    def find(self, column: Column) -> int | None:
        """Its place. None if the user chose no name, and no usual one is there."""
        places = column.places(self.header)
        if len(places) > 1:
            found = " or ".join(repr(self.header[at]) for at in places)
            raise FadeError(
                f"{column.setting}: on line {self._line} of {self.path}, it could be {found}. "
                f"Set {column.setting} to the right one, or rename the others."
            )
        if column.chosen and not places:
            raise self.lacks(column)
        return places[0] if places else None

    def lacks(self, column: Column) -> FadeError:
        present = [cell for cell in self.header if cell]
        wanted = repr(column.chosen or column.setting.removesuffix("-column"))
        return FadeError(
            f"{column.setting}: {self.path} has no column {wanted}. Line {self._line} has "
            f"{names.listed([repr(cell[:60]) for cell in present], 20)}."
            f"{did_you_mean(column.chosen, present)} Set {column.setting} to one of them or, if "
            "they are not the columns' names, add a row that names them."
        )

    def rows(self, places: Mapping[str, int]) -> Iterator[tuple[int, dict[str, str]]]:
        """Those below the header, without comments and the repeated headers of joined files."""
        width = len(self.header)
        for line, cells in self._rows(self._delimiter, self._text, strict=True, start=self._line):
            is_comment = cells[0].startswith(("#", "```")) and not any(cells[1:])
            if cells == self.header or is_comment:
                continue
            if any(cells[width:]):
                raise FadeError(
                    f"data-dir: line {line} of {self.path} has more cells than the header: "
                    f"{next(filter(None, cells[width:]))!r} is in no column. "
                    f'Put a value that holds {self._delimiter!r} in "quotes".'
                )
            cells += [""] * (width - len(cells))
            yield line, {name: cells[at] for name, at in places.items()}

    def _top(self, delimiter: str) -> Iterator[Row]:
        with suppress(FadeError):  # Under the wrong delimiter, a quote may never close.
            rows = self._rows(delimiter, self._text[: 2**20], strict=False)
            yield from islice(rows, MAX_TITLE_ROWS + 1)

    def _rows(self, delimiter: str, text: str, *, strict: bool, start: int = 1) -> Iterator[Row]:
        """Strictly, since a quote that is left open would swallow the rows after it."""
        padding = re.compile(f'" +(?=[{delimiter}\r\n]|$)')
        lines = islice(io.StringIO(text, newline=""), start - 1, None)
        unpadded = (padding.sub('"', each) for each in lines)
        reader = csv.reader(unpadded, delimiter=delimiter, skipinitialspace=True, strict=strict)
        line = start
        try:
            for row in reader:
                if any(cells := [AS_TEXT.sub(r"\1", cell.strip()) for cell in row]):
                    yield line, cells
                line = start + reader.line_num
        except csv.Error as error:
            raise FadeError(
                f"data-dir: the row on line {line} of {self.path} is not valid CSV: {error}. "
                'Close each "quote", and double any that is part of a value.'
            ) from None


def _plain(header: str) -> str:
    folded = unicodedata.normalize("NFKC", header).casefold()
    return re.sub(r"[\W_]", "", folded) or folded


def read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise FadeError(f"data-dir: {path} is over the limit of {MAX_BYTES:,} bytes.")
        text = path.read_bytes().decode()
    except OSError as error:
        raise FadeError(f"data-dir: cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        lines = error.object[: error.end].splitlines()
        raise FadeError(
            f"data-dir: {path} is not UTF-8: line {len(lines)} has "
            f"{repr(lines[-1][-40:])[1:]}. {SAVE_AS}."
        ) from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise FadeError(f"data-dir: {path} is not UTF-8: line {line} has a zero byte. {SAVE_AS}.")
    return INVISIBLE.sub("", text)
