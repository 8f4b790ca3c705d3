"""Takes a SuperNode's tasks, and runs those whose code the device's owner has approved.

Of any other bundle, nothing is written to the disk or imported.
"""

import json
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import Pipe

import httpx

from fade_flower.core.files import writing
from fade_flower.errors import FadeError
from fade_flower.federation.internals.tasks import AcquireTaskRequest, TaskType
from fade_flower.federation.wire.error_codes import ErrorCode
from fade_flower.fleet.bundles import Bundle
from fade_flower.fleet.device import fork_server
from fade_flower.fleet.device.approval import check_approved
from fade_flower.fleet.device.tasks import Task, runtime_client
from fade_flower.fleet.folders import DeviceFolder
from fade_flower.fleet.processes import ending_with_parent

# In seconds. After so long without a task, the fork server ends, and its memory is free again.
PATIENCE, BUSY_PAUSE, IDLE_PAUSE, BETWEEN_HEARTBEATS = 60, 0.05, 0.25, 2


class OutOfStep(Exception):
    """The SuperNode may wait for a reply for ever, or have one too many. It has to start anew."""


class ForkServer:
    def __init__(
        self, bundle: Bundle, model: str, device: DeviceFolder, environment: Mapping[str, str]
    ) -> None:
        # Each time anew, so that no earlier bundle has left a file there.
        shutil.rmtree(folder := device.state / "bundle", ignore_errors=True)
        with writing(folder):
            bundle.unpack(folder)
        self._config = {"approved": json.dumps(bundle.config)}
        self._socket, other = Pipe()
        with other:
            words = folder, bundle.client_app, model, other.fileno()
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", fork_server.__name__, *map(str, words)],
                env=environment,
                pass_fds=[other.fileno()],
                preexec_fn=ending_with_parent(),
            )

    def serve(self, task: Task, is_wanted: Callable[[], bool]) -> bool:
        """Return whether the task got its answer. Raise OutOfStep if it may have a part of one."""
        said: list[bytes] = []
        with suppress(EOFError, OSError):
            for frame in (json.dumps(self._config).encode(), *task.frames()):
                self._socket.send_bytes(frame)
            while said in ([], [fork_server.ANSWERING]):
                if self._socket.poll(BETWEEN_HEARTBEATS):
                    said.append(self._socket.recv_bytes())
                elif is_wanted():
                    task.keep_alive()
                else:
                    return False
        if fork_server.ANSWERING in said and b"0" not in said:
            raise OutOfStep("a job ended while it was sending its reply")
        return b"0" in said

    def close(self) -> None:
        self._socket.close()
        self._process.kill()
        self._process.wait()


@dataclass
class Executor:
    device: DeviceFolder
    address: str
    """Of the SuperNode's Runtime API."""
    environment: Mapping[str, str]
    is_running: Callable[[], bool]
    _server: ForkServer | None = None
    _serves: tuple[bytes, str] = b"", ""
    """The bundle and the model that the fork server has imported."""

    def serve(self) -> None:
        """Take tasks until the SuperNode ends, or has to."""
        asked, last = AcquireTaskRequest(supported_task_types=[TaskType.CLIENT_APP]), 0.0
        try:
            with runtime_client(self.address) as client:
                while self.is_running():
                    with suppress(httpx.HTTPError):  # It is starting or ending.
                        if token := client.AcquireTask(asked).token:
                            self._take(token)
                            last = time.monotonic()
                    if time.monotonic() - last > PATIENCE:
                        self._end_server()
                    time.sleep(BUSY_PAUSE if self._server else IDLE_PAUSE)
        except OutOfStep as reason:
            print(f"Starting the SuperNode anew, since {reason}.", flush=True)
        finally:
            self._end_server()

    def _take(self, token: str) -> None:
        try:
            self._run(Task.begin(self.address, token))
        except httpx.HTTPError as error:
            # The SuperNode ends a task whose message it has lost, and awaits no reply to that.
            status = error.response.status_code if isinstance(error, httpx.HTTPStatusError) else 0
            if status != httpx.codes.UNAUTHORIZED and self.is_running():
                raise OutOfStep(f"a call to it failed: {error!r}") from None

    def _run(self, task: Task) -> None:
        with task.client:
            try:
                server = self._server_for(task)
            except FadeError as error:
                print(f"Refused a run, since {error}", flush=True)
                task.answer(task.failure(ErrorCode.INVALID_FAB, str(error)))
                return
            task.given.ClearField("fab")
            if not server.serve(task, self.is_running):
                self._end_server()
                task.answer(task.failure(ErrorCode.CLIENT_APP_CRASHED, "its ClientApp was killed"))

    def _server_for(self, task: Task) -> ForkServer:
        content = task.given.fab.content
        library = str(task.context.run_config.get("model")).partition(":")[0][:20]
        model = f"{library}:" if library.isalpha() else ""
        if not self._server or self._serves != (content, model):
            self._end_server()
            check_approved(bundle := Bundle.read(content), self.device)
            print(f"Running the code with the hash {bundle.digest}", flush=True)
            self._server = ForkServer(bundle, model, self.device, self.environment)
            self._serves = content, model
        return self._server

    def _end_server(self) -> None:
        if self._server:
            self._server.close()
        self._server, self._serves = None, (b"", "")
