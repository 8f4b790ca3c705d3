"""A dataset as a run sees it: a shard for each client, a validation set and a test set."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from torch import Tensor

from fade_flower.data import splits
from fade_flower.data.partitioners import NOBODY, partitioned
from fade_flower.data.published import load_published, published_spec
from fade_flower.data.reader import Reader
from fade_flower.data.samples import Dataset, DataSpec, Rows, Samples
from fade_flower.errors import FadeError
from fade_flower.seeds import rng
from fade_flower.settings import Settings

log = logging.getLogger(__name__)

TEST_SHARE = 0.1


@dataclass(frozen=True)
class FederatedData:
    spec: DataSpec
    train: Samples
    shard_rows: dict[int, Rows]
    validation: Samples
    test: Samples
    fingerprint: str
    row_owners: splits.Owners | None = None
    public: Samples | None = None
    """For the server, if the task asks: training images that no client has."""
    client_names: tuple[str, ...] = ()
    """Where the data names them."""

    def shard(self, client: int) -> Samples:
        return self.train[self.shard_rows[client]]

    def for_model(self, tensors: Mapping[str, Tensor]) -> Self:
        parts = {name: getattr(self, name) for name in ("train", "validation", "test")}
        return replace(self, **{name: part.for_model(tensors) for name, part in parts.items()})

    def owners_of(self, held_out: Samples) -> splits.Owners:
        """Unless the data says whose they are, each class is dealt as its training images were."""
        if self.row_owners is not None and (self.row_owners[held_out.rows] >= 0).all():
            return self.row_owners[held_out.rows]
        trained_by = np.empty_like(self.train.labels)
        for client, rows in self.shard_rows.items():
            trained_by[rows] = client
        return splits.alike(held_out.labels, self.train.labels, trained_by, rng(0, "held out"))


def load_spec(settings: Settings) -> DataSpec:
    """Needs no data on disk for a published dataset."""
    if not settings.has_own_images:
        return published_spec(settings.dataset)
    return _reader(settings).spec(settings)


def _reader(settings: Settings) -> Reader:
    if settings.data_is_on_devices:
        raise FadeError(
            f"data-dir: dataset = {settings.dataset!r} needs it, unless devices hold the images: "
            "see --fleet."
        )
    return settings.task.reader()


def load_data(
    settings: Settings, spec: DataSpec | None = None, *, warn: bool = False
) -> FederatedData:
    """Given the `spec` of a run, a user's images are fitted and numbered as in that run.

    The run has then given the warnings about them, so they are repeated only with `warn`.
    """
    warn = warn or spec is None
    if settings.has_own_images:
        dataset = _reader(settings).dataset(settings, spec, warn=warn)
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
    data_dir: str, client: int, settings: Settings, spec: DataSpec
) -> FederatedData:
    """A device's own images, as one client's."""
    dataset = settings.task.reader().on_device(data_dir, settings, spec)
    kept, validation, test = _set_aside(dataset, settings)
    shards = {client: np.arange(len(kept))}
    return FederatedData(spec, dataset.train[kept], shards, validation, test, dataset.fingerprint)


def _set_aside(dataset: Dataset, settings: Settings) -> tuple[Rows, Samples, Samples]:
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
) -> tuple[Rows, Samples]:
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
