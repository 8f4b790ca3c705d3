"""Labelled images, and what a model must know about them."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray

from fade_flower.memory import release_pages

Rows = NDArray[np.int64]


@dataclass(frozen=True)
class ImageSpec:
    shape: tuple[int, int, int]
    """Channels, height, width."""
    classes: tuple[str, ...]


@dataclass(frozen=True)
class Images:
    """Some rows of a shared store, often a file mapped into memory. Subsets copy no pixels."""

    store: NDArray[np.uint8]
    """Image, height, width, channel."""
    rows: Rows
    labels: NDArray[np.int64]
    resident: torch.Tensor | None = None
    """A copy of the store on a GPU."""

    @classmethod
    def of(cls, store: NDArray[np.uint8], labels: NDArray[np.integer]) -> Self:
        with_channels = store if store.ndim == 4 else store[..., None]
        return cls(with_channels, np.arange(len(store)), labels.astype(np.int64))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, chosen: Rows | slice) -> Self:
        return replace(self, rows=self.rows[chosen], labels=self.labels[chosen])

    def pixels(self) -> NDArray[np.uint8]:
        pixels = np.asarray(self.store[self.rows])
        release_pages(self.store)
        return pixels

    def pixels_on(self, device: torch.device) -> torch.Tensor:
        if self.resident is None:
            return torch.from_numpy(self.pixels()).to(device)
        return self.resident[torch.from_numpy(self.rows).to(device)]

    def resident_on(self, device: torch.device) -> Self:
        return replace(self, resident=torch.tensor(self.store, device=device))

    def sample(self, count: int) -> Self:
        """At most `count` images (0: all), the same in every run, whatever the order of classes."""
        if not 0 < count < len(self):
            return self
        return self[np.sort(np.random.default_rng(0).permutation(len(self))[:count])]


def as_tensor(pixels: NDArray[np.uint8] | torch.Tensor, device: torch.device) -> torch.Tensor:
    """A batch as models take it: image, channel, height, width, in [0, 1]."""
    planes = torch.as_tensor(pixels, device=device).permute(0, 3, 1, 2)
    # Not `contiguous()`: for one channel it keeps strides that convolutions read as channels-last.
    return torch.empty(planes.shape, device=device).copy_(planes).div_(255)


@dataclass(frozen=True)
class Dataset:
    spec: ImageSpec
    train: Images
    test: Images | None
    validation: Images | None = None
    """None, as for `test`: to be held out from the training images."""
    owners: NDArray[np.int64] | None = None
    """The client of each training image, where the data itself says so."""
    row_owners: NDArray[np.int64] | None = None
    """The same for every row of the store, held-out ones too. -1 for nobody's."""
    fingerprint: str = ""
    """Of a user's own images: changes with their pixels and labels, not with their place."""
    clients: tuple[str, ...] = ()
    """The names of the owners."""
