"""`fade join` and its node, without a server."""

import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from unittest.mock import MagicMock

import pytest

from fade_flower.app.cli import joining
from fade_flower.fleet import kit
from fade_flower.fleet.device.jobs import Died
from fade_flower.fleet.device.link import Lost
from fade_flower.fleet.device.node import Node
from fade_flower.fleet.folders import DeviceFolder


def test_a_floor_that_is_set_while_it_waits_holds_for_the_next_server(
    tmp_path, monkeypatch, capsys
):
    kit.create(tmp_path / "fleet", ["localhost"], 8443, devices=1)
    file = Path("fleet/device-0/device.toml")
    stricter = file.read_text().replace("least-group = 0", "least-group = 3")
    monkeypatch.setattr(joining, "_await_server", lambda _: file.write_text(stricter))
    monkeypatch.setattr(joining.Node, "serve", lambda node: sys.exit(node.device.least_group))
    with pytest.raises(SystemExit, match="3"):
        joining.join(lambda: DeviceFolder.read(file.parent, {"data-dir": str(tmp_path)}))
    first, _, second = capsys.readouterr().out.splitlines()
    assert "plain updates" in first
    assert "sums of 3 or more" in second


def test_the_processes_that_stay_on_a_device_do_not_load_torch():
    modules = "app.cli.main", "app.cli.joining"
    code = "".join(f"import fade_flower.{each}; " for each in modules)
    loaded = subprocess.check_output(
        [sys.executable, "-c", f"{code}import sys; print(*sys.modules)"]
    )
    assert b"flwr" in loaded.split()
    assert b"torch" not in loaded.split()


@pytest.mark.parametrize("ending", [Died("it thrashed"), Lost("the connection broke")])
def test_no_part_of_a_reply_outlasts_its_killed_job(tmp_path, monkeypatch, ending):
    kit.create(tmp_path / "fleet", ["localhost"], 8443, devices=1)
    node = Node(device := DeviceFolder.read(tmp_path / "fleet/device-0"))
    (reply := device.state / "outbox/0").parent.mkdir(parents=True)
    reply.write_bytes(b"half of a masked update")
    monkeypatch.setattr(node, "_run", MagicMock())
    monkeypatch.setattr(node, "_jobs_for", lambda run: MagicMock(**{"serve.side_effect": ending}))
    with suppress(Lost):
        node._take(link := MagicMock(), MagicMock())
    assert not reply.exists()
    assert link.refuse.called == isinstance(ending, Died)
