"""Noticing a job that passes the device's limit, or that thrashes below a hard one."""

import time
from collections import deque

import psutil

from fade_flower.core import footprint, limits
from fade_flower.core.options.budgets import size_text

SECONDS_BETWEEN_LOOKS, SECONDS_BETWEEN_COUNTS = 0.25, 2
# A job may read its weights from the disk all the time. It thrashes only if it does so while there
# is no room for torch's code either, which the kernel then reads again and again.
LEAST_ROOM, FAULTS_A_SECOND, SECONDS_OF_THRASHING = 64 * 2**20, 50, 3


class Overrun(Exception):
    """The job has to be stopped, for the reason in the text."""


class Watchdog:
    def __init__(self, allowance: footprint.Allowance) -> None:
        self._allowance, self._was_over = allowance, False
        self._shared, self._counted_at = 0, 0.0
        self._cramped = deque[tuple[float, int]]()
        """The time and the count of major faults, at each look since room ran out."""

    def look(self) -> None:
        """Raise Overrun if the job has to be stopped."""
        family, limit = self._allowance.family(), self._allowance.limit
        taken = self._taken_by(family) if limit else 0
        # Twice, since memory that is free and kept takes a moment to go back.
        if (is_over := taken > limit) and self._was_over:
            raise Overrun(f"it took {size_text(taken)} of its memory-limit, {size_text(limit)}")
        self._was_over = is_over
        room = min([psutil.virtual_memory().available, *limits.left_in_cgroups()])
        if room >= LEAST_ROOM:
            self._cramped.clear()
            return
        self._cramped.append((now := time.monotonic(), faults := footprint.major_faults(family)))
        if now - self._cramped[0][0] >= SECONDS_OF_THRASHING:
            then, before = self._cramped.popleft()
            if (rate := (faults - before) / (now - then)) >= FAULTS_A_SECOND:
                raise Overrun(
                    f"it thrashed, reading {rate:.0f} pages a second again, with {size_text(room)} "
                    "of memory left"
                )

    def _taken_by(self, family: list[psutil.Process]) -> int:
        """Return what the device takes, exactly if that is over its limit.

        Counting the shared pages at each look would take a tenth of a core from the job.
        """
        rough, now = footprint.roughly_taken_by(family), time.monotonic()
        is_stale = now - self._counted_at >= SECONDS_BETWEEN_COUNTS
        if rough - (0 if is_stale else self._shared) > self._allowance.limit:
            self._shared, self._counted_at = rough - footprint.least_taken_by(family), now
        return rough - self._shared
