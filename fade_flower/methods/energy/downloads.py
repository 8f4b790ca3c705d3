"""Which frozen weights each client would hold by now, as a device that loses none."""

from fade_flower.core.training.job import Job
from fade_flower.core.updates.traffic import cached_bytes, cached_parts
from fade_flower.federation.experiment import Experiment
from fade_flower.federation.server.round_hook import Line

HELD = "frozen_layers"
"""This says how many of the layers with frozen weights or bases are held. A job always gets the
first ones."""


class Downloads:
    def __init__(self, experiment: Experiment) -> None:
        self.architecture, self.settings = experiment.architecture, experiment.settings
        self._held: dict[int, int] = {}

    def new_bytes(self, job: Job) -> int:
        parts = cached_parts(job, self.architecture, self.settings.sharing)
        return cached_bytes(parts[self._held.get(job.client, 0) :], self.settings.sharing)

    def note(self, job: Job) -> dict[str, int]:
        """Note that the job was sent.

        What this returns joins its client's entry in the round's line.
        """
        parts = cached_parts(job, self.architecture, self.settings.sharing)
        if not (held := max(self._held.get(job.client, 0), len(parts))):
            return {}
        self._held[job.client] = held
        return {HELD: held}

    def recall(self, line: Line) -> None:
        """Read what clients held from a past round's line, so that a resumed run counts on from
        there.
        """
        for entry in line.get("energy", {}).get("clients", ()):
            if entry.get(HELD, 0) > self._held.get(entry["client"], 0):
                self._held[entry["client"]] = entry[HELD]
