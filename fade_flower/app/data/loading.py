"""Reading the data that the settings name, and dealing it to the clients."""

import logging
from dataclasses import replace
from functools import partial

import numpy as np

from fade_flower.app.data.cache import digest
from fade_flower.app.data.findings import as_device
from fade_flower.app.data.held_out import set_aside
from fade_flower.app.data.loaded import Loaded
from fade_flower.app.data.partitioners import NOBODY, partitioned
from fade_flower.app.data.published import load_published, published_spec
from fade_flower.app.data.reader import Reader
from fade_flower.app.data.readers import reader_for
from fade_flower.core.data.samples import Dataset, DataSpec, Rows, Samples, grouped
from fade_flower.core.seeds import rng
from fade_flower.errors import FadeError
from fade_flower.federation.data import splits
from fade_flower.federation.data.federated import FederatedData
from fade_flower.federation.settings import Settings

log = logging.getLogger(__name__)


def load_spec(settings: Settings) -> DataSpec:
    """Return the data's shape and classes. A published dataset need not be on disk for that."""
    if not settings.has_own_images:
        return published_spec(settings.dataset)
    return _reader(settings).spec(settings)


def _reader(settings: Settings) -> Reader:
    if settings.data_is_on_devices:
        raise FadeError(
            f"data-dir: dataset = {settings.dataset!r} needs it, unless devices hold the images: "
            "see --fleet."
        )
    return reader_for(settings.modality)


def load_data(
    settings: Settings, spec: DataSpec | None = None, *, warn: bool = False
) -> FederatedData:
    """Load the run's data, and deal it to the clients.

    Given the `spec` of a run, a user's images are fitted and numbered as in that run.

    The run has then given the warnings about them, so they are repeated only with `warn`.
    """
    warn = warn or spec is None
    if not settings.has_own_images:
        return _federated(load_published(settings.dataset, settings.data_dir), settings, warn)
    if spec and spec.version:
        Loaded(settings).check(spec)
    withheld = partial(_rows_of_withdrawn, settings) if settings.withdrawn else None
    dataset = _reader(settings).dataset(settings, spec, warn=warn, withheld=withheld)
    data = _without_withdrawn(_federated(dataset, settings, warn), settings)
    for note in data.duplicates.notes(settings.task.noun) if warn else ():
        log.warning("%s", note)
    return data


def _federated(dataset: Dataset, settings: Settings, warn: bool) -> FederatedData:
    sets = set_aside(dataset, settings)
    if not len(sets.validation) or not len(sets.test):
        raise FadeError(
            f"data-dir: the {'validation' if len(sets.test) else 'test'} set of "
            f"{settings.data_place} holds no {settings.task.noun}. Add some that differ from the "
            "others, or remove its folder to have some held out."
        )
    if settings.data_gives_split:
        assert dataset.owners is not None
        kept, owners, named = sets.kept, dataset.row_owners, dataset.clients
        shard_rows = grouped(dataset.owners[kept], settings.num_clients)
    else:
        kept, shard_rows = _dealt(dataset, sets.kept, settings, warn)
        owners, named = None, ()
    return FederatedData(
        replace(dataset.spec, held_out=sets.bounds),
        dataset.train[kept],
        dict(enumerate(shard_rows)),
        sets.validation,
        sets.test,
        dataset.fingerprint,
        owners,
        sets.public,
        named,
        sets.duplicates,
        sets.spared,
        _test_fingerprint(dataset),
    )


def _test_fingerprint(dataset: Dataset) -> str:
    if dataset.test is None or dataset.keys is None:
        return ""
    return digest([np.unique(dataset.keys[dataset.test.rows]).tobytes()])


def _rows_of_withdrawn(settings: Settings, dataset: Dataset) -> Rows:
    """Return all their rows of the store. Where the split is drawn, those are their shards."""
    data, gone = _federated(dataset, settings, warn=False), sorted(settings.withdrawn_clients)
    if data.row_owners is not None:
        return np.flatnonzero(np.isin(data.row_owners, gone))
    return np.concatenate([data.shard(client).rows for client in gone])


def _without_withdrawn(data: FederatedData, settings: Settings) -> FederatedData:
    """Take their examples out of the held-out sets, and leave everyone else's where they are."""
    if (owners := data.row_owners) is None or not (gone := list(settings.withdrawn_clients)):
        return data

    def rest(part: Samples) -> Samples:
        return part[np.flatnonzero(~np.isin(owners[part.rows], gone))]

    if not len(test := rest(data.test)):
        raise FadeError(
            f"withdrawn: all the test {settings.task.noun} are of withdrawn clients. "
            "Begin a new run on data without them."
        )
    public = data.public and rest(data.public)
    return replace(data, validation=rest(data.validation), test=test, public=public)


class _DeviceData(FederatedData):
    def shard(self, client: int) -> Samples:
        if not len(self.train):
            raise FadeError(
                "All of this device's examples are held out. It trains once more arrive."
            )
        return super().shard(client)


def load_device_data(
    data_dir: str, client: int, settings: Settings, spec: DataSpec
) -> FederatedData:
    """Return what a device holds now, as one client's."""
    with as_device() as findings:
        dataset = reader_for(settings.modality).on_device(data_dir, settings, spec)
        sets = set_aside(dataset, settings, on_device=True)
        findings.notes += sets.duplicates.notes(settings.task.noun)
    return _DeviceData(
        spec,
        dataset.train[sets.kept],
        {client: np.arange(len(sets.kept))},
        sets.validation,
        sets.test,
        dataset.fingerprint,
        duplicates=sets.duplicates,
    )


def _dealt(dataset: Dataset, rows: Rows, settings: Settings, warn: bool) -> tuple[Rows, list[Rows]]:
    """Return the rows that some client gets, and each client's places among them."""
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
