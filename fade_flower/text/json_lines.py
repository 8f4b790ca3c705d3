"""A table as JSON Lines: an object on each line, whose keys are the columns."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from fade_flower.data.sheets import Sheet, read_text
from fade_flower.errors import FadeError

SUFFIXES = {".jsonl", ".ndjson"}


class JsonLines(Sheet):
    def __init__(self, path: Path) -> None:
        self.path = path
        # Not `splitlines`, which also breaks at characters that JSON allows inside a string.
        lines = enumerate(read_text(path).split("\n"), 1)
        self._objects = {at: self._parsed(at, line) for at, line in lines if line.strip()}
        if not self._objects:
            raise FadeError(f"data-dir: {path} is empty.")
        self._line = min(self._objects)
        self.header = list(dict.fromkeys(key for each in self._objects.values() for key in each))

    def _parsed(self, number: int, line: str) -> dict[str, Any]:
        try:
            if isinstance(found := json.loads(line), dict):
                return found
            reason = "it is no object"
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", "it is nested too deeply")
        raise FadeError(
            f"data-dir: line {number} of {self.path} cannot be read: {reason}. "
            'Write one object on each line, like {"text": "...", "label": "..."}.'
        )

    def rows(self, places: Mapping[str, int]) -> Iterator[tuple[int, dict[str, str]]]:
        for line in self._objects:
            yield line, {name: self._cell(line, self.header[at]) for name, at in places.items()}

    def _cell(self, line: int, key: str) -> str:
        value, where = self._objects[line].get(key), f"{key!r} on line {line} of {self.path}"
        if isinstance(value, dict | list):
            raise FadeError(f"data-dir: {where} is a list or an object. Give it one value.")
        cell = "" if value is None else value if isinstance(value, str) else json.dumps(value)
        try:
            cell.encode()
        except UnicodeEncodeError:
            raise FadeError(
                f"data-dir: {where} holds half of an emoji. Mend or remove it."
            ) from None
        return cell.strip()
