"""A table as JSON Lines: an object on each line, whose keys are the columns."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from fade_flower.app.data import names
from fade_flower.app.data.lines import check_count, filled_lines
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
                raise FadeError(
                    f"data-dir: line {line} of {self.path} has no value for {main!r}, but has "
                    f"{others or 'none at all'}. Give every line the same keys, and write an "
                    'empty text as "".'
                )
            yield line, {name: self._cell(line, key, found.get(key)) for name, key in keys.items()}

    def _objects(self) -> Iterator[tuple[int, dict[str, Any]]]:
        for line, written in filled_lines(self.path):
            try:  # Joined files keep their marks of byte order.
                if isinstance(found := json.loads(written.strip("\ufeff\x1a")), dict):
                    yield line, found
                    continue
                reason = "it is no object"
            except (ValueError, RecursionError) as error:
                reason = getattr(error, "msg", "it is nested too deeply, or has a huge number")
            raise FadeError(
                f"data-dir: line {line} of {self.path} cannot be read: {reason}. "
                'Write one object on each line, like {"text": "...", "label": "..."}.'
            )

    def _cell(self, line: int, key: str, value: object) -> str:
        if isinstance(value, dict | list):
            problem = "is a list or an object. Give it one value"
        elif not isinstance(value, str):
            return "" if value is None else json.dumps(value)
        elif value.isascii() or not HALF_EMOJI.search(value):
            return value
        else:
            problem = "holds half of an emoji. Mend or remove it"
        raise FadeError(f"data-dir: {key!r} on line {line} of {self.path} {problem}.")
