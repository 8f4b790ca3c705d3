"""`fade join`'s end of the fork server: it hands each message to a job, and watches that."""

import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from multiprocessing import Pipe

import psutil

from fade_flower.core.files import writing
from fade_flower.core.footprint import ALLOCATOR, Allowance
from fade_flower.federation.internals import node as flower
from fade_flower.fleet.bundles import Bundle
from fade_flower.fleet.device import fork_server
from fade_flower.fleet.device.link import UNKNOWN, Link, Lost
from fade_flower.fleet.device.watchdog import SECONDS_BETWEEN_LOOKS, Overrun, Watchdog
from fade_flower.fleet.folders import DeviceFolder
from fade_flower.fleet.processes import ending_with_parent

SECONDS_TO_END = 10


class Died(Exception):
    """A job ended before its reply was complete. The text says why."""


class Jobs:
    def __init__(self, bundle: Bundle, model: str, device: DeviceFolder, limit: int) -> None:
        # Each time anew, so that no earlier bundle has left a file there.
        shutil.rmtree(folder := device.state / "bundle", ignore_errors=True)
        with writing(folder):
            bundle.unpack(folder)
        self.allowance = Allowance(limit, os.getpid())
        environment = ALLOCATOR | dict(os.environ) | self.allowance.as_variables()
        environment["XDG_CACHE_HOME"] = str(device.state / "cache")
        self._socket, other = Pipe()
        with other:
            words = folder, bundle.client_app, model, other.fileno()
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", fork_server.__name__, *map(str, words)],
                env=environment,
                pass_fds=[other.fileno()],
                preexec_fn=ending_with_parent(),
            )

    def is_running(self) -> bool:
        return self._process.poll() is None

    def serve(self, link: Link, context: bytearray, listed: flower.PullMessagesResponse) -> None:
        """Have a job answer the message and update the context, or raise Died or Lost."""
        watchdog = Watchdog(self.allowance)
        deadline = time.monotonic() + listed.messages_list[0].metadata.ttl
        try:
            for frame in (json.dumps(link.address).encode(), context, listed.SerializeToString()):
                self._socket.send_bytes(frame)
            while True:
                while not self._socket.poll(SECONDS_BETWEEN_LOOKS):
                    watchdog.look()
                    if link.is_unknown:
                        raise Lost(UNKNOWN)
                    if time.monotonic() > deadline:
                        raise Lost("a job has outlasted the time that the server waits for it")
                said = self._socket.recv_bytes()
                if not said.startswith(fork_server.ANSWERING):
                    break
                context[:] = said[1:]
        except (EOFError, OSError, Overrun) as error:
            reason = error if isinstance(error, Overrun) else "its ClientApp was killed"
            raise Died(str(reason)) from None
        if said.startswith(fork_server.LOST):
            raise Lost(said[1:].decode())

    def close(self) -> None:
        """End the fork server and any job, and wait until their memory is free."""
        family: list[psutil.Process] = []
        with suppress(psutil.NoSuchProcess):
            family = psutil.Process(self._process.pid).children(recursive=True)
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self._socket.close()
        if family:  # It then reaps the job, and ends. In a container, nobody else may.
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(SECONDS_TO_END)
        self._process.kill()
        self._process.wait()
