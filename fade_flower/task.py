"""What is learnt from the data. Settings name a task, so it imports its parts only when asked."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fade_flower.models.architecture import Architecture
    from fade_flower.partition.costs import Costs
    from fade_flower.settings import Settings
    from fade_flower.training.local import Trainer


class Task:
    """A classifier of labelled images. Another task overrides what differs."""

    reads_labels = True
    has_public_set = False
    """The server keeps `public-share` of the training images for itself."""
    keeps_state = False
    """Each client keeps something between its rounds."""
    is_classifier = True
    result_title = why_no_attack = ""
    """For one that is no classifier."""

    def clashes(self, settings: "Settings") -> Iterator[str]:
        yield from ()

    def architecture(self) -> type["Architecture"]:
        """It gives a module its head."""
        from fade_flower.models.architecture import Architecture

        return Architecture

    def trainer(self) -> type["Trainer"]:
        """It makes a client's batches, and trains on them."""
        from fade_flower.training.local import Trainer

        return Trainer

    def costs(self, classifier: "Costs") -> "Costs":
        return classifier

    def result_lines(self, summary: Mapping[str, Any]) -> list[str]:
        """Of a finished run."""
        from fade_flower.runs.result_lines import accuracy_lines

        return accuracy_lines(summary)
