"""An update as a vector of 32-bit words, whose sum over a group cannot overflow, and the way back.

After the tensors come two figures of the client's report, and then zeros that check the sum.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import torch

from fade_flower.core.models.architecture import Tensors
from fade_flower.core.updates.lazy import loaded
from fade_flower.core.updates.sums import BadUpdate, Sum, Sums
from fade_flower.federation.settings import Settings
from fade_flower.methods.privacy.masks import WORDS_AT_ONCE, Words

PAST_RANGE = "secure-range"
# Counters, such as BatchNorm's of its batches, move much further than weights do.
COUNTS_IN_A_UNIT = 4096
EXTRAS, ZEROS = ("loss", "unclipped"), 2


def length_of(blanks: Tensors) -> int:
    return sum(blank.numel() for blank in blanks.values()) + len(EXTRAS) + ZEROS


@dataclass(frozen=True)
class Coding:
    settings: Settings
    members: int

    @property
    def _step(self) -> float:
        return self.settings.secure_range / ((2**31 - 1) // self.members)

    def _unit(self, tensor: torch.Tensor) -> float:
        """Return the unit of `secure-range`: a change of 1 by a client that has 1,000 images."""
        weight = 1 if self.settings.is_private else 1000
        return weight * (1 if tensor.is_floating_point() else COUNTS_IN_A_UNIT)

    def blocks(
        self, changes: Tensors, scales: Mapping[str, float], extras: list[float]
    ) -> Iterator[Words]:
        """Yield the update as blocks of words, and empty `changes` on the way.

        This raises BadUpdate if a change is past the range.
        """
        waiting, count = list[Words](), 0
        for piece in self._pieces(changes, scales, extras):
            waiting.append(piece)
            if (count := count + len(piece)) >= WORDS_AT_ONCE:
                block, rest = np.split(np.concatenate(waiting), [WORDS_AT_ONCE])
                waiting, count = [rest], len(rest)
                yield block.copy()
        if count:
            yield np.concatenate(waiting)

    def _pieces(
        self, changes: Tensors, scales: Mapping[str, float], extras: list[float]
    ) -> Iterator[Words]:
        limit = self.settings.secure_range
        for name in sorted(changes):
            scale = scales[name] / self._unit(change := changes.pop(name))
            for piece in torch.split(loaded(change).cpu().flatten(), WORDS_AT_ONCE):
                values = piece.numpy() * np.float64(scale)
                if not np.abs(values).max(initial=0) <= limit:
                    raise BadUpdate(f"{PAST_RANGE}: {name} moved by more than {limit:g}")
                yield self._words(values)
        yield self._words(np.clip([*extras, *[0] * ZEROS], -limit, limit))

    def _words(self, values: np.ndarray) -> Words:
        return np.rint(values.astype(np.float64) / self._step).astype(np.int32).view(np.uint32)

    def opened(
        self, total: Words, blanks: Tensors, weights: Mapping[str, float]
    ) -> tuple[Sums, Iterable[float]]:
        """Return the sums of the tensors, and of the extras."""
        sizes = [blanks[name].numel() for name in sorted(blanks)]
        words = torch.from_numpy(total.view(np.int32))
        *chunks, extras, zeros = torch.split(words, [*sizes, len(EXTRAS), ZEROS])
        if zeros.any():
            raise BadUpdate("its group's masks do not cancel, so a member sent something wrong")
        sums = {
            name: Sum(chunk.view(blank.shape), self._step * self._unit(blank), weights[name])
            for (name, blank), chunk in zip(sorted(blanks.items()), chunks, strict=True)
        }
        return sums, (self._step * extras.double()).tolist()
