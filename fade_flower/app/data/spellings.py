"""A label or a client in a table's cell, which a spreadsheet may have written its own way."""

import re
from collections.abc import Iterator, Mapping
from decimal import Decimal

from fade_flower.app.data import names
from fade_flower.app.data.lines import visible

# What spreadsheets, R, pandas and databases write in place of a value.
NO_VALUE = re.compile(r"|n/?a|<na>|nan|null|\\n|#n/a|#name\?|#[a-z/0]+!", re.IGNORECASE)
NUMBER = re.compile(r"[-+]?[0-9]{1,30}([.,][0-9]{1,30})?([eE][-+][0-9]{1,2})?")
GROUPED = re.compile(r"[-+]?[1-9][0-9]{0,2}([ ',.])[0-9]{3}(\1[0-9]{3})*")
FULL_WIDTH = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}
# From here on, a spreadsheet saves only the first digits of a number, with an exponent.
ROUNDED_FROM = 10**11
# How a spreadsheet is told to keep a cell's leading zeros.
AS_TEXT = re.compile(r'^="(.*)"$')
BRACKETED = re.compile(r"[\[({].*[,;].*[\])}]|\[(['\"]).*\1 +\1.*\1\]|\[ *\d+( +\d+)+ *\]")


def tidy_cell(cell: str) -> str:
    """Return a cell that holds a name, without what only surrounds or decorates the name."""
    return AS_TEXT.sub(r"\1", visible(cell))


def plain(value: str) -> str:
    """Return a cell's value in one plain spelling.

    Whole numbers often come back as `1.0`, `1,00`, `1E+00` or `1 200`.
    """
    text = _tidy(value)
    if (grouped := GROUPED.fullmatch(text)) and (grouped[1] in " '" or grouped[2]):
        return text.replace(grouped[1], "")
    number = _number(text)
    if number is not None and re.search("[.,eE]", text) and number == int(number):
        return str(int(number))
    return text


def ambiguities(places: Mapping[str, object]) -> Iterator[tuple[str, str]]:
    """Yield each of a column's values that has two meanings, or may be another, with the reason."""
    seen: dict[object, str] = {}
    for value in places:
        text, name = _tidy(value), plain(value)
        number = _number(name)
        if GROUPED.fullmatch(text) and text[:-4] == name:
            yield value, f"{value!r} could be {name} or {name}000. Write it in plain digits"
        elif number is not None and "e" in text.lower() and number >= ROUNDED_FROM:
            yield value, f"{value!r} may have lost digits. Format the column as text"
        meanings = [names.key(name.rstrip(".")) if number is None else number]
        meanings += [Decimal(re.sub("[.,]", "", name))] if GROUPED.fullmatch(name) else []
        for other in dict.fromkeys(seen.setdefault(meaning, value) for meaning in meanings):
            if names.key(plain(other)) != names.key(name):
                where = places[other]
                yield value, f"{value!r} may or may not be {other!r} on {where}. Respell one"


def lists(places: Mapping[str, object]) -> Iterator[tuple[str, str]]:
    """Yield each label that may be a list, such as `4,27` or `joy|anger`, with the reason."""
    known = {names.key(plain(value)) for value in places if not re.search("[,;|]", value)}
    for value in places:
        text = _tidy(value)
        parts = re.split(r" *[,;|] *| (?=\d+\b)(?<=\d )", text)
        if len(parts) < 2 and not BRACKETED.fullmatch(text):
            continue
        is_known = [names.key(part) in known for part in parts]
        if all(re.fullmatch("0|[1-9][0-9]*", part) for part in parts):
            is_list = any(is_known) or not plain(value).isdigit()
        elif _number(text) is not None or GROUPED.fullmatch(text):
            is_list = False  # No list writes a label as `00`.
        else:  # A name may hold a comma, as in "maillot, tank suit".
            is_list = all(is_known) or (any(is_known) and not re.search("[,;|] |\\d \\d", text))
        if is_list or BRACKETED.fullmatch(text):
            yield (
                value,
                (
                    f"{value!r} could be several labels, and a row may have only one. "
                    "Keep one. Write a fraction with a point, and a name without that separator"
                ),
            )


def _tidy(value: str) -> str:
    return " ".join(value.translate(FULL_WIDTH).split())


def _number(text: str) -> Decimal | None:
    return Decimal(text.replace(",", ".")) if NUMBER.fullmatch(text) else None
