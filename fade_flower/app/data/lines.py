"""Reading a user's text file one line at a time, within the limits of a table."""

import re
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path

from fade_flower.app.data.findings import leave_out
from fade_flower.errors import FadeError
from fade_flower.federation.data.limits import MAX_IMAGES

MAX_BYTES, MAX_ROW_LENGTH, MAX_ROWS = 2**28, 2**24, MAX_IMAGES
SAVE_AS = 'Save it as "CSV UTF-8"'
NOT_UTF8 = re.compile("[\0\udc80-\udcff]")
# Marks of byte order and of direction, spaces of no width, a DOS file's end, a terminal's colours.
INVISIBLE = re.compile("[\ufeff\u200b\u200e\u200f\u202a\u202c\u2060\x1a]|\x1b\\[[0-9;]*m")


def visible(text: str) -> str:
    """Return the text without invisible marks, and without the spaces around it."""
    return (text if text.isprintable() else INVISIBLE.sub("", text)).strip()


def refuse_line(path: Path, line: int, problem: str) -> None:
    """Raise FadeError, unless a device reads the table. That leaves the line out."""
    if not leave_out(f"line {line} of {path}", f"it {problem.partition('. ')[0]}"):
        raise FadeError(f"data-dir: line {line} of {path} {problem}.")


def read_lines(path: Path, *, has_header: bool = True) -> Iterator[str]:
    """Yield each line with its end, which is a line feed unless an old Mac wrote the file.

    A line that a device leaves out is blank. Only its end shows that a row of CSV is all there.
    """
    opened = partial(path.open, encoding="utf-8-sig", errors="surrogateescape")
    try:
        if path.stat().st_size > MAX_BYTES:
            raise FadeError(f"data-dir: {path} is over the limit of {MAX_BYTES:,} bytes.")
        with opened(newline="\n") as file:
            has_return = "\r" in (first := file.readline(MAX_ROW_LENGTH)).rstrip("\r\n")
            is_from_mac = has_return and (has_header or first[-1] != "\n" or not file.read(1))
        with opened(newline="" if is_from_mac else "\n") as file:
            for number, line in enumerate(iter(partial(file.readline, MAX_ROW_LENGTH + 1), ""), 1):
                found = ("\0" in line or not line.isascii()) and NOT_UTF8.search(line)
                is_open = has_header and line[-1] not in "\r\n" and number > 1 and visible(line)
                if (found or is_open) and len(line) <= MAX_ROW_LENGTH:
                    reason = "it is not UTF-8" if found else "it has no line end yet"
                    if leave_out(f"line {number} of {path}", reason):
                        yield "\n"
                        continue
                if found:
                    end = line[: found.end()].encode(errors="surrogateescape")[-40:]
                    raise FadeError(
                        f"data-dir: {path} is not UTF-8: line {number} has "
                        f"{'a zero byte' if found[0] == chr(0) else repr(end)[1:]}. {SAVE_AS}."
                    )
                if len(line) > MAX_ROW_LENGTH:
                    raise FadeError(
                        f"data-dir: line {number} of {path} is over the limit of "
                        f"{MAX_ROW_LENGTH:,} characters."
                    )
                yield line
    except OSError as error:
        raise FadeError(f"data-dir: cannot read {path}: {error.strerror}.") from None


def filled_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yield the number and the text of each line that is not blank."""
    lines = enumerate(read_lines(path, has_header=False), 1)
    return ((number, line.rstrip("\r\n")) for number, line in lines if visible(line))


def check_count(path: Path, rows: Iterable[object]) -> None:
    """Refuse too many rows before any is kept. They are counted only if the lines are too many."""
    if all(any(islice(each, MAX_ROWS, None)) for each in (read_lines(path), rows)):
        raise FadeError(f"data-dir: {path} has over {MAX_ROWS:,} rows.")
