"""Finding a table's header and its separator, by the names of the columns that are expected."""

import csv
import re
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import islice, takewhile
from pathlib import Path
from typing import NamedTuple

from fade_flower.app.data.lines import read_lines, visible
from fade_flower.errors import FadeError

SEPARATORS = ",;\t|"
MAX_TITLE_ROWS, MOST_CHARACTERS_SEARCHED = 100, 2**17
COMMENT = re.compile(r"#+(\s|$)|```|sep=")


class Column(NamedTuple):
    setting: str
    usual: Sequence[str]
    """Patterns for its header, in letters and digits alone. An earlier one wins."""
    chosen: str = ""
    is_prose: bool = True
    """Whether a cell may hold any text, even an empty one or one that looks like a comment."""
    falls_back: bool = False
    """Whether a usual name will do where the chosen one is missing."""

    def places(self, header: Sequence[str]) -> list[int]:
        return self.match(header)[1]

    def match(self, header: Sequence[str]) -> tuple[int, list[int]]:
        """Return the rank of the best name that the header has, from 0, and where it stands."""
        if self.chosen and self.chosen in header:
            return 0, [at for at, cell in enumerate(header) if cell == self.chosen]
        patterns = [re.escape(_plain(self.chosen))] if self.chosen else []
        patterns += self.usual if self.falls_back or not self.chosen else []
        plain = [_plain(cell) for cell in header]
        for rank, pattern in enumerate(patterns):
            if found := [at for at, cell in enumerate(plain) if re.fullmatch(pattern, cell)]:
                return rank, found
        return len(patterns), []


class Candidate(NamedTuple):
    """Holds a row near the top of a file, as one separator cuts it."""

    line: int
    separator: str
    cells: list[str]
    named: int
    """How many of the expected columns it names. It is 0 unless it names the first of them."""
    rank: int
    is_apart: bool
    """Whether empty rows set it apart from what is above."""
    may_be_header: bool
    """Whether all above it can be told from rows of data."""


def find_header(path: Path, expected: Sequence[Column]) -> tuple[Candidate, int]:
    """Return the first row that names the first expected column and has only titles above it.

    If there is none, return the likeliest header for a message, and the line of a row that names
    the column below rows of data. Otherwise that line is 0.
    """
    top, room = [], MOST_CHARACTERS_SEARCHED
    for line in islice(read_lines(path), 100 * MAX_TITLE_ROWS):
        top.append(line[:room].replace("\r", ""))
        if (room := room - len(line)) <= 0:
            break
    every = (row for separator in SEPARATORS for row in _candidates(top, separator, expected))
    by_line = {row.line: row for row in sorted(every, key=lambda r: (r.named, len(r.cells)))}
    if not by_line or not any(re.search(r"\w", line) for line in top):
        raise FadeError(f"data-dir: {path} is empty.")
    rows = sorted(by_line.values(), key=lambda row: (bool(COMMENT.match(row.cells[0])), row.line))
    if not (possible := [row for row in rows if row.named and row.may_be_header]):
        above = list(takewhile(lambda row: not row.named, rows))
        likeliest = next((row for row in above[:3] if _filled(row.cells) > 1), above[0])
        return likeliest, next((row.line for row in rows if row.named), 0)
    header = possible[0]
    for row in possible[1:]:
        # A title such as "Reviews" names a column too, but a wider or fuller header follows it.
        if row.line < header.line or (row.rank and not header.rank):
            continue
        is_wider = len(header.cells) == 1 < len(row.cells)
        if row.named > header.named or (is_wider and (row.rank < header.rank or row.is_apart)):
            header = row
        elif is_wider:
            raise FadeError(
                f"data-dir: the header of {path} could be line {header.line} or line {row.line}. "
                "If the first is a title, delete it. Otherwise put the second in quotes."
            )
    return header, 0


def _candidates(top: list[str], separator: str, expected: Sequence[Column]) -> Iterator[Candidate]:
    rows = list(islice(_rows(top, separator), 2 * MAX_TITLE_ROWS))
    for at, (line, gap, cells) in enumerate(rows[: MAX_TITLE_ROWS + 1]):
        rank, places = expected[0].match(cells)
        if not places:
            yield Candidate(line, separator, cells, 0, rank, False, False)
            continue
        named = sum(bool(column.places(cells)) for column in expected)
        above = [row for _, _, row in rows[:at] if not COMMENT.match(row[0])]
        below = rows[at + 1 :]
        is_apart = bool(at and below) and gap > below[0][1]
        heads_rows = 2 * sum(len(row) >= min(2, len(cells)) for _, _, row in below) > len(below)
        # A row as full as the header could be data. Two of three signs make it a title.
        as_full = sum(_filled(row) >= _filled(cells) for row in above)
        is_certain = named > 1 or (rank == 0 and _filled(cells) == 1)
        are_titles = not as_full or is_certain + is_apart + (as_full == 1) >= 2
        may_be = not above or (are_titles and heads_rows and not cells[0].isdigit())
        yield Candidate(line, separator, cells, named, rank, is_apart, may_be)


def _rows(lines: list[str], separator: str) -> Iterator[tuple[int, int, list[str]]]:
    """Yield each filled row's line, the number of empty rows above it, and its cells."""
    reader, line, gap = csv.reader(lines, delimiter=separator, skipinitialspace=True), 1, 0
    for row in reader:
        if any(cells := [visible(cell) for cell in row]):
            yield line, gap, cells
        line, gap = reader.line_num + 1, 0 if any(cells) else gap + 1


def _filled(cells: list[str]) -> int:
    return sum(map(bool, cells))


def _plain(header: str) -> str:
    folded = unicodedata.normalize("NFKC", header).casefold()
    return re.sub(r"[\W_]", "", folded) or folded
