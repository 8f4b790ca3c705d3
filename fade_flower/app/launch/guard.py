"""Runs a SuperLink and the programs around it, and leaves nothing behind.

    python -m fade_flower.app.launch.guard WORKSPACE

It is a process apart so that it outlives a launcher that is killed. Its standard input then
closes, and it ends all that it started. So it does when any one of the programs ends.
"""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from fade_flower.fleet.processes import ending_with_parent

HOST = "127.0.0.1"
PLAN = "plan.json"
"""The SuperLink's `port`, and `commands`, of which it is the first."""


def guard(workspace: Path) -> None:
    done = threading.Event()
    threading.Thread(target=_watch_launcher, args=(done,), daemon=True).start()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: done.set())
    plan = json.loads((workspace / PLAN).read_bytes())
    first, *others = plan["commands"]
    link = _start(first, group=0)
    try:
        while link.poll() is None and not listens(plan["port"]) and not done.wait(0.05):
            pass
        if link.poll() is None and not done.is_set():
            started = [link, *(_start(command, link.pid) for command in others)]
            while all(each.poll() is None for each in started) and not done.wait(0.05):
                pass
    finally:
        # No grace: the run folder survives any kill.
        with suppress(ProcessLookupError):
            os.killpg(link.pid, signal.SIGKILL)
        link.wait()
        time.sleep(0.2)
        shutil.rmtree(workspace, ignore_errors=True)


def _start(command: list[str], group: int) -> "subprocess.Popen[bytes]":
    # The apps' output reaches us through `flwr run`, and would otherwise come twice.
    output = subprocess.DEVNULL if command[0] == "flower-superexec" else None
    return subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=output,
        process_group=group,
        preexec_fn=ending_with_parent(),
    )


def _watch_launcher(gone: threading.Event) -> None:
    os.read(sys.stdin.fileno(), 1)
    gone.set()


def free_port() -> int:
    with socket.create_server((HOST, 0)) as probe:
        return int(probe.getsockname()[1])


def listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


if __name__ == "__main__":
    guard(Path(sys.argv[1]))
