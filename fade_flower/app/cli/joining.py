"""`fade join`: keeping a device's node running, through whatever happens to the server."""

import logging
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from threading import Event, Thread

from filelock import FileLock, Timeout

from fade_flower.app.cli.doctor import JETSON_MARK
from fade_flower.core.file_names import check_utf8
from fade_flower.core.options.budgets import size_text
from fade_flower.errors import FadeError
from fade_flower.fleet import certificates
from fade_flower.fleet.device.check_in import keep_in_touch
from fade_flower.fleet.device.link import Lost
from fade_flower.fleet.device.logs import log_with_times
from fade_flower.fleet.device.node import KeyInUse, Node
from fade_flower.fleet.device.reaching import check_registered
from fade_flower.fleet.folders import DeviceFolder

log = logging.getLogger(__name__)

SECONDS_BETWEEN_TRIES, SECONDS_UNTIL_FREED = 2, 30
# A server that is starting knows no key for a moment.
TRIES_UNTIL_SAID = 3
GPU_FILES = Path("/dev/dri")


def join(read: Callable[[], DeviceFolder]) -> None:
    """Serve one server after another, until this process is stopped."""
    log_with_times()
    _warn_of_closed_gpu()
    try:
        _follow(read)
    except KeyboardInterrupt:
        log.info("Stopped.")


def _follow(read: Callable[[], DeviceFolder]) -> None:
    while True:
        device = _checked(read())
        log.info("%s %s", _protection(device), _memory(device))
        try:
            with FileLock(device.state / f"client-{device.client}.lock", timeout=0):
                _serve(device, read)
        except Timeout:
            raise FadeError(f"Another `fade join` is using {device.state}.") from None
        log.info("%s has changed.", device.FILE_NAME)


def _serve(device: DeviceFolder, read: Callable[[], DeviceFolder]) -> None:
    """Serve until device.toml has changed: its owner may have asked for more protection."""
    with closing(Node(device)) as node, _in_touch(device):
        node.clear_away()
        while True:
            _await_server(node)
            if read() != device:
                return
            try:
                node.serve()
            except KeyInUse:
                log.warning("The server has a node with this key. Is the key on two devices?")
                time.sleep(SECONDS_UNTIL_FREED)
            except Lost as reason:
                log.info("Disconnected, since %s", reason)
            time.sleep(SECONDS_BETWEEN_TRIES)


@contextmanager
def _in_touch(device: DeviceFolder) -> Iterator[None]:
    Thread(target=keep_in_touch, args=(device, stop := Event()), daemon=True).start()
    try:
        yield
    finally:
        stop.set()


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


def _memory(device: DeviceFolder) -> str:
    if limit := device.limit_bytes():
        return f"Its memory-limit is {size_text(limit)}."
    return f"Its memory-budget is {device.memory_budget}."


def _warn_of_closed_gpu() -> None:
    files = sorted(GPU_FILES.glob("renderD*")) if JETSON_MARK.exists() else []
    if closed := [file for file in files if not os.access(file, os.W_OK)]:
        log.warning(
            "This user cannot open %s, so the Jetson will train on its CPU. Give it the group "
            "render, number %d (docs/installing-devices.md).",
            *(closed[0], closed[0].stat().st_gid),
        )


def _await_server(node: Node) -> None:
    tries = Counter[str]()
    while True:
        try:
            return check_registered(node.device)
        except FadeError as error:
            tries[str(error)] += 1
            if tries[str(error)] == TRIES_UNTIL_SAID:
                log.info("Waiting, since %s", error)
        node.rest()
        time.sleep(SECONDS_BETWEEN_TRIES)
