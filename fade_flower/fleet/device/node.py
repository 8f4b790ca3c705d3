"""A device's node: it takes the SuperLink's messages, and runs those whose code is approved.

Of any other bundle, nothing is written to the disk or imported.
"""

import json
import logging
import shutil
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from threading import Event, Thread
from typing import Any

import httpx
from flwr.app import Context, Error, RecordDict

from fade_flower.core.files import write_whole
from fade_flower.errors import FadeError
from fade_flower.federation.internals import node as flower
from fade_flower.federation.settings.device_disk import OUTBOX_FOLDER
from fade_flower.federation.wire.error_codes import ErrorCode
from fade_flower.fleet.bundles import Bundle
from fade_flower.fleet.device.approval import check_approved
from fade_flower.fleet.device.jobs import Died, Jobs
from fade_flower.fleet.device.link import Link, Lost, RunEnded
from fade_flower.fleet.device.reaching import address_for
from fade_flower.fleet.folders import DeviceFolder

log = logging.getLogger(__name__)

# After so long without a message, the fork server ends, and its memory is free again.
SECONDS_UNTIL_IDLE = 60
# Our relay holds a call for a message open. A bare SuperLink answers at once.
SECONDS_BETWEEN_CALLS, SECONDS_BETWEEN_HEARTBEATS = 1, 10
MOST_RUNS = 4


class KeyInUse(Exception):
    """The server counts another node with this key as connected."""


@dataclass(frozen=True)
class _Run:
    bundle: Bundle
    context: bytearray
    """It stays serialised, since a protobuf message keeps all that it has ever held."""
    library: str
    """The fork server may import this library, such as `timm:`, ahead of the jobs."""
    limit: int
    """It is fixed for the run, as the budget that the server plans for is."""


class Node:
    """A node outlasts each connection, and so does the state of its latest runs."""

    def __init__(self, device: DeviceFolder) -> None:
        self.device = device
        self._runs: dict[int, _Run] = {}
        self._jobs: tuple[_Run, Jobs] | None = None
        self._last_message = 0.0

    def serve(self) -> None:
        """Join the server, and answer its messages until that raises Lost."""
        with closing(Link(address_for(self.device))) as link, self._joined(link):
            log.info("Joined %s as client %d", self.device.address, self.device.client)
            while True:
                began = time.monotonic()
                if listed := link.next_message():
                    with suppress(RunEnded):
                        self._take(link, listed)
                    self._last_message = time.monotonic()
                else:
                    self.rest()
                    time.sleep(max(0, began + SECONDS_BETWEEN_CALLS - time.monotonic()))

    def rest(self) -> None:
        """Give torch's memory back, if no message has come for a while."""
        if time.monotonic() - self._last_message > SECONDS_UNTIL_IDLE:
            self.close()

    def close(self) -> None:
        if self._jobs:
            self._jobs[1].close()
        self._jobs = None

    def clear_away(self) -> None:
        """End any job, and delete its reply.

        A job that is killed has not noted that its masks are spent. Were a part of its reply left
        to be fetched, a server could have them used again, and subtract the two.
        """
        self.close()
        shutil.rmtree(self.device.state / OUTBOX_FOLDER, ignore_errors=True)

    @contextmanager
    def _joined(self, link: Link) -> Iterator[None]:
        # A node that could not sign off counts as connected for a minute, and cannot join. So
        # it does that now, which also tells the server not to await any reply from before.
        with suppress(OSError, ValueError):
            link.node.node_id = int((self.device.state / "node-id").read_bytes())
            link.deactivate()
        known = link.node.node_id
        try:
            link.activate()
        except httpx.HTTPStatusError as error:
            if (status := error.response.status_code) == httpx.codes.PRECONDITION_FAILED:
                raise KeyInUse from None
            raise Lost(f"HTTP {status}") from None
        except httpx.TransportError as error:
            raise Lost(f"the connection broke ({type(error).__name__})") from None
        if link.node.node_id != known:
            self._runs.clear()
            with suppress(FadeError):  # The disk is full, which the jobs will report.
                write_whole(self.device.state / "node-id", b"%d" % link.node.node_id)
        has_left = Event()

        def beat() -> None:
            while not has_left.wait(SECONDS_BETWEEN_HEARTBEATS):
                link.send_heartbeat()

        (heart := Thread(target=beat, daemon=True)).start()
        try:
            yield
        finally:
            has_left.set()
            heart.join()  # A late heartbeat would bring the node back.
            link.deactivate()

    def _take(self, link: Link, listed: flower.PullMessagesResponse) -> None:
        try:
            run = self._run(link, listed.messages_list[0].metadata.run_id)
            jobs = self._jobs_for(run)
        except FadeError as error:
            log.warning("Refused a run, since %s", error)
            link.refuse(listed, Error(ErrorCode.INVALID_FAB, str(error)))
            return
        try:
            jobs.serve(link, run.context, listed)
        except Died as reason:
            self.clear_away()
            log.warning("A job has ended early, since %s", reason)
            link.refuse(listed, Error(ErrorCode.CLIENT_APP_CRASHED, str(reason)))
        except Lost:
            self.clear_away()
            raise

    def _run(self, link: Link, run_id: int) -> _Run:
        """Return a run that the device's owner has approved, or raise FadeError."""
        if run_id not in self._runs:
            run, content = link.run(run_id)
            check_approved(bundle := Bundle.read(content), self.device)
            log.info("Running the code with the hash %s", bundle.digest)
            own = self.device.node_config() | {"approved": json.dumps(bundle.config)}
            config = dict(_flattened(bundle.config)) | run.override_config
            context = Context(run_id, link.node.node_id, dict(own), RecordDict(), config)
            library = str(config.get("model")).partition(":")[0][:20]
            library = f"{library}:" if library.isalpha() else ""
            self.close()  # So that its memory counts as free.
            stored = bytearray(flower.context_to_proto(context).SerializeToString())
            self._runs[run_id] = _Run(bundle, stored, library, self.device.limit_bytes())
            self._runs = dict(list(self._runs.items())[-MOST_RUNS:])
        return self._runs[run_id]

    def _jobs_for(self, run: _Run) -> Jobs:
        if self._jobs and not (self._jobs[0] is run and self._jobs[1].is_running()):
            self.close()
        self._jobs = self._jobs or (run, Jobs(run.bundle, run.library, self.device, run.limit))
        return self._jobs[1]


def _flattened(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield a config's values under dotted keys, as Flower has them."""
    for key, value in table.items():
        is_table = isinstance(value, dict)
        yield from _flattened(value, f"{prefix}{key}.") if is_table else [(prefix + key, value)]
