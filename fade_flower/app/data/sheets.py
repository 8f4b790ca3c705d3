"""Reading the columns of a CSV file as programs and spreadsheets save it, and as people type it."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, partial
from itertools import islice
from pathlib import Path

from fade_flower.app.data import names, quoting
from fade_flower.app.data.header import COMMENT, SEPARATORS, Column, find_header
from fade_flower.app.data.lines import check_count, read_lines, refuse_line, visible
from fade_flower.app.data.quoting import Record
from fade_flower.app.data.spellings import tidy_cell
from fade_flower.errors import FadeError, did_you_mean

__all__ = ["Column", "Sheet"]

FENCE = "```"


class Sheet:
    """Reads a table with a header. The first `expected` column is what its rows are about."""

    def __init__(self, path: Path, expected: Sequence[Column]) -> None:
        self.path, self._is_prose = path, expected[0].is_prose
        self.notes: list[str] = []
        """What was skipped or in doubt. It is complete once the rows have been read."""
        found, self._named_below = find_header(path, expected)
        self._line = found.line
        self._separator = found.separator if len(found.cells) > 1 else quoting.NO_SEPARATOR
        self._head = next(quoting.quoted_records(path, self._separator, self._line))
        self.header = [tidy_cell(cell) for cell in self._head.cells]

    def find(self, column: Column) -> int | None:
        """Return its place, or None if the user chose no name and no usual one is there."""
        places = column.places(self.header)
        if len(places) > 1:
            found = " or ".join(repr(self.header[at]) for at in places)
            advice = f"Set {column.setting} to the right one, or rename"
            raise FadeError(
                f"{column.setting}: on line {self._line} of {self.path}, it could be {found}. "
                f"{'Rename' if column.falls_back else advice} the others."
            )
        if column.chosen and not places:
            raise self.lacks(column)
        return places[0] if places else None

    def lacks(self, column: Column) -> FadeError:
        present = [cell for cell in self.header if cell]
        wanted = repr(column.chosen or column.setting.removesuffix("-column"))
        advice = f"Rename one to {wanted}" if column.falls_back else f"Set {column.setting} to one"
        other = f" If line {self._named_below} is the header, delete the lines above it."
        return FadeError(
            f"{column.setting}: {self.path} has no column {wanted}. Line {self._line} has "
            f"{names.listed([repr(cell[:60]) for cell in present], 20)}."
            f"{did_you_mean(column.chosen, present)} {advice} or, if they are not the columns' "
            f"names, add a row that names them.{other if self._named_below else ''}"
        )

    def rows(self, places: Mapping[str, int]) -> Iterator[tuple[int, dict[str, str]]]:
        """Yield each row's line and its cells, as written. The first place is the main column."""
        check_count(self.path, self._records())
        above = list(map(visible, islice(read_lines(self.path), self._line - 1)))
        # A table that was copied from a page of Markdown begins and ends with a fence.
        fence = FENCE if above and above[-1].startswith(FENCE) else None
        if titles := [line for line, text in enumerate(above, 1) if text.strip(f'"{SEPARATORS}')]:
            self._note_skipped(f"above the header on line {self._line}", titles)
        width, last, main = len(self.header), max(places.values()), next(iter(places.values()))
        named = [at for at, cell in enumerate(self.header) if cell]
        may_repeat = len(named) > 1 or not self._is_prose
        is_spaced = all(cell.startswith(" ") for cell in self._head.cells[1:]) and width > 1
        skipped = []
        for line, written, cells in self._records():
            is_short = len(cells) <= last
            is_repeat = may_repeat and self.header[main] in written and self._is_header(cells)
            if is_repeat or cells == [fence] or self._is_comment(cells, is_short=is_short):
                skipped.append(line)
                continue
            if problem := self._wrong_width(cells, main, named[-1]):
                refuse_line(self.path, line, problem)
                continue
            cells.extend([""] * (width - len(cells)))
            if is_spaced:
                cells[1:] = (cell.removeprefix(" ") for cell in cells[1:])
            yield line, {name: cells[at] for name, at in places.items()}
        if skipped:
            self._note_skipped("as comments or repeated headers", skipped)

    @cached_property
    def _is_quoted(self) -> bool:
        return quoting.uses_quotes(self.path, self._separator, self._head, self.notes)

    def _records(self) -> Iterator[Record]:
        """Yield the records below the header that are not empty."""
        quoted = partial(quoting.quoted_records, may_leave_out=True)
        read = quoted if self._is_quoted else quoting.plain_records
        records = read(self.path, self._separator, self._line)
        next(records)
        # In a single column, writers tell an empty text from an empty row by quoting it.
        is_single = self._is_prose and len(self.header) == 1
        return (r for r in records if any(map(visible, [r.written] if is_single else r.cells)))

    def _is_header(self, cells: list[str]) -> bool:
        return [visible(cell).strip('"') for cell in cells] == self.header

    def _is_comment(self, cells: list[str], *, is_short: bool) -> bool:
        """Return whether a row is a comment.

        A text may begin with `#`, so among texts a comment must also lack a needed cell.
        """
        first = cells[0].lstrip()
        if not first.startswith(("#", FENCE)) or any(map(visible, cells[1:])):
            return False
        return is_short or (not self._is_prose and bool(COMMENT.match(first)))

    def _wrong_width(self, cells: list[str], main: int, last_named: int) -> str:
        if len(cells) > len(self.header) and any(map(visible, beyond := cells[last_named + 1 :])):
            return (
                "has more cells than the header: "
                f"{next(filter(visible, beyond)).strip()[:200]!r} is in no column. "
                f'Put a value that holds {self._separator!r} in "quotes"'
            )
        if len(cells) <= main and self._is_prose:
            return (
                f"ends before the column {self.header[main]!r}. "
                'Put a value that holds a line break in "quotes"'
            )
        return ""

    def _note_skipped(self, reason: str, lines: list[int]) -> None:
        listed = names.listed([str(line) for line in lines])
        self.notes.append(f"Skipped these lines of {self.path}, {reason}: {listed}")
