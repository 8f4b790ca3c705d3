"""From a user's files to samples, and back. This reader is for images. A task may have its own."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from statistics import median_low
from typing import NamedTuple, cast

import numpy as np

from fade_flower.app.data import names, own
from fade_flower.app.data.arrays import Arrays
from fade_flower.app.data.bounds import LARGEST_SMALL_CLASS, told_ranges
from fade_flower.app.data.content import Keys, as_keys
from fade_flower.app.data.findings import as_device
from fade_flower.app.data.image_files import ImageFiles
from fade_flower.app.data.image_folders import write_images
from fade_flower.app.data.image_table import ImageTable
from fade_flower.app.data.intake import Intake
from fade_flower.app.data.loaded import LoadedImages
from fade_flower.app.data.on_device import SEE_LOG, images_on_device, usable
from fade_flower.app.data.source import Listing, Shape, Source
from fade_flower.app.data.table import LabelledRows
from fade_flower.core.data.images import Images
from fade_flower.core.data.samples import Dataset, DataSpec, Pairs, Samples, Withheld
from fade_flower.core.options import values
from fade_flower.errors import FadeError
from fade_flower.federation.settings import Settings
from fade_flower.federation.settings.tasks import task_in

log = logging.getLogger(__name__)


class Holdings(NamedTuple):
    """Holds what a device says of its data before a run."""

    shape: Shape
    classes: tuple[str, ...]
    ranges: Pairs
    """Each class has the lowest and the highest bucket that its examples reach."""


class Reader:
    table: type[LabelledRows] = ImageTable

    def spec(self, settings: Settings) -> DataSpec:
        """Return the shape and classes of the run's own `data-dir`."""
        return own.read_spec(self._source(settings), settings)

    def dataset(
        self,
        settings: Settings,
        spec: DataSpec | None,
        *,
        warn: bool,
        withheld: Withheld | None = None,
    ) -> Dataset:
        """Return the run's own data. No copy is written of the rows that are withheld."""
        source = _with_decoder(self._source(settings), settings)
        source.notes += own.untested_classes(source)
        with warning_of(source) if warn else nullcontext():
            spec = spec or own.read_spec(source, settings)
            unlabelled = not settings.task.reads_labels
            return own.load_own(source, spec, unlabelled=unlabelled, withheld=withheld)

    def holdings(self, data_dir: str, config: Mapping[str, object]) -> Holdings:
        """Return a device's classes, and its samples' typical shape.

        Nothing has checked the `config`.
        """
        with self._on_device(data_dir, config) as source:
            if isinstance(source, Intake):
                keys = source.keys
                return holdings_of(source, source.natural_shape(), lambda rows: keys[sorted(rows)])
            return holdings_of(source, own.natural_shape(source), partial(own.keys_of, source))

    def agreed_shape(self, shapes: Sequence[Sequence[int]], settings: Settings) -> tuple[int, ...]:
        """Return the run's shape, for devices that hold samples of these shapes."""
        channels, heights, widths = zip(*shapes, strict=True)
        return own.chosen_shape((max(channels), median_low(heights), median_low(widths)), settings)

    def on_device(self, data_dir: str, settings: Settings, spec: DataSpec) -> Dataset:
        """Return what a device has now, without what it cannot read or the run has no class for."""
        unlabelled = not settings.task.reads_labels
        with self._on_device(data_dir, settings.written()) as source:
            if isinstance(source, Intake):
                source.notes += source.quality_notes()
                dataset = source.dataset(spec, settings.decoder, unlabelled=unlabelled)
            else:
                dataset = own.load_own(source, spec, unlabelled=True, is_only_copy=True)
            return usable(dataset, source, "image", unlabelled=unlabelled)

    def alone(self, data_dir: str, settings: Settings) -> tuple[Dataset, list[str]]:
        """Return a device's samples as if there were no other device, and the notes on them."""
        with as_device(lambda _: None) as findings:
            try:
                dataset = self._alone(data_dir, settings)
            except FadeError as error:
                reason = str(error).removesuffix(SEE_LOG).rstrip(".")
                raise FadeError(". ".join([reason, *findings.sentences()]) + ".") from None
        return dataset, findings.sentences()

    def _alone(self, data_dir: str, settings: Settings) -> Dataset:
        with self._on_device(data_dir, settings.written()) as source:
            natural = (
                source.natural_shape() if isinstance(source, Intake) else own.natural_shape(source)
            )
            spec = DataSpec(self.agreed_shape([natural], settings), classes_in(source))
            if not isinstance(source, Intake):
                return own.load_own(source, spec)
            source.notes += source.quality_notes()
            return source.without_pixels(spec)

    def dataset_at(self, path: Path, expected: str) -> str:
        """Return the setting `dataset` for what lies there."""
        return own.dataset_at(path, expected)

    def write(self, parts: Mapping[str, Samples], spec: DataSpec, folder: Path) -> None:
        """Write the samples by their roles, as a device would hold them."""
        write_images(cast(Mapping[str, Images], parts), spec, folder)

    def fitted(self, spec: DataSpec, settings: Settings) -> DataSpec:
        """Adapt the spec of published images, to stand in for data that is not at hand."""
        return spec

    def made_up(self, spec: DataSpec, count: int) -> Samples:
        random, (channels, *sides) = np.random.default_rng(0), spec.shape
        pixels = random.integers(256, size=(count, *sides, channels), dtype=np.uint8)
        return Images.of(pixels, random.integers(len(spec.classes), size=count))

    def _source(self, settings: Settings) -> Source:
        if settings.loads_dataset:
            return LoadedImages(settings)
        return own.open_source(
            settings.data_dir,
            by_folder=settings.reads_clients,
            unlabelled=not settings.task.reads_labels,
            columns=ImageTable.columns_in(settings.written())
            if settings.dataset == "table"
            else None,
        )

    def _on_device(
        self, data_dir: str, config: Mapping[str, object]
    ) -> AbstractContextManager[Intake | Arrays]:
        dataset, columns = values.plain_name(config.get("dataset")), ImageTable.columns_in(config)
        unlabelled = not task_in(config).reads_labels
        return images_on_device(data_dir, dataset, columns, unlabelled=unlabelled)


def _with_decoder(source: Source, settings: Settings) -> Source:
    if isinstance(source, ImageFiles):
        source.use_decoder(settings.decoder)
    return source


def classes_in(source: Listing) -> tuple[str, ...]:
    return names.agreed_classes((item.label for item in source.items), source.path)


def holdings_of(source: Listing, shape: Shape, keys_of: Callable[[set[int]], Keys]) -> Holdings:
    """Read only the examples of small classes, since the others need no bounds of their own."""
    classes = classes_in(source)
    labels = own.label_numbers(source, classes)
    is_drawn = np.array([item.role == "train" for item in source.items]) & (
        "test" not in source.roles
    )
    sizes = np.bincount(labels[is_drawn], minlength=len(classes))
    rows = np.flatnonzero(is_drawn & (sizes <= LARGEST_SMALL_CLASS)[labels])
    keys = keys_of(set(rows.tolist())) if len(rows) else as_keys(())
    return Holdings(shape, classes, told_ranges(keys, labels[rows], len(classes)))


@contextmanager
def warning_of(source: Listing) -> Iterator[None]:
    """Log the source's notes after the block, also if reading fails, since a note may tell why."""
    try:
        yield
    finally:
        for note in source.notes:
            log.warning("%s", note)
