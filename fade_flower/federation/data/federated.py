"""A dataset as a run sees it: a shard for each client, a validation set and a test set."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from torch import Tensor

from fade_flower.core.data.samples import DataSpec, Rows, Samples
from fade_flower.core.seeds import rng
from fade_flower.federation.data import splits
from fade_flower.federation.data.duplicates import Duplicates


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
    """If the task asks, the server gets these training images, which no client has."""
    client_names: tuple[str, ...] = ()
    """Where the data names them."""
    duplicates: Duplicates = field(default_factory=Duplicates)
    spared: int = 0
    test_fingerprint: str = ""
    """This is a digest of the content of a test set that the user has set aside."""

    def shard(self, client: int) -> Samples:
        return self.train[self.shard_rows[client]]

    def for_model(self, tensors: Mapping[str, Tensor]) -> Self:
        parts = {name: getattr(self, name) for name in ("train", "validation", "test")}
        return replace(self, **{name: part.for_model(tensors) for name, part in parts.items()})

    def owners_of(self, held_out: Samples) -> splits.Owners:
        """Return the client of each held-out example.

        Unless the data says whose they are, each class is dealt as its training images were.
        """
        if self.row_owners is not None and (self.row_owners[held_out.rows] >= 0).all():
            return self.row_owners[held_out.rows]
        trained_by = np.empty_like(self.train.labels)
        for client, rows in self.shard_rows.items():
            trained_by[rows] = client
        return splits.alike(held_out.labels, self.train.labels, trained_by, rng(0, "held out"))
