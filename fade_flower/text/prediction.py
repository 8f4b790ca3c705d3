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
    # "I cannot open report.csv" is a text, and a misspelt "report.csv" is not.
    is_file = os.path.isfile(given) or len(given.split()) == 1  # noqa: PTH113 - a text may be too long for Path.
    if not (is_file and "." in given and suffix in {LINES, *TextTable.SUFFIXES}):
        return [given]
    if suffix == LINES:
        return [line for line in read_text(Path(given)).splitlines() if line.strip()]
    wanted = TextTable.CONTENT._replace(chosen=column)
    sheet = TextTable.sheet(Path(given), [wanted])
    if (place := sheet.find(wanted)) is None:
        raise sheet.lacks(wanted)
    return [cells["text"] for _, cells in sheet.rows({"text": place})]
