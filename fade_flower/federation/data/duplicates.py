"""The duplicates in a user's data are counted, so that a run can say what it did with them."""

from dataclasses import astuple, dataclass
from typing import Self


@dataclass(frozen=True)
class Duplicates:
    repeated: int = 0
    """Training examples that are a further copy of another."""
    not_trained_on: int = 0
    """Training examples that are also in the user's own test or validation set."""
    not_held_out: int = 0
    """Examples that were taken out of those sets, because training could not spare them."""
    trained_and_tested: int = 0
    """Test examples with a copy in training, which only `hold-out = "position"` allows."""

    def __add__(self, other: Self) -> Self:
        return type(self)(*map(sum, zip(astuple(self), astuple(other), strict=True)))

    def notes(self, noun: str) -> list[str]:
        sentences = (
            f"Training {noun} that are duplicates of others: {self.repeated:,}. All copies are in "
            "the same set, so none is both trained and tested on.",
            f"Training {noun} that are also in your own test or validation set: "
            f"{self.not_trained_on:,}. They are not trained on.",
            f"Your own test or validation {noun} that are also in the training data, and without "
            f"which a class or a client would have nothing to train on: {self.not_held_out:,}. "
            "They count as training data. A set that has no others is held out of that.",
            f"Test {noun} that are also in the training set: {self.trained_and_tested:,}. "
            "The accuracy may be too high. A new run with hold-out = 'content' keeps them apart.",
        )
        return [text for text, count in zip(sentences, astuple(self), strict=True) if count]
