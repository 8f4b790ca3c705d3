"""A table as JSON Lines: an object on each line, whose keys are the columns."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from fade_flower.app.data import names
from fade_flower.app.data.findings import leave_out
from fade_flower.app.data.lines import check_count, filled_lines, refuse_line
from fade_flower.app.data.sheets import Sheet
from fade_flower.errors import FadeError

SUFFIXES = {".jsonl", ".ndjson"}
HALF_EMOJI = re.compile("[\ud800-\udfff]")


class JsonLines(Sheet):
    def __init__(self, path: Path) -> None:
        self.path, self.notes, self._named_below = path, [], 0
        check_count(path, filled_lines(path))
        self._line = next((line for line, _ in filled_lines(path)), 0)
        if not self._line:
            raise FadeError(f"data-dir: {path} is empty.")
        self.header = list(dict.fromkeys(key for _, each in self._objects() for key in each))

    def rows(self, places: Mapping[str, int]) -> Iterator[tuple[int, dict[str, str]]]:
        keys = {name: self.header[at] for name, at in places.items()}
        main = next(iter(keys.values()))
        for line, found in self._objects():
            if found.get(main) is None:
                others = names.listed([repr(key[:60]) for key in found if found[key] is not None])
                problem = (
                    f"has no value for {main!r}, but has {others or 'none at all'}. "
                    'Give every line the same keys, and write an empty text as ""'
                )
                refuse_line(self.path, line, problem)
            elif all(self._is_cell(line, key, found.get(key)) for key in keys.values()):
                yield line, {name: _cell(found.get(key)) for name, key in keys.items()}

    def _objects(self) -> Iterator[tuple[int, dict[str, Any]]]:
        for line, written in filled_lines(self.path):
            try:  # Joined files keep their marks of byte order.
                if isinstance(found := json.loads(written.strip("\ufeff\x1a")), dict):
                    yield line, found
                    continue
                reason = "it is no object"
            except (ValueError, RecursionError) as error:
                reason = getattr(error, "msg", "it is nested too deeply, or has a huge number")
            advice = 'Write one object on each line, like {"text": "...", "label": "..."}'
            refuse_line(self.path, line, f"cannot be read: {reason}. {advice}")

    def _is_cell(self, line: int, key: str, value: object) -> bool:
        if isinstance(value, dict | list):
            problem = "is a list or an object. Give it one value"
        elif isinstance(value, str) and not value.isascii() and HALF_EMOJI.search(value):
            problem = "holds half of an emoji. Mend or remove it"
        else:
            return True
        if not leave_out(f"line {line} of {self.path}", f"{key!r} {problem}"):
            raise FadeError(f"data-dir: {key!r} on line {line} of {self.path} {problem}.")
        return False


def _cell(value: object) -> str:
    return value if isinstance(value, str) else "" if value is None else json.dumps(value)
