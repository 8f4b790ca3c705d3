"""Cutting a table's lines into cells, with quotes that either enclose a cell or are plain text."""

import csv
import re
from collections import Counter, deque
from collections.abc import Iterator
from enum import Enum, auto
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from fade_flower.app.data.findings import leave_out
from fade_flower.app.data.lines import MAX_ROW_LENGTH, MAX_ROWS, read_lines
from fade_flower.errors import FadeError

NO_SEPARATOR = "\0"
"""The separator of a table with one column. No file that is read holds it."""
# `csv` would end a row at a carriage return inside a line. No UTF-8 holds this stand-in.
RETURN = "\ud800"
QUOTED = r'"(?:[^"]++|"")*+"'
ADVICE = "To settle it, save the table with every cell in quotes, also those of the header"


class Record(NamedTuple):
    line: int
    written: str
    cells: list[str]


class InvalidQuotes(FadeError):
    """This is raised if a cell opens with a quote, and does not end with one."""


class Sign(Enum):
    """Says what one record shows about the quotes in its file."""

    NONE = auto()
    ENCLOSING = auto()
    """A quote is doubled, or the lines make no rows unless the quotes enclose cells."""
    PLAIN = auto()
    """A quote stands where no writer of CSV leaves one."""
    NEEDLESS = auto()
    """Quotes surround a cell that needs none."""
    EITHER = auto()
    TWO_ROWS = auto()
    MANY_ROWS = auto()
    """Quotes surround lines that would also be rows of their own."""


def plain_records(path: Path, separator: str, start: int) -> Iterator[Record]:
    """Yield a record for each line from `start` on. A quote is a character like any other."""
    for number, line in islice(enumerate(read_lines(path), 1), start - 1, None):
        yield Record(number, line, line.rstrip("\r\n").split(separator))


def quoted_records(
    path: Path, separator: str, start: int, *, may_leave_out: bool = False
) -> Iterator[Record]:
    """Yield the records from line `start` on, by the rules of CSV. Spaces may surround quotes.

    With `may_leave_out`, a device goes on from the line after one whose quote is not closed.
    """
    padded = re.compile(f"(?<![^{separator}]) *+({QUOTED}?) *")
    taken: list[str] = []
    unread, put_back = islice(read_lines(path), start - 1, None), deque[str]()

    def lines() -> Iterator[str]:
        while line := put_back.popleft() if put_back else next(unread, ""):
            inside = '"' * bool(taken)  # A record's later lines begin inside a quote.
            taken.append(line)
            if '" ' in line or ' "' in line:
                line = padded.sub(r"\1", inside + line)[len(inside) :]
            yield line.replace("\r", RETURN, line.rstrip("\r\n").count("\r"))

    csv.field_size_limit(max(MAX_ROW_LENGTH, csv.field_size_limit()))
    number = start
    while True:
        try:
            for cells in csv.reader(lines(), delimiter=separator, strict=True):
                if "\r" in (written := "".join(taken)).rstrip("\r\n"):
                    cells[:] = (cell.replace(RETURN, "\r") for cell in cells)
                yield Record(number, written, cells)
                number += len(taken)
                taken.clear()
            return
        except csv.Error:
            problem = "a quote opens a cell and does not close it"
            if not (may_leave_out and leave_out(f"line {number} of {path}", problem)):
                raise InvalidQuotes(
                    f"data-dir: the row on line {number} of {path} is not valid CSV: {problem}. "
                    'Put "quotes" around the whole cell, and double those inside.'
                ) from None
        put_back.extendleft(reversed(taken[1:]))
        number += 1
        taken.clear()


def uses_quotes(path: Path, separator: str, header: Record, notes: list[str]) -> bool:
    """Tell whether quotes enclose cells, and add a note if the other reading is possible too.

    They do in CSV. Tabs and bars are often written with no quoting, so there the rows decide.
    """
    with path.open("rb") as file:
        if not any(b'"' in piece for piece in iter(partial(file.read, 2**20), b"")):
            return False  # Both readings agree, and this one is quicker.
    if any(cell.lstrip().startswith('"') for cell in header.written.split(separator)):
        return True
    is_csv = separator in ",;" or (separator == NO_SEPARATOR and path.suffix.lower() != ".tsv")
    count, first = Counter[Sign](), dict[Sign, int]()
    try:
        records = quoted_records(path, separator, header.line + 1)
        for record in islice((each for each in records if each.cells), MAX_ROWS):
            sign = _sign(record, separator, len(header.cells))
            if is_csv and sign in (Sign.ENCLOSING, Sign.EITHER):
                return True
            count[sign] += 1
            first.setdefault(sign, record.line)
    except InvalidQuotes:
        return is_csv

    def where(sign: Sign) -> str:
        return f"the quotes on line {first[sign]} of {path} could enclose a cell, or be plain text"

    if is_csv:
        is_single = separator == NO_SEPARATOR  # There, any text of two lines is also two rows.
        is_quoted, doubt = (
            True,
            Sign.MANY_ROWS if is_single or count[Sign.MANY_ROWS] else Sign.TWO_ROWS,
        )
    elif count[Sign.ENCLOSING]:
        is_quoted = count[Sign.ENCLOSING] >= count[Sign.PLAIN]
        doubt = Sign.PLAIN if count[Sign.PLAIN] or separator == NO_SEPARATOR else Sign.MANY_ROWS
    elif count[Sign.PLAIN] or (count[Sign.NEEDLESS] and count[Sign.NONE]):
        return False
    elif count[Sign.MANY_ROWS] and separator != NO_SEPARATOR:
        is_quoted, doubt = False, Sign.MANY_ROWS
    elif joins := [sign for sign in (Sign.MANY_ROWS, Sign.TWO_ROWS) if count[sign]]:
        raise FadeError(f"data-dir: {where(joins[0])} in rows of their own. {ADVICE}.")
    else:
        is_quoted, doubt = True, Sign.EITHER if count[Sign.EITHER] else Sign.NEEDLESS
    if count[doubt]:
        reading = "enclosing it" if is_quoted else "text"
        notes.append(f"Check the table: {where(doubt)}. They are read as {reading}. {ADVICE}")
    return is_quoted


def _sign(record: Record, separator: str, width: int) -> Sign:
    if '"' not in record.written:
        return Sign.NONE
    enclosed = re.compile(f"(?<![^{separator}]) *+({QUOTED})")
    if '"' in enclosed.sub("", record.written):
        return Sign.PLAIN
    cells = [cell[1:-1] for cell in enclosed.findall(record.written)]
    lines = [line for line in record.written.split("\n") if line.strip("\r")]
    rows = [line for line in lines if line.count(separator) == width - 1]
    # A few short rows may lie among them. Indented lines of a text only look like rows.
    are_most = sum(not row.startswith(separator) for row in rows) > max(2, len(lines) // 2)
    if rows != lines and not are_most:
        return Sign.ENCLOSING
    if len(lines) > 1:
        return Sign.MANY_ROWS if len(lines) > 2 else Sign.TWO_ROWS
    if any('"' in cell for cell in cells):
        return Sign.ENCLOSING
    is_needed = any(re.search(r"^$|^\s|\s$|[,;\t\r]", cell) for cell in cells)
    return Sign.EITHER if is_needed else Sign.NEEDLESS
