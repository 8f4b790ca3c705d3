"""A real fleet on loopback, and the memory that its processes take.

DEVICE_PYTHON may name a device's own Python, after any words that put it under a hard limit:

    DEVICE_PYTHON="systemd-run --user --scope -p MemoryMax=550M /opt/fade/bin/python"
"""

import os
import shlex
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import tomli_w

import fade_flower
from fade_flower.app.launch.app_folder import Config, merged
from fade_flower.app.launch.guard import free_port
from fade_flower.app.launch.signing import digest_for
from fade_flower.fleet import kit
from fade_flower.fleet.folders import LOOPBACK, ServerFolder

MIB = 2**20

Program = subprocess.Popen[bytes]


def server_in(home: Path, devices: int = 1) -> ServerFolder:
    if not (home / "fleet").exists():
        home.mkdir(parents=True, exist_ok=True)
        kit.create(home / "fleet", [LOOPBACK], free_port(), devices)
    return ServerFolder.find(home / "fleet")


def run_signed(home: Path, out: Path, *configs: Config) -> Path:
    kit.sign(home / "fleet", digest_for(merged(*configs)))
    return fade_flower.run(*configs, fleet=home / "fleet", out=out)


def device_command(*words: object) -> list[str]:
    python = shlex.split(os.environ.get("DEVICE_PYTHON", "")) or [sys.executable]
    return [*python, "-m", "fade_flower", *map(str, words)]


def switch_on(home: Path, client: int, keys: Mapping[str, object]) -> Program:
    """Start `fade join` with these keys in its device.toml. It logs to `device-N.log`."""
    server, folder = ServerFolder.find(home / "fleet"), home / f"fleet/device-{client}"
    usual = {"client": client, "server": LOOPBACK, "port": server.port, "signers": server.signers}
    (folder / "device.toml").write_text(tomli_w.dumps(usual | dict(keys)))
    with (home / f"device-{client}.log").open("a") as log:
        return subprocess.Popen(
            device_command("join", folder), stdout=log, stderr=subprocess.STDOUT
        )


@contextmanager
def joined(home: Path, keys: Mapping[str, object], client: int = 0) -> Iterator[Program]:
    """Give the process, `fade join`, from which all the device's others descend."""
    with switch_on(home, client, keys) as device:
        try:
            yield device
        finally:
            device.terminate()


def family_of(root: Program) -> list[psutil.Process]:
    process = psutil.Process(root.pid)
    return [process, *process.children(recursive=True)]


def kibibytes(process: psutil.Process, field: str, file: str = "status") -> int:
    lines = Path(f"/proc/{process.pid}/{file}").read_text().splitlines()
    return sum(int(line.split()[1]) for line in lines if line.startswith(f"{field}:"))


def sampled(root: Program) -> float | None:
    """Return the resident MiB of a process and all below it, or None if one ended meanwhile.

    A page that several share counts once. The kernel's own shares would give part of each file to
    the server on this machine.
    """
    files, own = Counter[str](), 0
    with suppress(psutil.Error, OSError):
        for process in family_of(root):
            for mapping in process.memory_maps():
                files[mapping.path] = max(files[mapping.path], mapping.rss - mapping.anonymous)
            own += kibibytes(process, "Pss_Anon", "smaps_rollup")
        return own / 1024 + files.total() / MIB
    return None
