"""What the server knows of each device, in files that outlast it, for `fade fleet status`.

The launcher writes who is connected, and the ServerApp how each device has fared.
"""

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ValidationError

from fade_flower.core.files import write_whole

STATUS_VARIABLE = "FADE_FLEET_STATUS"
"""Names the folder to a ServerApp."""
SECONDS_BETWEEN_WRITES, SECONDS_UNTIL_STALE = 5, 15


class StatusModel(BaseModel):
    NAME: ClassVar[str]

    @classmethod
    def read(cls, folder: Path) -> Self:
        with suppress(OSError, ValidationError):
            return cls.model_validate_json((folder / cls.NAME).read_bytes())
        return cls()

    def write(self, folder: Path) -> None:
        """Write the file if that is possible, since a run can go on without it.

        The launcher has warned if the folder cannot be written.
        """
        with suppress(OSError):
            write_whole(folder / self.NAME, self.model_dump_json().encode())


class Connections(StatusModel):
    NAME = "connections.json"

    written: float = 0
    connected: set[int] = set()
    last_seen: dict[int, float] = {}
    since: dict[int, float] = {}
    """When each last connected."""

    def is_connected(self, client: int) -> bool:
        """Return whether a fresh list names the client.

        A server that was killed has left its last list behind.
        """
        return client in self.connected and time.time() - self.written < SECONDS_UNTIL_STALE

    def note(self, connected: set[int], folder: Path) -> None:
        now = time.time()
        if connected != self.connected or now - self.written > SECONDS_BETWEEN_WRITES:
            self.since |= {client: now for client in connected if not self.is_connected(client)}
            self.written, self.connected = now, connected
            self.last_seen |= dict.fromkeys(connected, now)
            self.write(folder)


class Device(BaseModel):
    budget_bytes: int | None = None
    trains_on: str = ""
    has_idle_gpu: bool = False
    round: int | None = None
    module: str = ""
    seconds: float | None = None
    peak_bytes: int | None = None
    error: str = ""
    error_time: float | None = None
    held_back_until: float | None = None
    """Its `daily-writes` keeps it from training until this time."""


class Devices(StatusModel):
    NAME = "devices.json"

    by_client: dict[int, Device] = {}


class StatusFile:
    """Writes the devices' status for the ServerApp. Outside a fleet of ours, it writes nothing."""

    def __init__(self) -> None:
        named = os.environ.get(STATUS_VARIABLE)
        self._folder = Path(named) if named else None
        self._devices = Devices.read(self._folder) if self._folder else Devices()

    def note(self, client: int, **changes: Any) -> None:
        changes |= {"error_time": time.time()} if "error" in changes else {}
        known = self._devices.by_client
        known[client] = known.get(client, Device()).model_copy(update=changes)

    def save(self) -> None:
        if self._folder:
            self._devices.write(self._folder)
