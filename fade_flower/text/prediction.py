"""Classifying texts that are typed, or that lie in files."""

import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fade_flower.data.sheets import read_text
from fade_flower.errors import FadeError
from fade_flower.evaluation.sizing import BATCH
from fade_flower.file_names import legible
from fade_flower.models.architecture import Architecture, Tensors
from fade_flower.runs.prediction import Given
from fade_flower.settings import Settings
from fade_flower.text.reader import TextTable
from fade_flower.text.samples import Texts

log = logging.getLogger(__name__)

LINES = ".txt"
READABLE = LINES, *sorted(TextTable.SUFFIXES)


class GivenTexts(Given):
    def __init__(
        self, given: Sequence[str], settings: Settings, architecture: Architecture, tensors: Tensors
    ) -> None:
        self.problems, texts = [], []
        for each in given:
            try:
                texts += _texts_in(each, settings.text_column)
            except FadeError as error:
                self.problems.append(str(error).removeprefix("data-dir: "))
        labels = np.zeros(len(texts), np.int64)
        self._texts = Texts.of(texts, labels, *architecture.spec.shape).for_model(tensors)
        if cut := self._texts.count_cut():
            log.warning("%d of the texts are cut after %d tokens", cut, self._texts.length)

    def batches(self) -> Iterator[tuple[list[str], Tensor]]:
        for batch in (self._texts[at : at + BATCH] for at in range(0, len(self._texts), BATCH)):
            yield batch.texts(), batch.inputs(torch.device("cpu"))


def _texts_in(given: str, column: str) -> list[str]:
    """A file has a text on each line or in each row. Anything else is a text itself."""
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
    if suffix == LINES:
        return [line for line in read_text(Path(given)).splitlines() if line.strip()]
    columns = TextTable.CONTENT._replace(chosen=column), TextTable.CONTENT
    sheet = TextTable.sheet(Path(given), columns)
    places = next(filter(None, (each.places(sheet.header) for each in columns)), [])
    if len(places) != 1:
        raise FadeError(f"{given} needs exactly one column named {column or 'text'!r}.")
    [place] = places
    return [cells["text"] for _, cells in sheet.rows({"text": place})]
