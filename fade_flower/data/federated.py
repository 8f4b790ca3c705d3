"""A dataset as a run sees it: a shard for each client, a validation set and a test set."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import numpy as np

from fade_flower.data import own, splits
from fade_flower.data.images import Dataset, Images, ImageSpec, Rows
from fade_flower.data.partitioners import NOBODY, partitioned
from fade_flower.data.published import load_published, published_spec
from fade_flower.data.source import Source
from fade_flower.data.table import Columns
from fade_flower.errors import FadeError
from fade_flower.seeds import rng
from fade_flower.settings import Settings

log = logging.getLogger(__name__)

TEST_SHARE = 0.1


@dataclass(frozen=True)
class FederatedData:
    spec: ImageSpec
    train: Images
    shard_rows: dict[int, Rows]
    validation: Images
    test: Images
    fingerprint: str
    row_owners: splits.Owners | None = None
    public: Images | None = None
    """For the server, if the task asks: training images that no client has."""
    client_names: tuple[str, ...] = ()
    """Where the data names them."""

    def shard(self, client: int) -> Images:
        return self.train[self.shard_rows[client]]

    def owners_of(self, held_out: Images) -> splits.Owners:
        """Unless the data says whose they are, each class is dealt as its training images were."""
        if self.row_owners is not None and (self.row_owners[held_out.rows] >= 0).all():
            return self.row_owners[held_out.rows]
        trained_by = np.empty_like(self.train.labels)
        for client, rows in self.shard_rows.items():
            trained_by[rows] = client
        return splits.alike(held_out.labels, self.train.labels, trained_by, rng(0, "held out"))


def load_spec(settings: Settings) -> ImageSpec:
    """Needs no data on disk for a published dataset."""
    if not settings.has_own_images:
        return published_spec(settings.dataset)
    return own.read_spec(_source(settings), settings)


def _source(settings: Settings) -> Source:
    if settings.data_is_on_devices:
        raise FadeError(
            f"data-dir: dataset = {settings.dataset!r} needs it, unless devices hold the images: "
            "see --fleet."
        )
    return own.open_source(
        settings.data_dir,
        by_folder=settings.reads_clients,
        unlabelled=not settings.task.reads_labels,
        columns=Columns.of(settings) if settings.dataset == "table" else None,
    )


def load_data(
    settings: Settings, spec: ImageSpec | None = None, *, warn: bool = False
) -> FederatedData:
    """Given the `spec` of a run, a user's images are fitted and numbered as in that run.

    The run has then given the warnings about them, so they are repeated only with `warn`.
    """
    warn = warn or spec is None
    if settings.has_own_images:
        source = _source(settings)
        source.notes += own.untested_classes(source)
        with _warning_of(source) if warn else nullcontext():
            spec = spec or own.read_spec(source, settings)
            dataset = own.load_own(source, spec, unlabelled=not settings.task.reads_labels)
    else:
        dataset = load_published(settings.dataset, settings.data_dir)
    kept, validation, test = _set_aside(dataset, settings)
    if not len(validation) or not len(test):
        raise FadeError(
            f"data-dir: the {'validation' if len(test) else 'test'} set of {settings.data_dir} "
            "holds no images. Add some, or remove its folder to have some held out."
        )
    public = None
    if settings.task.has_public_set:
        kept, public = _held_out(dataset, kept, settings.public_share, "public", settings)
    if settings.data_gives_split:
        assert dataset.owners is not None
        shard_rows = splits.grouped(dataset.owners[kept], settings.num_clients)
        owners, named = dataset.row_owners, dataset.clients
    else:
        kept, shard_rows = _dealt(dataset, kept, settings, warn)
        owners, named = None, ()
    train, shards = dataset.train[kept], dict(enumerate(shard_rows))
    return FederatedData(
        dataset.spec, train, shards, validation, test, dataset.fingerprint, owners, public, named
    )


def load_device_data(
    data_dir: str, client: int, settings: Settings, spec: ImageSpec
) -> FederatedData:
    """A device's own images, as one client's."""
    unlabelled = not settings.task.reads_labels
    source = own.open_on_device(
        data_dir, settings.dataset, Columns.of(settings), unlabelled=unlabelled
    )
    with _warning_of(source):
        dataset = own.load_own(source, spec, unlabelled=unlabelled)
    kept, validation, test = _set_aside(dataset, settings)
    shards = {client: np.arange(len(kept))}
    return FederatedData(spec, dataset.train[kept], shards, validation, test, dataset.fingerprint)


@contextmanager
def _warning_of(source: Source) -> Iterator[None]:
    """Also if reading fails, since a note may tell why."""
    try:
        yield
    finally:
        for note in source.notes:
            log.warning("%s", note)


def _set_aside(dataset: Dataset, settings: Settings) -> tuple[Rows, Images, Images]:
    """The rows left to train on, the validation set and the test set."""
    kept, test, validation = np.arange(len(dataset.train)), dataset.test, dataset.validation
    if test is None:
        kept, test = _held_out(dataset, kept, TEST_SHARE, "test", settings)
    if validation is None:
        share = settings.validation_share
        kept, validation = _held_out(dataset, kept, share, "validation", settings)
    return kept, validation, test


def _held_out(
    dataset: Dataset, rows: Rows, share: float, purpose: str, settings: Settings
) -> tuple[Rows, Images]:
    """The rows that are left, and the images taken: evenly by class, if the run reads labels."""
    owners = np.zeros_like(rows) if dataset.owners is None else dataset.owners[rows]
    labels = dataset.train.labels[rows] if settings.task.reads_labels else np.zeros_like(rows)
    # Runs that are compared must share their test set, whatever their seeds.
    draws = rng(0 if purpose == "test" else settings.seed, purpose)
    is_held = splits.hold_out(labels, owners, share, draws)
    return rows[~is_held], dataset.train[rows[is_held]]


def _dealt(dataset: Dataset, rows: Rows, settings: Settings, warn: bool) -> tuple[Rows, list[Rows]]:
    """The rows that some client gets, and each client's places among them."""
    splits.check_enough(len(rows), settings.num_clients)
    owners = _owners(dataset, rows, settings)
    is_dealt = owners != NOBODY
    if warn and not is_dealt.all():
        left = f"{(~is_dealt).sum():,} of the {len(rows):,} training images"
        log.warning("%s gives %s to no client, so they are not used", settings.split, left)
    splits.check_enough(int(is_dealt.sum()), settings.num_clients)
    return rows[is_dealt], splits.shards(owners[is_dealt], settings.num_clients)


def _owners(dataset: Dataset, rows: Rows, settings: Settings) -> splits.Owners:
    labels = dataset.train.labels[rows]
    if settings.has_partitioner:
        clients = dataset.owners if settings.reads_clients else None
        return partitioned(labels, None if clients is None else clients[rows], settings)
    arguments = labels, settings.num_clients, rng(settings.seed, "split")
    if settings.split == "dirichlet":
        return splits.dirichlet(*arguments, settings.dirichlet_alpha)
    return {"skew": splits.skew, "iid": splits.iid}[settings.split](*arguments)
