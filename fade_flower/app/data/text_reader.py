"""Tables that give each text, its label, and perhaps its client: CSV files, or JSON Lines."""

import json
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from pathlib import Path

import numpy as np

from fade_flower.app.data import json_lines, names, own, table
from fade_flower.app.data.cache import digest
from fade_flower.app.data.content import Keys, as_keys, text_key
from fade_flower.app.data.findings import as_device
from fade_flower.app.data.lines import visible
from fade_flower.app.data.loaded import Loaded
from fade_flower.app.data.on_device import noted, usable
from fade_flower.app.data.reader import Holdings, Reader, classes_in, holdings_of, warning_of
from fade_flower.app.data.sheets import Column, Sheet
from fade_flower.app.data.source import ANY_SHAPE
from fade_flower.core.data.samples import Dataset, DataSpec, Samples, Withheld
from fade_flower.errors import FadeError
from fade_flower.federation.settings import Settings
from fade_flower.methods.text.samples import Texts

TEXT = (
    "text",
    "(sentence|utterance|question|query|message|review|comment|content|body|tweet|document)(text)?s?",
)


def tidy_text(text: str) -> str:
    """Return a text as a model sees it: with no space around it, and one kind of line end."""
    return text.strip().replace("\r\n", "\n")


class TextTable(table.LabelledRows):
    CONTENT, NOUN = Column("text-column", TEXT), "text"
    SUFFIXES = table.SUFFIXES | json_lines.SUFFIXES

    @staticmethod
    def sheet(path: Path, expected: Sequence[Column]) -> Sheet:
        is_json = path.suffix.lower() in json_lines.SUFFIXES
        return json_lines.JsonLines(path) if is_json else Sheet(path, expected)

    def _take(self, rows: list[table.Row]) -> str:
        for row in rows:
            row.content = tidy_text(row.content)
        # Invisible marks come and go with editors, so they change neither order nor version.
        key = cache(names.key)
        rows.sort(key=lambda r: (visible(r.content), key(r.label), r.client, r.role, r.content))
        self.texts = [row.content for row in rows]
        return digest(map(visible, self.texts))


class LoadedTexts(Loaded):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.texts = [tidy_text(str(text)) for text in self.contents()]


def _keys_of(texts: Sequence[str], rows: Container[int]) -> Keys:
    return as_keys(text_key(text) for row, text in enumerate(texts) if row in rows)


class TextReader(Reader):
    table = TextTable

    def spec(self, settings: Settings) -> DataSpec:
        return _spec_of(_own_table(settings), settings)

    def dataset(
        self,
        settings: Settings,
        spec: DataSpec | None,
        *,
        warn: bool,
        withheld: Withheld | None = None,
    ) -> Dataset:
        rows = _own_table(settings)
        rows.notes += own.untested_classes(rows, TextTable.NOUN)
        with warning_of(rows) if warn else nullcontext():
            return _dataset(rows, spec or _spec_of(rows, settings))

    def holdings(self, data_dir: str, config: Mapping[str, object]) -> Holdings:
        with _on_device(data_dir, config) as rows:
            return holdings_of(rows, ANY_SHAPE, partial(_keys_of, rows.texts))

    def agreed_shape(self, shapes: Sequence[Sequence[int]], settings: Settings) -> tuple[int, ...]:
        return (settings.text_length,)

    def on_device(self, data_dir: str, settings: Settings, spec: DataSpec) -> Dataset:
        with _on_device(data_dir, settings.written()) as rows:
            return usable(_dataset(rows, spec, any_class=True), rows, TextTable.NOUN)

    def _alone(self, data_dir: str, settings: Settings) -> Dataset:
        with _on_device(data_dir, settings.written()) as rows:
            return _dataset(rows, DataSpec((settings.text_length,), classes_in(rows)))

    def dataset_at(self, path: Path, expected: str) -> str:
        return "table"

    def write(self, parts: Mapping[str, Samples], spec: DataSpec, folder: Path) -> None:
        """Write the texts as JSON Lines, in which no spreadsheet takes a text for a formula."""
        for role, samples in parts.items():
            pairs = zip(samples.store[samples.rows], samples.labels, strict=True)
            objects = ({"text": text, "label": spec.classes[label]} for text, label in pairs)
            if lines := "".join(json.dumps(each, ensure_ascii=False) + "\n" for each in objects):
                (folder / f"{role}.jsonl").write_text(lines, "utf-8")

    def fitted(self, spec: DataSpec, settings: Settings) -> DataSpec:
        return DataSpec((settings.text_length,), spec.classes)

    def made_up(self, spec: DataSpec, count: int) -> Samples:
        [length] = spec.shape
        return Texts.of(["a " * length] * count, np.arange(count) % len(spec.classes), length)


@contextmanager
def _on_device(data_dir: str, config: Mapping[str, object]) -> Iterator[TextTable]:
    with as_device():
        rows = TextTable(Path(data_dir), TextTable.columns_in(config), by_client=False)
        with noted(rows, TextTable.NOUN):
            yield rows


def _own_table(settings: Settings) -> TextTable | LoadedTexts:
    if settings.loads_dataset:
        return LoadedTexts(settings)
    columns = TextTable.columns_in(settings.written())
    return TextTable(Path(settings.data_dir), columns, by_client=settings.reads_clients)


def _spec_of(rows: TextTable | LoadedTexts, settings: Settings) -> DataSpec:
    if isinstance(rows, LoadedTexts):
        return rows.spec((settings.text_length,))
    trained = {item.label for item in rows.items if item.role == "train"}
    if len(classes := names.agreed_classes(trained, rows.path)) < 2:
        raise FadeError(f"label-column: {rows.path} has only the class {classes[0]!r}.")
    return DataSpec((settings.text_length,), classes)


def _dataset(rows: TextTable | LoadedTexts, spec: DataSpec, *, any_class: bool = False) -> Dataset:
    labels = own.label_numbers(rows, spec.classes, unlabelled=any_class, noun=TextTable.NOUN)
    texts, keys = (
        Texts.of(rows.texts, labels, *spec.shape),
        _keys_of(rows.texts, range(len(labels))),
    )
    return own.by_role(rows, spec, texts, rows.version, keys)
