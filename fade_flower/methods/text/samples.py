"""Labelled texts, and the tokenizer that the model brings along."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fade_flower.core.data.samples import Samples
from fade_flower.methods.text.inputs import PADDING, as_inputs
from fade_flower.methods.text.tokenizing import Tokenizer, Tokens, tokenizer_from

# It is a frozen tensor of the first layer, so that it travels and is saved once, as weights are.
TOKENIZER, FIRST_WORDS = "embeddings.tokenizer", "embeddings.words.0"
# No token is longer. So what is cut off beforehand would have been cut off anyway.
MOST_CHARACTERS_IN_A_TOKEN = 128


@dataclass(frozen=True)
class Texts(Samples):
    length: int = 0
    """The most tokens."""
    tokenizer: Tokenizer | None = None
    width: int = 0
    """This is the width of an embedding."""

    @classmethod
    def of(cls, texts: Sequence[str], labels: NDArray[np.integer], length: int) -> Self:
        return cls(np.array(texts, object), np.arange(len(texts)), labels.astype(np.int64), length)

    def texts(self) -> list[str]:
        return list(self.store[self.rows])

    def like(self, texts: Sequence[str], labels: NDArray[np.int64]) -> Self:
        """Return other texts, for the same model."""
        return replace(
            self, store=np.array(texts, object), rows=np.arange(len(texts)), labels=labels
        )

    def for_model(self, tensors: Mapping[str, Tensor]) -> Self:
        tokenizer = tokenizer_from(tensors[TOKENIZER].cpu().numpy().tobytes(), self.length)
        return replace(self, tokenizer=tokenizer, width=tensors[FIRST_WORDS].shape[1])

    def _tokens(self) -> Iterator[Tokens]:
        assert self.tokenizer is not None
        most = self.length * MOST_CHARACTERS_IN_A_TOKEN
        return (self.tokenizer.tokens(text[:most]) for text in self.texts())

    def compact(self, device: torch.device) -> Tensor:
        numbers = [torch.tensor(each.ids) for each in self._tokens()]
        return torch.nn.utils.rnn.pad_sequence(numbers, True, PADDING).to(device)

    def as_inputs(self, compact: Tensor) -> Tensor:
        return as_inputs(compact, self.width)

    def fill(self) -> float:
        return fmean(len(each.ids) for each in self.sample(1000)._tokens()) / self.length

    def count_cut(self) -> int:
        return sum(each.is_cut for each in self._tokens())

    def notes(self) -> list[str]:
        text = f"of {len(self):,} training texts are cut after {self.length} tokens"
        return [f"{count:,} {text} (text-length)"] if (count := self.count_cut()) else []
