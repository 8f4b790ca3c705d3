"""Which CUDA graphs a node keeps, in the memory that it has for them.

Recording takes about as long as a client's training, so the pool must settle. When it is full, a
client waits for a graph of its kind, or trains without one, rather than evict what is still needed.
"""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cached_property

from fade_flower.core.training.fast.replay import RecordedStep

ROUNDS_UNTIL_STALE = 10
# After an out-of-memory error: the share of the pool that may fill again, and for how long at most.
SHARE_AFTER_ERROR, MOST_ROUNDS_OF_CAUTION = 0.75, 32


@dataclass(eq=False)
class Entry:
    kind: Hashable
    shape: tuple[int, ...]
    """This is the shape of a batch."""
    size: int
    is_rare: bool
    """It gets only room that no other wants."""
    last_round: int
    graph: RecordedStep | None = None
    """This is None until the graph is recorded."""

    @cached_property
    def key(self) -> Hashable:
        """Return a key that is equal for entries which can stand in for each other."""
        return self.kind, self.shape


class GraphPool:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.idle: list[Entry] = []
        """The one that was used longest ago comes first."""
        self.busy: list[Entry] = []
        self._evicted: set[Hashable] = set()
        self._lowered, self._lowered_until, self._rounds_of_caution = 0.0, 0, 1

    def take(self, wanted: Entry) -> Entry | None:
        """Take an idle entry with the wanted key, if there is one."""
        if found := next((entry for entry in self.idle if entry.key == wanted.key), None):
            found.last_round = wanted.last_round
            self.idle.remove(found)
            self.busy.append(found)
        return found

    def admit(self, wanted: Entry) -> Entry | None:
        """Make room for it, or change nothing and return None. An empty pool admits any."""
        is_lowered = wanted.last_round < self._lowered_until
        room = (self._lowered if is_lowered else self.capacity) - wanted.size
        kept = self.idle + self.busy
        while kept and sum(entry.size for entry in kept) > room:
            spare = (entry for entry in self._giving_way(wanted, kept) if entry in self.idle)
            if not (victim := next(spare, None)):
                return None
            kept.remove(victim)
        self._evicted |= {entry.key for entry in self.idle} - {entry.key for entry in kept}
        self.evict(lambda entry: entry not in kept)
        self.busy.append(wanted)
        return wanted

    def is_worth_waiting(self, wanted: Entry) -> bool:
        """Return whether a busy entry could serve the wanted one, or make room for it."""
        spare = self._giving_way(wanted, self.idle + self.busy)
        return any(entry.key == wanted.key or entry in spare for entry in self.busy)

    def release(self, entry: Entry) -> None:
        """Take an entry back, and keep it if it has a graph."""
        self.busy.remove(entry)
        if entry.graph:
            self.idle.append(entry)

    def evict(self, is_unwanted: Callable[[Entry], bool]) -> None:
        self.idle = [entry for entry in self.idle if not is_unwanted(entry)]

    def back_off(self, server_round: int) -> None:
        """Hold less for this round, since memory ran out, and for twice as long next time."""
        self._lowered = SHARE_AFTER_ERROR * sum(entry.size for entry in self.idle + self.busy)
        self.idle.clear()
        if server_round >= self._lowered_until:
            self._lowered_until = server_round + self._rounds_of_caution
            self._rounds_of_caution = min(MOST_ROUNDS_OF_CAUTION, 2 * self._rounds_of_caution)

    def _giving_way(self, wanted: Entry, entries: list[Entry]) -> list[Entry]:
        """Return the entries that the wanted one may replace, the least missed first."""
        stale = [e for e in entries if e.last_round <= wanted.last_round - ROUNDS_UNTIL_STALE]
        if wanted.is_rare:
            return stale
        copies = Counter(entry.key for entry in entries)
        # Only while that evens out the counts, or two kinds would take turns to evict each other.
        surplus = [e for e in entries if copies[e.key] > copies[wanted.key] + 1]
        surplus.sort(key=lambda entry: -copies[entry.key])
        is_new = not copies[wanted.key] and wanted.key not in self._evicted
        last_resort = entries if is_new and not surplus else []
        return stale + [entry for entry in entries if entry.is_rare] + surplus + last_resort
