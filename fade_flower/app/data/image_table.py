"""A table whose rows name image files."""

import os
import re
from pathlib import Path

from fade_flower.app.data import names, spellings
from fade_flower.app.data.cache import digest
from fade_flower.app.data.image_files import ImageFiles
from fade_flower.app.data.locating import Locator
from fade_flower.app.data.sheets import Column
from fade_flower.app.data.table import LabelledRows, Row

PICTURE = "(image|img|photo|picture)"
FILE = ("file", f"{PICTURE}?(file|path|filepath|filename)s?", f"{PICTURE}(s|name|id)?", "id|name")
TOTAL = re.compile(r"(grand )?totals?:?|sum:?", re.IGNORECASE)


class ImageTable(LabelledRows, ImageFiles):
    CONTENT, NOUN = Column("file-column", FILE, is_prose=False), "image"

    def _take(self, rows: list[Row]) -> str:
        """Take the rows' files in the folders' order, and return a digest of their state."""
        rows.sort(
            key=lambda r: (names.natural(Path(r.content).stem), names.key(r.label), r.content)
        )
        self.files = [row.content for row in rows]
        return digest([*(row.role for row in rows), *self._stamps()])

    def _is_total(self, row: Row) -> bool:
        name = spellings.tidy_cell(row.content)
        return bool(TOTAL.fullmatch(name)) and not Locator(row.table, [name]).find(name)

    def _check_rows(self, rows: list[Row]) -> None:
        for row in rows:
            row.content = spellings.tidy_cell(row.content)
        locator = Locator(rows[0].table, [row.content for row in rows])
        for row in rows:
            self._check_values(row)
            self._locate(row, locator)

    def _locate(self, row: Row, locator: Locator) -> None:
        found = locator.find(row.content) if row.content else []
        if len(found) > 1:
            self._reject(row, f"{row.content!r} could be {' or '.join(found)}. Say which")
        elif not found:
            reason = f"there is no file {row.content!r} in {locator.folder}"
            self._reject(row, reason if row.content else "it names no file")
        row.content = os.path.normpath(found[0]) if len(found) == 1 else ""

    def _check_repeats(self, rows: list[Row]) -> None:
        """Reject a file that is listed twice.

        A repeat would weigh double, contradict its label, or be both trained and tested on.
        """
        first: dict[str, Row] = {}
        for row in rows:
            if row.content and (other := first.setdefault(row.content, row)) is not row:
                self._reject(row, f"{row.content} is also on {other}")
