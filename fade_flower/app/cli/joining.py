"""`fade join`: keeping a device's SuperNode running, through whatever happens to the server."""

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import tomli_w

from fade_flower.app.cli.doctor import JETSON_MARK
from fade_flower.app.launch.guard import HOST, free_port
from fade_flower.app.launch.superlink import flowers_environment
from fade_flower.core.file_names import check_utf8
from fade_flower.core.files import write_whole
from fade_flower.errors import FadeError
from fade_flower.federation.settings.device_disk import OUTBOX_FOLDER
from fade_flower.fleet import certificates
from fade_flower.fleet.device.executor import Executor
from fade_flower.fleet.folders import DeviceFolder
from fade_flower.fleet.processes import ending_with_parent
from fade_flower.fleet.registry import check_registered

SECONDS_BETWEEN_TRIES, SECONDS_AFTER_FAILURE, SECONDS_TO_LEAVE = 2, 10, 10
GPU_FILES = Path("/dev/dri")
# For the SuperNode and its children: give a large block back once it is freed, and use huge pages,
# so that the next one is quick to fault in.
ALLOCATOR = {"GLIBC_TUNABLES": "glibc.malloc.mmap_threshold=131072:glibc.malloc.hugetlb=1"}


def join(read: Callable[[], DeviceFolder]) -> None:
    """Until it is stopped. A SuperNode ends when a new SuperLink does not know it."""
    device = _checked(read())
    _warn_of_closed_gpu()
    print(_protection(device), flush=True)
    while True:
        _await_server(device)
        if (now := read()) != device:  # Its owner may have asked for more protection.
            device = _checked(now)
            print(f"{device.FILE_NAME} has changed. {_protection(device)}", flush=True)
            continue
        print(f"Joining {device.address} as client {device.client}", flush=True)
        if _run_supernode(device):
            print("Trying again. After a crash, the server takes a minute to free this key.")
            time.sleep(SECONDS_AFTER_FAILURE)


def _checked(device: DeviceFolder) -> DeviceFolder:
    certificates.read_key(device.key, ssh=True)
    certificates.read_certificate(device.authority)
    device.check_protections()
    if not device.data.exists():
        raise FadeError(
            f"data-dir: {device.data} does not exist. Put this device's data there, or give "
            "--data-dir."
        )
    for setting, folder in (("data-dir", device.data), ("state-dir", device.state)):
        check_utf8(folder.resolve(), f"{setting}:")
    device.state.mkdir(parents=True, exist_ok=True)
    return device


def _protection(device: DeviceFolder) -> str:
    hidden = f"only hidden updates, for sums of {device.least_group} or more"
    sends = hidden if device.least_group else "plain updates if a run asks for them"
    return f"This device runs only approved code, and sends {sends}."


def _warn_of_closed_gpu() -> None:
    files = sorted(GPU_FILES.glob("renderD*")) if JETSON_MARK.exists() else []
    if closed := [file for file in files if not os.access(file, os.W_OK)]:
        print(
            f"Warning: this user cannot open {closed[0]}, so the Jetson will train on its CPU. "
            f"Give it the group render, number {closed[0].stat().st_gid} (docs/deployment.md).",
            flush=True,
        )


def _await_server(device: DeviceFolder) -> None:
    said = ""
    while True:
        try:
            return check_registered(device)
        except FadeError as error:
            if str(error) != said:
                print(f"Waiting, since {(said := str(error))}", flush=True)
        time.sleep(SECONDS_BETWEEN_TRIES)


def _run_supernode(device: DeviceFolder) -> int:
    shutil.rmtree(device.state / OUTBOX_FOLDER, ignore_errors=True)  # What a kill has left.
    config = device.state / "node.toml"
    write_whole(config, tomli_w.dumps(device.node_config()).encode())
    command = [sys.executable, "-P", "-u", "-m", "fade_flower.fleet.device.supernode"]
    command += ["--superlink", device.address, "--node-config", str(config)]
    command += ["--root-certificates", str(device.authority), "--port", str(port := free_port())]
    command += ["--auth-supernode-private-key", str(device.key), "--isolation", "process"]
    environment = ALLOCATOR | flowers_environment(device.state / "flwr")
    environment["XDG_CACHE_HOME"] = str(device.state / "cache")
    with subprocess.Popen(command, env=environment, preexec_fn=ending_with_parent()) as node:
        try:
            Executor(device, f"{HOST}:{port}", environment, lambda: node.poll() is None).serve()
        finally:
            node.terminate()  # It then signs off, and can come back at once.
            try:
                node.wait(SECONDS_TO_LEAVE)
            except subprocess.TimeoutExpired:
                node.kill()
    return node.returncode
