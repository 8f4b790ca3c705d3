"""Labelled samples of any kind, and what a model must know about them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

Rows = NDArray[np.int64]
Augment = Callable[[torch.Tensor], torch.Tensor]
Pairs = tuple[tuple[int, int], ...]


def grouped(numbers: NDArray[np.int64], groups: int = 0) -> list[Rows]:
    """Return for each number from 0 up the places that hold it, in order."""
    counts = np.bincount(numbers, minlength=groups)
    return np.split(np.argsort(numbers, kind="stable"), np.cumsum(counts)[:-1])


@dataclass(frozen=True)
class DataSpec:
    shape: tuple[int, ...]
    """This is one sample's shape. An image's is channels, height and width."""
    classes: tuple[str, ...]
    held_out: Pairs = field(default=(), compare=False)
    """Each class's bounds, as `app/data/bounds.py` explains them, once a run has settled them."""
    version: str = field(default="", compare=False)
    """Examples that code gives have a version, so that a node can tell whether it has got the
    same."""


@dataclass(frozen=True)
class Samples(ABC):
    """Holds some rows of a shared store, often a file mapped into memory.

    Subsets copy none of it.
    """

    store: NDArray[Any]
    rows: Rows
    labels: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, chosen: Rows | slice) -> Self:
        return replace(self, rows=self.rows[chosen], labels=self.labels[chosen])

    def sample(self, count: int) -> Self:
        """Return at most `count` samples, or all with 0.

        They are the same in every run, whatever the order of classes.
        """
        if not 0 < count < len(self):
            return self
        return self[np.sort(np.random.default_rng(0).permutation(len(self))[:count])]

    def for_model(self, tensors: Mapping[str, torch.Tensor]) -> Self:
        """Return the samples ready for a model, given at least its first layer's tensors."""
        return self

    @abstractmethod
    def compact(self, device: torch.device) -> torch.Tensor:
        """Return a row for each sample, in as few bytes as they can have."""

    @abstractmethod
    def as_inputs(self, compact: torch.Tensor) -> torch.Tensor:
        """Return some compact rows as a model takes them."""

    def inputs(self, device: torch.device) -> torch.Tensor:
        return self.as_inputs(self.compact(device))

    def pieces(
        self, count: int, device: torch.device, augment: Augment | None = None
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Return the samples in so many pieces, each with its compact rows and its labels."""
        compact, labels = self.compact(device), torch.from_numpy(self.labels).to(device)
        compact = augment(compact) if augment else compact
        return zip(compact.tensor_split(count), labels.tensor_split(count), strict=True)

    def resident_on(self, device: torch.device) -> Self:
        """Return the samples with a copy of the store on a GPU, if that helps."""
        return self

    def fill(self) -> float:
        """Return the mean share of the largest sample's arithmetic that one takes."""
        return 1

    def notes(self) -> list[str]:
        """Return what the user should know about how the model reads them."""
        return []


@dataclass(frozen=True)
class Dataset:
    spec: DataSpec
    train: Samples
    test: Samples | None
    validation: Samples | None = None
    """If this or `test` is None, it is held out from the training samples."""
    owners: NDArray[np.int64] | None = None
    """The client of each training sample, where the data itself says so."""
    row_owners: NDArray[np.int64] | None = None
    """The same for every row of the store, held-out ones too. -1 for nobody's."""
    fingerprint: str = ""
    """A user's own data has a fingerprint, which changes with its content and labels, not with its
    place."""
    clients: tuple[str, ...] = ()
    """The names of the owners."""
    keys: NDArray[np.uint64] | None = None
    """A user's own data has a hash of the content of every row of the store."""


Withheld = Callable[[Dataset], Rows]
"""Says which rows of a dataset's store are not to be kept, without reading the store."""
