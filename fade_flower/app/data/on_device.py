"""A device's own data, of which it uses what it can."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from fade_flower.app.data import names, own, table
from fade_flower.app.data.arrays import Arrays
from fade_flower.app.data.findings import as_device
from fade_flower.app.data.image_table import ImageTable
from fade_flower.app.data.intake import Intake, intake_of
from fade_flower.app.data.source import Listing
from fade_flower.app.data.tree import LAYOUT, Walk
from fade_flower.core.data.samples import Dataset, Samples
from fade_flower.errors import FadeError

# The server gets these errors, so they name no file and no count.
SEE_LOG = " Its log says what it has left out."
NOTHING = "data-dir: this device has no training {}s {}. It takes part once some arrive." + SEE_LOG


@contextmanager
def images_on_device(
    data_dir: str, expected: str, columns: table.Columns, *, unlabelled: bool
) -> Iterator[Intake | Arrays]:
    """Yield the source of a device's images.

    All its images are one client's, whatever a table says.
    """
    path = Path(data_dir)
    with as_device() as findings, own.naming_legibly(data_dir):
        is_table = own.dataset_at(path, expected) == "table"
        if not is_table and (arrays := own.arrays_at(path, unlabelled=unlabelled)):
            with noted(arrays, "image"):
                yield arrays
            return
        with intake_of(path) as intake:
            if is_table:
                listed = ImageTable(path, columns, by_client=False, unlabelled=unlabelled)
                for item, file in zip(listed.items, listed.files, strict=True):
                    intake.add(item, Path(file).stem, file)
                intake.roles, intake.notes = listed.roles, listed.notes
                del listed
            else:
                walk = Walk(path, intake.add, by_folder=False, unlabelled=unlabelled)
                intake.roles, intake.notes = walk.roles, walk.notes + own.unread_tables(path)
                findings.notes += [] if intake.items else [LAYOUT.rstrip(".")]
            intake.settle()
            with noted(intake, "image"):
                yield intake


@contextmanager
def noted(source: Listing, noun: str) -> Iterator[None]:
    """Refuse data with nothing to train on, and add the source's notes to the findings."""
    with as_device() as findings:
        try:
            if not any(item.role == "train" for item in source.items):
                raise FadeError(NOTHING.format(noun, "that it can read"))
            findings.examples = len(source.items)
            yield
        finally:
            findings.notes += source.notes


def usable(dataset: Dataset, source: Listing, noun: str, *, unlabelled: bool = False) -> Dataset:
    """Leave out and count the examples that have the number after the last class's."""
    classes, counts = dataset.spec.classes, Counter(item.label for item in source.items)
    known = set(map(names.key, counts if unlabelled else classes))
    with as_device() as findings:
        findings.other_classes.update(
            {n: c for n, c in counts.items() if names.key(n) not in known}
        )
        findings.examples = len(source.items) - findings.other_classes.total()

    def rest(part: Samples) -> Samples:
        return part[np.flatnonzero(part.labels < len(classes) + unlabelled)]

    if not len(train := rest(dataset.train)):
        raise FadeError(NOTHING.format(noun, "that this run can use"))
    test, validation = (part and rest(part) for part in (dataset.test, dataset.validation))
    # Without owners, no held-out example is lent to training. It would move when others arrive.
    return replace(dataset, train=train, test=test, validation=validation, owners=None)
