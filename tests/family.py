"""Real processes for a test, which can all be found and ended afterwards."""

import os
import socket
import subprocess
import tempfile
import time
import uuid
from contextlib import suppress

import psutil

from fade_flower.app.launch.runtimes import STAY_LOCAL

_REFUSING = socket.socket()
_REFUSING.bind(("127.0.0.1", 0))
PROXY = f"http://127.0.0.1:{_REFUSING.getsockname()[1]}"


class Family:
    """The processes that one test started, known by a mark in their environment."""

    def __init__(self):
        self.mark = uuid.uuid4().hex
        self.environment = {**os.environ, **STAY_LOCAL, "FADE_TEST_FAMILY": self.mark}
        # As on a campus. Whatever goes to this proxy fails.
        self.environment |= dict.fromkeys(("http_proxy", "HTTPS_PROXY"), PROXY)
        self.environment |= {"no_proxy": "", "NO_PROXY": ""}
        # Ray renames its workers by overwriting the memory that their environment is read from.
        self.environment["SPT_NOENV"] = "1"

    def alive(self):
        everyone = psutil.process_iter(["environ"])
        return [
            p for p in everyone if (p.info["environ"] or {}).get("FADE_TEST_FAMILY") == self.mark
        ]

    def start(self, *command, log=subprocess.PIPE):
        options = {"stdout": log, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen(command, env=self.environment, start_new_session=True, **options)

    def run(self, *command):
        # Not a pipe, which a child of the command could hold open.
        with tempfile.TemporaryFile("w+") as log:
            status = self.start(*command, log=log).wait(timeout=300)
            log.seek(0)
            return log.read(), status

    def kill(self):
        for process in self.alive():
            with suppress(psutil.NoSuchProcess):
                process.kill()

    def dies_out(self):
        deadline = time.monotonic() + 30
        while self.alive() and time.monotonic() < deadline:
            time.sleep(0.1)
        return not self.alive()


def read_until(process, text):
    seen = ""
    while text not in seen:
        line = process.stdout.readline()
        assert line, seen
        seen += line
    return seen


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)
