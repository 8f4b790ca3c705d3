"""Classifying texts that are typed, or that lie in files."""

import logging
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fade_flower.app.data.lines import check_count, filled_lines
from fade_flower.app.data.sheets import Column
from fade_flower.app.data.table import LABEL
from fade_flower.app.data.text_reader import TextTable, tidy_text
from fade_flower.app.runs.prediction import Given
from fade_flower.core.file_names import legible
from fade_flower.core.models.architecture import Architecture, Tensors
from fade_flower.errors import FadeError
from fade_flower.federation.settings import Settings
from fade_flower.methods.text.samples import Texts

log = logging.getLogger(__name__)

LINES = ".txt"
READABLE = LINES, *sorted(TextTable.SUFFIXES)
# These are not read, but their names help to tell the header from a title or a text.
OTHER_COLUMNS = Column("label", LABEL), Column("id", ("id|idx|index",))


class GivenTexts(Given):
    def __init__(
        self, given: Sequence[str], settings: Settings, architecture: Architecture, tensors: Tensors
    ) -> None:
        self.problems, texts = [], []
        for each in given:
            try:
                texts += _texts_in(each, settings.text_column)
            except FadeError as error:
                self.problems.append(re.sub("^(data-dir|text-column): ", "", str(error)))
        labels = np.zeros(len(texts), np.int64)
        self._written, texts = texts, list(map(tidy_text, texts))
        self._texts = Texts.of(texts, labels, *architecture.spec.shape).for_model(tensors)
        if cut := self._texts.count_cut():
            log.warning("%d of the texts are cut after %d tokens", cut, self._texts.length)

    def batches(self, most: int) -> Iterator[tuple[list[str], Tensor]]:
        for at in range(0, len(self._texts), most):
            batch = slice(at, at + most)
            yield self._written[batch], self._texts[batch].inputs(torch.device("cpu"))


def _texts_in(given: str, column: str) -> list[str]:
    """Return the texts that an argument stands for.

    A file has a text on each line or in each row. Anything else is a text itself.
    """
    if legible(given) != given:
        raise FadeError(f"{legible(given)} is not UTF-8.")
    suffix = "." + given.rpartition(".")[2].lower()
    exists = os.path.exists(given)  # noqa: PTH110 - a text may be too long for Path.
    is_readable = "." in given and suffix in READABLE
    if exists and not is_readable:
        raise FadeError(
            f"{given} is a folder, or a file that ends in none of {', '.join(READABLE)}."
        )
    # "I cannot open report.csv" is a text, and a misspelt "report.csv" is not.
    if not (is_readable and (exists or len(given.split()) == 1)):
        return [given]
    return texts_in_file(Path(given), column)


def texts_in_file(path: Path, chosen: str = "") -> list[str]:
    """Return the file's texts as they were written: its lines, or a table's column of texts."""
    if path.suffix.lower() == LINES:
        check_count(path, filled_lines(path))
        return [text for _, text in filled_lines(path)]
    column = TextTable.CONTENT._replace(chosen=chosen, falls_back=True)
    sheet = TextTable.sheet(path, (column, *OTHER_COLUMNS))
    if (place := sheet.find(column)) is None:
        raise sheet.lacks(column)
    texts = [cells["text"] for _, cells in sheet.rows({"text": place})]
    for note in sheet.notes:
        log.warning("%s", note)
    return texts
