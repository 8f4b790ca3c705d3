"""Labelled images."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray

from fade_flower.core.data.samples import Samples
from fade_flower.core.memory import read_rows


@dataclass(frozen=True)
class Images(Samples):
    store: NDArray[np.uint8]
    """Image, height, width, channel."""
    resident: torch.Tensor | None = None
    """A copy of the store on a GPU."""

    @classmethod
    def of(cls, store: NDArray[np.uint8], labels: NDArray[np.integer]) -> Self:
        with_channels = store if store.ndim == 4 else store[..., None]
        return cls(with_channels, np.arange(len(store)), labels.astype(np.int64))

    def pixels(self) -> NDArray[np.uint8]:
        return read_rows(self.store, self.rows)

    def compact(self, device: torch.device) -> torch.Tensor:
        if self.resident is None:
            return torch.from_numpy(self.pixels()).to(device)
        return self.resident[torch.from_numpy(self.rows).to(device)]

    def as_inputs(self, compact: torch.Tensor) -> torch.Tensor:
        return as_tensor(compact, compact.device)

    def resident_on(self, device: torch.device) -> Self:
        return replace(self, resident=torch.tensor(self.store, device=device))


def as_tensor(pixels: NDArray[np.uint8] | torch.Tensor, device: torch.device) -> torch.Tensor:
    """Return a batch as models take it: image, channel, height, width, in [0, 1]."""
    planes = torch.as_tensor(pixels, device=device).permute(0, 3, 1, 2)
    # Not `contiguous()`: for one channel it keeps strides that convolutions read as channels-last.
    return torch.empty(planes.shape, device=device).copy_(planes).div_(255)
