"""Which frozen weights each client would hold by now, as a device that loses none."""

from fade_flower.models.architecture import Architecture
from fade_flower.server.round_hook import Line
from fade_flower.training.job import Job
from fade_flower.updates.transforms import cached_parts, frozen_bytes

HELD = "frozen_layers"
"""Of the layers with frozen weights, how many. A job always gets the first ones."""


class Downloads:
    def __init__(self, architecture: Architecture) -> None:
        self.architecture = architecture
        self._held: dict[int, int] = {}

    def new_bytes(self, job: Job) -> int:
        return frozen_bytes(cached_parts(job, self.architecture)[self._held.get(job.client, 0) :])

    def note(self, job: Job) -> dict[str, int]:
        """The job was sent. What this returns joins its client's entry in the round's line."""
        held = max(self._held.get(job.client, 0), len(cached_parts(job, self.architecture)))
        if not held:
            return {}
        self._held[job.client] = held
        return {HELD: held}

    def recall(self, line: Line) -> None:
        """So that a resumed run counts on from where it was."""
        for entry in line.get("energy", {}).get("clients", ()):
            if entry.get(HELD, 0) > self._held.get(entry["client"], 0):
                self._held[entry["client"]] = entry[HELD]
