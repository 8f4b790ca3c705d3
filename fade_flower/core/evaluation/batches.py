"""Images and attacks a batch at a time, in such a way that the batch's size changes no result."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor, nn

from fade_flower.core import memory
from fade_flower.core.data.samples import Samples
from fade_flower.core.training.attacks import (
    AttackSpec,
    Loss,
    is_padding,
    pgd,
    summed_cross_entropy,
)

# A batch is padded to one of these shares of the largest. An attack ends on only a few images.
PADDED_SHARES = 1 / 64, 1 / 16, 1 / 4, 1 / 2, 3 / 4, 1


@dataclass(frozen=True)
class Batches:
    """Gives pixels and labels in batches. Only one batch is ever held as floats."""

    samples: Samples
    size: int
    device: torch.device

    def __len__(self) -> int:
        """Return the number of images."""
        return len(self.samples)

    def __getitem__(self, chosen: Tensor) -> Self:
        return replace(self, samples=self.samples[chosen.numpy()])

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        for start in range(0, len(self), self.size):
            batch = self.samples[start : start + self.size]
            yield batch.inputs(self.device), torch.tensor(batch.labels).to(self.device)

    def map(self, work: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """Do the work on each batch, and return a row for each image, on the CPU."""
        return torch.cat([work(pixels, labels).cpu() for pixels, labels in self])


class SeededAttack:
    """Runs PGD on one batch after another.

    An image's start depends only on how many came before it.
    """

    def __init__(self, attack: AttackSpec, seed: int, loss: Loss = summed_cross_entropy) -> None:
        self.attack, self.loss = attack, loss
        # A GPU's generator would deal out its numbers by the shape that is asked for.
        self._generator = torch.Generator().manual_seed(seed)

    def __call__(self, model: nn.Module, inputs: Tensor, targets: Tensor) -> Tensor:
        if self.attack.radius == 0:
            return inputs
        return pgd(model, inputs, targets, self.attack, seed=self.noise(inputs), loss=self.loss)

    def noise(self, inputs: Tensor) -> Tensor:
        """Draw the next starts, uniform in [0, 1)."""
        noise = torch.empty_like(inputs)
        if not self.attack.padded:
            return noise.copy_(torch.rand(inputs.shape, generator=self._generator))
        present = ~is_padding(inputs)[..., 0]
        drawn = torch.rand(int(present.sum()), inputs.shape[-1], generator=self._generator)
        return noise.zero_().index_put_((present,), drawn.to(noise))


class _Padded(nn.Module):
    def __init__(self, model: nn.Module, batch: int) -> None:
        super().__init__()
        self.model, self.sizes = model, [math.ceil(share * batch) for share in PADDED_SHARES]

    def forward(self, inputs: Tensor) -> Tensor:
        count = len(inputs)
        missing = next((size for size in self.sizes if size >= count), count) - count
        filler = [inputs[:1].detach()] * missing
        outputs: Tensor = self.model(torch.cat([inputs, *filler]) if filler else inputs)
        return outputs[:count]


def searches_for_algorithms(device: torch.device) -> bool:
    return device.type == "cuda" and torch.backends.cudnn.benchmark


def with_few_shapes(model: nn.Module, batch: int, device: torch.device) -> nn.Module:
    """Pad batches to a few sizes where each new size has a cost, since attacks meet any size.

    cuDNN times its algorithms for each, and turning that off would also reach clients that train
    on other threads. oneDNN keeps its kernels for each, which would break a device's budget.
    """
    has_cost = searches_for_algorithms(device) or memory.keeps_to_a_budget()
    return _Padded(model, batch).eval() if has_cost else model
