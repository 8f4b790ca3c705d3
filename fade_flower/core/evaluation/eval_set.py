"""A trained model with its test images, ready for one attack after another."""

import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch

from fade_flower.core.data.samples import Rows, Samples
from fade_flower.core.evaluation.accuracy import Attacker, ModelUnderTest, Verdicts, judge
from fade_flower.core.evaluation.sizing import BATCH
from fade_flower.core.seeds import rng

ModelsUnderTest = Callable[[Samples], Iterable[tuple[ModelUnderTest, Rows]]]
"""The models that share out some images, and the places of each one's."""


def one_model(tested: ModelUnderTest) -> ModelsUnderTest:
    return lambda images: [(tested, np.arange(len(images)))]


def in_test_order(images: Samples, block: int) -> Samples:
    """Shuffle images that are sorted by class, so that a test's first blocks are a fair sample."""
    is_sorted = np.count_nonzero(np.diff(images.labels)) < len(images) / 4
    if not is_sorted or len(images) <= block:
        return images
    return images[rng(0, "order of the test").permutation(len(images))]


@dataclass(frozen=True)
class EvalSet:
    models_under_test: ModelsUnderTest
    images: Samples
    device: torch.device
    batch: int = BATCH
    block: int = BATCH

    def blocks(
        self, attacker: Attacker, first: int = 0, stop: int = sys.maxsize
    ) -> Iterator[tuple[Rows, Verdicts]]:
        """Yield each block's places and verdicts, from the `first` of each model's images."""
        for tested, rows in self.models_under_test(self.images):
            for start in range(first, min(stop, len(rows)), self.block):
                own = rows[start : start + self.block]
                yield own, judge(tested, self.images[own], attacker, self.device, self.batch, start)
