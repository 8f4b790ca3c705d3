"""A real fleet on loopback, with one device."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import fade_flower
from fade_flower.app.launch.app_folder import Config, merged
from fade_flower.app.launch.guard import free_port
from fade_flower.app.launch.signing import digest_for
from fade_flower.fleet import kit
from fade_flower.fleet.folders import LOOPBACK, ServerFolder


def server_in(home: Path) -> ServerFolder:
    if not (home / "fleet").exists():
        home.mkdir(parents=True, exist_ok=True)
        kit.create(home / "fleet", [LOOPBACK], free_port(), devices=1)
    return ServerFolder.find(home / "fleet")


def run_signed(home: Path, out: Path, *configs: Config) -> Path:
    kit.sign(home / "fleet", digest_for(merged(*configs)))
    return fade_flower.run(*configs, fleet=home / "fleet", out=out)


@contextmanager
def joined(home: Path, images: Path, budget: str, port: int) -> Iterator[int]:
    """Yields the id of the process, `fade join`, that all the device's others descend from."""
    file = home / "fleet/device-0/device.toml"
    file.write_text(
        f'client = 0\nserver = "{LOOPBACK}"\nport = {port}\nmemory-budget = "{budget}"\n'
        f"signers = {[*ServerFolder.find(home / 'fleet').signers]}\n"
    )
    python = os.environ.get("DEVICE_PYTHON", sys.executable)
    join = [python, "-m", "fade_flower", "join", str(file.parent), "--data-dir", str(images)]
    with (
        (home / "device.log").open("a") as log,
        subprocess.Popen(join, stdout=log, stderr=log) as device,
    ):
        try:
            yield device.pid
        finally:
            device.terminate()
