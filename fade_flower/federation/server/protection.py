"""What a strategy knows of privacy, and of the folder in which a run keeps its records."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

from flwr.app import MetricRecord

from fade_flower.core.updates.transforms import Transform
from fade_flower.federation.wire.messages import StorePlace

if TYPE_CHECKING:
    from fade_flower.federation.server.collector import Collector, Outcome


class Folder(Protocol):
    clients: Path
    privacy: Path
    opened: Path

    def identity(self) -> str: ...
    def rounds_done(self) -> int: ...
    def update_summary(self, **changes: object) -> None: ...


def store_place(folder: Folder) -> StorePlace:
    return StorePlace(run=folder.identity(), folder=str(folder.clients))


class Noise(Transform):
    """Samples the cohort and noises the sums, as the server's half of differential privacy."""

    multiplier: float
    clipping_norm: float
    denominators: dict[str, float]

    @abstractmethod
    def open(self, folder: Folder) -> None: ...

    @abstractmethod
    def cohort(
        self, server_round: int, candidates: Sequence[int], public: Callable[[int], list[int]]
    ) -> list[int]: ...

    @abstractmethod
    def conclude(self, server_round: int, outcome: "Outcome") -> MetricRecord: ...


class Protection(NamedTuple):
    noise: Noise | None
    collector: type["Collector"]
