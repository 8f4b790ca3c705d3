"""A device leaves out what it cannot read, where a run's own data would be refused.

Nobody stands by a device to mend a file, and another program may still be writing it.

Under differential privacy the server gets none of these counts, because a count that changed would
show that the client was sampled. With a `least-group`, it gets only the count of unreadable files.
"""

import logging
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from fade_flower.app.data import names
from fade_flower.core.file_names import legible

log = logging.getLogger(__name__)

MOST_NAMED = 3


@dataclass
class Findings:
    """Holds what one reading of a device's data has found.

    It names files, so it stays on the device.
    """

    examples: int = 0
    """This counts the examples that can be used."""
    unreadable: dict[str, str] = field(default_factory=dict)
    """The reason for each file or row that is left out."""
    other_classes: Counter[str] = field(default_factory=Counter)
    notes: list[str] = field(default_factory=list)

    def left_out(self) -> list[str]:
        """Return a sentence for each kind of thing that is left out."""
        files = [f"{place} ({reason})" for place, reason in sorted(self.unreadable.items())]
        classes = [f"{count:,} of {name!r}" for name, count in self.other_classes.most_common()]
        kinds = (
            ("as half written or unreadable", len(files), files),
            ("since the run does not have their class", self.other_classes.total(), classes),
        )
        return [
            legible(f"Left out {why}, {count:,} in all: {names.listed(which, MOST_NAMED)}")
            for why, count, which in kinds
            if count
        ]

    def sentences(self) -> list[str]:
        return [*self.left_out(), *map(legible, self.notes)]


_current: ContextVar[Findings | None] = ContextVar("findings", default=None)


def leave_out(place: object, reason: str) -> bool:
    """Count a file or a row, and return True, if a device reads it. Else the caller must refuse."""
    if findings := _current.get():
        findings.unreadable.setdefault(str(place), reason)
    return findings is not None


def _warn(findings: Findings) -> None:
    for sentence in findings.sentences():
        log.warning("%s", sentence)


@contextmanager
def as_device(tell: Callable[[Findings], None] = _warn) -> Iterator[Findings]:
    """Read as a device does. The outermost `tell` gets the findings, also if reading fails."""
    if outer := _current.get():
        yield outer
        return
    token = _current.set(findings := Findings())
    try:
        yield findings
    finally:
        _current.reset(token)
        tell(findings)
