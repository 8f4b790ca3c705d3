"""A trained model with its test images, ready for one attack after another."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch

from fade_flower.data.samples import Rows, Samples
from fade_flower.evaluation.accuracy import COLUMNS, Attacker, ModelUnderTest, Verdicts, judge
from fade_flower.evaluation.sizing import BATCH

ModelsUnderTest = Callable[[Samples], Iterable[tuple[ModelUnderTest, Rows]]]
"""The models that share out some images, and the places of each one's."""


def one_model(tested: ModelUnderTest) -> ModelsUnderTest:
    return lambda images: [(tested, np.arange(len(images)))]


@dataclass(frozen=True)
class EvalSet:
    models_under_test: ModelsUnderTest
    images: Samples
    device: torch.device
    batch: int = BATCH

    def sample(self, count: int) -> Self:
        return replace(self, images=self.images.sample(count))

    def judge(self, attacker: Attacker) -> Verdicts:
        verdicts = np.zeros((len(self.images), len(COLUMNS)), dtype=bool)
        for tested, rows in self.models_under_test(self.images):
            verdicts[rows] = judge(tested, self.images[rows], attacker, self.device, self.batch)
        return verdicts
