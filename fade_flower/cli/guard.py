"""Runs `flwr run` against a SuperLink of its own, and leaves nothing behind.

    python -m fade_flower.cli.guard WORKSPACE [arguments of flwr run]

It is a process apart so that it outlives a launcher that is killed. Its standard input then
closes, and it ends all that it started.
"""

import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

HOST = "127.0.0.1"
SUPERLINK = ["flower-superlink", "--insecure", "--simulation", "--isolation", "process"]
SUPEREXEC = ["flower-superexec", "--insecure", "--runtime-api-address"]


def guard(workspace: Path, arguments: list[str]) -> None:
    done = threading.Event()
    threading.Thread(target=_watch_launcher, args=(done,), daemon=True).start()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: done.set())
    port = _free_port()
    flower_home = Path(os.environ["FLWR_HOME"])
    flower_home.mkdir()
    (flower_home / "config.toml").write_text(
        '[superlink]\ndefault = "own"\n'
        f'[superlink.own]\naddress = "{HOST}:{port}"\ninsecure = true\n'
    )
    # One process group for all. Left to itself, the SuperLink would start its SuperExec in another.
    link = subprocess.Popen(
        [*SUPERLINK, "--host", HOST, "--port", str(port)], stdin=subprocess.DEVNULL, process_group=0
    )
    start = partial(subprocess.Popen, stdin=subprocess.DEVNULL, process_group=link.pid)
    try:
        while link.poll() is None and not _listens(port) and not done.wait(0.05):
            pass
        if link.poll() is None and not done.is_set():
            # The apps' output reaches us through `flwr run`, and would otherwise come twice.
            executor = start([*SUPEREXEC, f"{HOST}:{port}"], stdout=subprocess.DEVNULL)
            run = start(["flwr", "run", *arguments])
            while all(each.poll() is None for each in (link, executor, run)):
                if done.wait(0.05):
                    break
    finally:
        # No grace: the run folder survives any kill.
        with suppress(ProcessLookupError):
            os.killpg(link.pid, signal.SIGKILL)
        link.wait()
        time.sleep(0.2)
        shutil.rmtree(workspace, ignore_errors=True)


def _watch_launcher(gone: threading.Event) -> None:
    os.read(sys.stdin.fileno(), 1)
    gone.set()


def _free_port() -> int:
    with socket.create_server((HOST, 0)) as probe:
        return int(probe.getsockname()[1])


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


if __name__ == "__main__":
    guard(Path(sys.argv[1]), sys.argv[2:])
