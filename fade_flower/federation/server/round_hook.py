"""The seam through which energy is accounted and allocated. The rounds know no more of it."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from flwr.app import Message

from fade_flower.core.training.job import Job

Line = dict[str, Any]
"""A round's line of metrics."""


class RoundHook:
    """Follows the rounds from outside. This one changes nothing."""

    def arrange(self, jobs: list[Job]) -> list[Job]:
        """Return the jobs as they are to be sent."""
        return jobs

    def hear(self, replies: Iterable[Message]) -> None:
        """Take note of any replies that arrive, before they are checked."""

    def training(self, line: Line) -> AbstractContextManager[None]:
        """Surround a round's training.

        The line is filled inside this, and may be added to at its end.
        """
        return nullcontext()

    def validating(self, line: Line) -> AbstractContextManager[None]:
        """Surround a validation, as `training` surrounds a round.

        With `evaluate-beside`, this is on another thread than the next round's training.
        """
        return nullcontext()

    def add_up(self, lines: Sequence[Line]) -> Mapping[str, object]:
        """Return totals for the summary. Each line is given once, and in order."""
        return {}
