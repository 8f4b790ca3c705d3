"""`comparison.json`: what each run of a comparison came to. Tables and the report come from it."""

import json
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ValidationError

from fade_flower.core.evaluation.causes import Cause
from fade_flower.core.files import LOCK, write_whole
from fade_flower.core.options.values import number
from fade_flower.errors import FadeError

FILE_NAME = "comparison.json"
FORMAT_VERSION = 1
Curve = list[tuple[int, float, float]]
"""Each validation's round, and its clean and robust accuracy."""


class RecordLost(FadeError):
    """This is raised if the record's file is missing, empty or cut short."""


def is_comparison(folder: Path) -> bool:
    """Return whether the folder is a comparison's, even one that has lost its record."""
    has_runs = (folder / LOCK).exists() and any(folder.glob("runs/*/**/seed-*"))
    return (folder / FILE_NAME).exists() or has_runs


class Result(BaseModel):
    folder: str
    """Relative to the comparison's."""
    seed: int
    dataset: str
    attack: str
    epsilon: float
    threat: str = "linf"
    noun: str = "images"
    attacked: str = ""
    attack_in_words: str = ""
    samples: int
    clean_accuracy: float
    robust_accuracy: float
    pgd_accuracy: float | None = None
    """It is measured on the same images, where `attack` is a stronger one."""
    trusted: bool | None
    depends_on: list[Cause] | None = None
    """This is None if nobody looked into it."""
    caveat: str = ""
    costs: dict[str, int]
    curve: Curve = []
    collapses: int = 0
    """How often the guard stepped in."""


class Tuning(BaseModel):
    key: str
    validation: dict[str, tuple[float, float] | None] = {}
    """Each value has its robust and clean accuracy, or None if its run failed."""

    @property
    def best(self) -> str | None:
        """Return the best value by the sum of both accuracies.

        One alone may pick a rate that trades much of the other for noise.
        """
        scores = {value: sum(score) for value, score in self.validation.items() if score}
        return max(scores, key=scores.__getitem__, default=None)

    @property
    def is_at_edge(self) -> bool:
        """Return whether a better value may lie outside those tried."""
        try:
            in_order = sorted(self.validation, key=number)
        except ValueError:
            return False
        return len(in_order) > 1 and self.best in (in_order[0], in_order[-1])


class RowRecord(BaseModel):
    name: str
    label: str = ""
    budgets: str = ""
    """The setting. In modules, it stands for more bytes under a hungrier objective."""
    tuning: Tuning | None = None
    results: list[Result] = []
    failures: list[str] = []

    @property
    def title(self) -> str:
        return self.label or self.name


class Record(BaseModel):
    format_version: int = FORMAT_VERSION
    seeds: int
    label: str = ""
    rows: list[RowRecord]

    @classmethod
    def read(cls, folder: Path) -> Self:
        try:
            stored = json.loads((folder / FILE_NAME).read_bytes())
        except (FileNotFoundError, NotADirectoryError, ValueError):
            raise RecordLost(
                f"{folder / FILE_NAME} is lost or damaged. "
                "The same `fade compare` command makes it again, from the runs."
            ) from None
        try:
            record = cls.model_validate(stored)
        except ValidationError:
            raise FadeError(f"{folder / FILE_NAME} is damaged, or of a later version.") from None
        if record.format_version > FORMAT_VERSION:
            raise FadeError(f"{folder} was written by a later version. Upgrade fade-flower.")
        return record

    def write(self, folder: Path) -> None:
        write_whole(folder / FILE_NAME, self.model_dump_json(indent=2).encode() + b"\n")
