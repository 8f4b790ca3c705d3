"""Which sums the latest round has opened. If it is repeated, no two may differ by one update."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

from pydantic import BaseModel, ValidationError

from fade_flower.core.files import write_whole
from fade_flower.core.training.job import Job
from fade_flower.errors import FadeError


class _Round(BaseModel):
    round: int = 0
    groups: list[dict[int, str]] = []
    """Each sum has its clients, and a digest of the job of each."""


class OpenedSums:
    def __init__(self, path: Path | None) -> None:
        self._path, self._latest = path, _Round()
        if path and path.exists():
            try:
                self._latest = _Round.model_validate_json(path.read_bytes())
            except ValidationError:
                raise FadeError(
                    f"{path} is damaged, so it is unknown which sums the last round opened. "
                    "Restore it. Or, if all the same devices are there, delete it."
                ) from None

    def admit(self, jobs: Sequence[Job]) -> bool:
        """Return whether the sum of these jobs may be opened.

        If so, that is on the disk before this returns.

        It may if it has been before, or if none of its clients has been in another.
        """
        number = jobs[0].server_round
        earlier = self._latest.groups if self._latest.round == number else []
        group = {job.client: hashlib.sha256(repr(job).encode()).hexdigest()[:16] for job in jobs}
        if group in earlier:
            return True
        if any(group.keys() & other.keys() for other in earlier):
            return False
        self._latest = _Round(round=number, groups=[*earlier, group])
        if self._path:
            write_whole(self._path, self._latest.model_dump_json().encode() + b"\n")
        return True
