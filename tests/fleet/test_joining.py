"""`fade join` and its SuperNode, without a server."""

import subprocess
import sys
from pathlib import Path

import pytest

from fade_flower.app.cli import joining
from fade_flower.fleet import kit
from fade_flower.fleet.folders import DeviceFolder

TURNED_AWAY = """
import runpy, threading, httpx, flwr.supernode.cli

def heartbeat():
    httpx.Response(401, request=httpx.Request("POST", "https://localhost")).raise_for_status()

def broken_off():
    threading.Thread(target=threading.Event().wait).start()
    (thread := threading.Thread(target=heartbeat)).start()
    thread.join()
    raise KeyboardInterrupt

flwr.supernode.cli.flower_supernode = broken_off
runpy.run_module("fade_flower.fleet.device.supernode", run_name="__main__")
"""


def test_a_floor_that_is_set_while_it_waits_holds_for_the_next_server(
    tmp_path, monkeypatch, capsys
):
    kit.create(tmp_path / "fleet", ["localhost"], 8443, devices=1)
    file = Path("fleet/device-0/device.toml")
    stricter = file.read_text().replace("least-group = 0", "least-group = 3")
    monkeypatch.setattr(joining, "_await_server", lambda _: file.write_text(stricter))
    monkeypatch.setattr(joining, "_run_supernode", lambda device: sys.exit(device.least_group))
    with pytest.raises(SystemExit, match="3"):
        joining.join(lambda: DeviceFolder.read(file.parent, {"data-dir": str(tmp_path)}))
    first, second, _ = capsys.readouterr().out.splitlines()
    assert "plain updates" in first
    assert "sums of 3 or more" in second


@pytest.mark.slow
def test_a_supernode_that_is_turned_away_says_so_and_ends():
    command = [sys.executable, "-u", "-c", TURNED_AWAY]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert ended.returncode == 1
    assert "no longer knows" in ended.stdout
    assert "HTTPStatusError" not in ended.stderr


def test_the_processes_that_stay_on_a_device_do_not_load_torch():
    modules = "app.cli.main", "app.cli.joining", "fleet.device.supernode"
    code = "".join(f"import fade_flower.{each}; " for each in modules)
    loaded = subprocess.check_output(
        [sys.executable, "-c", f"{code}import sys; print(*sys.modules)"]
    )
    assert b"flwr" in loaded.split()
    assert b"torch" not in loaded.split()
