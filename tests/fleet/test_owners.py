"""Approved code, floors, hidden and small updates, on a real SuperLink, nginx and SuperNodes."""

import json
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path
from statistics import fmean
from threading import Thread
from types import SimpleNamespace

import psutil
import pytest
import tomli_w
import torch
from family import Family, read_until, until
from helpers import FADE, TINY, all_in, as_pairs, checkpoint, metrics, train, weights, write_tree

from fade_flower.app.launch.app_folder import lay_out, shipped_app
from fade_flower.app.launch.guard import free_port
from fade_flower.app.launch.signing import digest_of_app
from fade_flower.app.launch.superlink import flowers_environment
from fade_flower.fleet import kit
from fade_flower.fleet.folders import ServerFolder

pytestmark = [pytest.mark.slow, pytest.mark.deployment, pytest.mark.xdist_group("owners")]

RUN = {key: value for key, value in TINY.items() if "clients" not in key}
RUN |= {"num-server-rounds": 1, "evaluate-every": 0, "budgets": "full", "test-samples": 0}
MODEL = """
from torch import nn

def build(classes, width=8):
    return [nn.Flatten(), nn.Linear(432, width), nn.ReLU(), nn.Linear(width, classes)]
"""


class Fleet:
    """Each device has its own family of processes."""

    def __init__(self, home, devices):
        self.home, self.path, self.server, self.devices = home, home / "fleet", Family(), {}
        words = "--server", "localhost", "--devices", str(devices), "--port", str(free_port())
        assert self.server.run(*FADE, "fleet", "init", self.path, *words)[1] == 0

    def edit(self, file, old, new):
        text = (file := self.path / file).read_text()
        assert old in text
        file.write_text(text.replace(old, new))

    def switch_on(self, client, budget="64MiB", shape=(12, 12, 3)):
        images = self.home / f"images/client-{client}"
        if not images.exists():
            write_tree(images, seed=client, shape=shape)
        family = self.devices.setdefault(client, Family())
        family.environment["OMP_NUM_THREADS"] = "1"
        flags = "--data-dir", images, "--memory-budget", budget
        with (self.home / f"device-{client}.log").open("a") as log:
            family.start(*FADE, "join", self.path / f"device-{client}", *flags, log=log)

    def command(self, out, given=None):
        return *FADE, "run", "--fleet", self.path, "--out", out, *as_pairs(RUN | (given or {}))

    def run(self, out, given=None):
        return self.server.run(*self.command(out, given))

    def status(self):
        return json.loads(subprocess.check_output([*FADE, "fleet", "status", self.path, "--json"]))

    def simulated(self, out, given, count):
        """The same devices, inside this process."""
        folders = (self.home / f"images/client-{n}" for n in range(count))
        nodes = [{"partition-id": n, "data-dir": str(each)} for n, each in enumerate(folders)]
        return train(
            out, RUN | all_in(count, epsilon="auto", dataset="folder") | given, nodes=nodes
        )

    def kill(self):
        for family in (self.server, *self.devices.values()):
            family.kill()


@pytest.fixture
def fleet_of(tmp_path):
    made = []
    yield lambda count: made.append(Fleet(tmp_path, count)) or made[0]
    made[0].kill()


@pytest.fixture(scope="module")
def story(tmp_path_factory):
    """A compressed run, which a second device joins after round 1, and then `fade evaluate`."""
    fleet = Fleet(home := tmp_path_factory.mktemp("owners"), 1)
    try:
        fleet.switch_on(0)
        given = {"num-server-rounds": 10**5, "compression": "int8"}
        with fleet.server.start(*fleet.command(run := home / "run", given)) as server:
            read_until(server, "round 1/")
            kit.add(fleet.path)
            fleet.switch_on(1, budget="32MiB")
            read_until(server, "  client 1  ")
            read_until(server, "round ")
            during = fleet.status()
            alive = {client: len(family.alive()) for client, family in fleet.devices.items()}
            server.terminate()
            server.communicate()
        after = fleet.status()
        flags = "--fleet", fleet.path, "--json", "--steps", "2", "--no-checks"
        evaluate = [*FADE, "evaluate", run, *flags]
        report = json.loads(subprocess.check_output(evaluate, env=fleet.server.environment))
    finally:
        fleet.kill()
    return SimpleNamespace(**locals())


@pytest.mark.lengthy
def test_the_cohort_grows_with_the_fleet(story):
    cohorts = [line["clients"] for line in metrics(story.run)]
    assert (cohorts[0], cohorts[-1]) == ([0], [0, 1])


@pytest.mark.lengthy
def test_a_compressed_round_moves_a_quarter_of_the_bytes(story):
    whole = story.fleet.simulated("whole", {}, 1)
    share = metrics(story.run)[0]["bytes_up"] / metrics(whole)[0]["bytes_up"]
    assert share == pytest.approx(0.27, abs=0.01)


@pytest.mark.lengthy
def test_the_status_lists_each_device_during_a_run_and_after_it(story, fade):
    assert [each["connected"] for each in story.during + story.after] == [True] * 2 + [False] * 2
    for device, budget in zip(story.after, (64, 32), strict=True):
        assert (device["budget_bytes"], device["trains_on"]) == (budget * 2**20, "cpu")
        assert (device["module"], device["error"]) == ("conv1..fc2", "")
        assert device["last_seen"]
        assert device["seconds"] > 0
        assert device["peak_bytes"] > 10**8
    assert "32MiB" in fade("fleet", "status", story.fleet.path)[1]


@pytest.mark.lengthy
def test_devices_score_each_class_on_their_own_images(story, fade):
    scores = [
        json.loads(
            fade(
                "evaluate", story.run, "--data-dir", images, "--json", "--steps", 2, "--no-checks"
            )[1]
        )
        for images in sorted((story.home / "images").iterdir())
    ]
    assert [row["samples"] for row in story.report["by_client"]] == [s["samples"] for s in scores]
    for key in ("clean_accuracy", "robust_accuracy"):
        assert [row[key] for row in story.report["by_client"]] == [each[key] for each in scores]
        for at, row in enumerate(story.report["by_class"]):
            own = [each["by_class"][at] for each in scores]
            mean = fmean([each[key] for each in own], [each["samples"] for each in own])
            assert row[key] == pytest.approx(mean)
    assert [row["class"] for row in story.report["by_class"]] == ["ant", "bee", "cat"]


@pytest.mark.lengthy
def test_no_process_outlives_its_job(story):
    """`fade join`, the fork server, and at most one job."""
    assert set(story.alive.values()) <= {2, 3}


@pytest.mark.lengthy
def test_a_device_refuses_an_altered_bundle_before_it_imports_any_of_it(fleet_of, monkeypatch):
    fleet, mark = fleet_of(1), Path("imported").resolve()
    lay_out(app := Path("app").resolve(), shipped_app())
    with (app / "client_app.py").open("a") as file:
        file.write(
            f"import os\nopen({str(mark)!r} + os.environ['FADE_TEST_FAMILY'], 'w').close()\n"
        )
    fleet.switch_on(0)
    monkeypatch.chdir(app)
    assert "this is not signed" in fleet.run("run")[0]
    # The server offers the good bundle's signature, and one by a key of its own.
    digest = fleet.server.run(*FADE, "fleet", "hash")[0].strip()
    [good] = (signatures := fleet.path / "server/signatures").iterdir()
    shutil.copyfile(good, signatures / digest)
    kit.create(other := fleet.home / "other", ["localhost"], 1, devices=1)
    kit.sign(fleet.path, digest, other / kit.SIGNING_KEY)

    printed, status = fleet.run("run")
    assert status == 1
    assert f"its owner has not approved this code, whose hash is {digest}" in printed
    assert "has not approved" in fleet.status()[0]["error"]
    assert not (imported := Path(f"{mark}{fleet.devices[0].mark}")).exists()
    assert not (fleet.path / "device-0/state/bundle").exists()

    assert fleet.server.run(*FADE, "fleet", "sign", fleet.path)[1] == 0
    assert fleet.run("run")[1] == 0
    assert imported.exists()


@pytest.mark.lengthy
def test_a_setting_cannot_name_what_the_pinned_bundle_does_not(fleet_of):
    fleet, given = fleet_of(1), {"model": "mine:build"}
    Path("mine.py").write_text(MODEL)
    digest = fleet.server.run(*FADE, "fleet", "hash", *as_pairs(given))[0].strip()
    fleet.edit("device-0/device.toml", "bundles = []", f'bundles = ["{digest}"]')
    fleet.edit("device-0/device.toml", "signers =", "# signers =")
    fleet.edit("server/server.toml", "signers =", "# signers =")
    fleet.switch_on(0)
    assert fleet.run("run", given)[1] == 0
    # A server that sends the approved bundle, with other settings.
    cheat = (
        "import sys; from fade_flower.app.launch import signing;"
        "from fade_flower.app.cli.main import main;"
        "signing.outside_settings = lambda _: {'model': 'mine:build', 'model-options': ''}; main()"
    )
    words = fleet.command("other", given | {"model-options": "width = 9"})[len(FADE) :]
    printed, status = fleet.server.run(sys.executable, "-c", cheat, *words)
    assert status == 1
    assert "model-options: the bundle that this device's owner approved does not list" in printed


@pytest.mark.lengthy
def test_over_a_slow_link_a_device_that_has_refused_a_run_serves_the_next(fleet_of, bad_link):
    """Both runs have the same SuperLink, so the device stays connected."""
    fleet = fleet_of(1)
    port = ServerFolder.find(fleet.path).port
    lay_out(app := Path("app").resolve(), shipped_app())
    shutil.copytree(app, other := Path("other").resolve())
    with (other / "client_app.py").open("a") as file:
        file.write("UNAPPROVED = True\n")
    # With no signature to fetch, it refuses while the message is still on its way.
    fleet.edit("device-0/device.toml", "bundles = []", f'bundles = ["{digest_of_app(app)}"]')
    fleet.edit("device-0/device.toml", "signers =", "# signers =")
    given = RUN | all_in(1, dataset="folder", epsilon="auto")
    with (
        bad_link(port, delay=0.15) as slow,
        fleet.server.start(*FADE, "fleet", "serve", fleet.path) as server,
    ):
        fleet.edit("device-0/device.toml", f"port = {port}", f"port = {slow.port}")
        flower_home = read_until(server, "FLWR_HOME=").rpartition("=")[2].strip()
        fleet.server.environment |= flowers_environment(Path(flower_home))
        Thread(target=server.stdout.read, daemon=True).start()
        fleet.switch_on(0)
        until(lambda: "Joined" in Path("device-0.log").read_text())

        def run(app, out):
            Path("run.toml").write_text(
                tomli_w.dumps(given | {"output-dir": str(fleet.home / out)})
            )
            return fleet.server.run("flwr", "run", app, "--stream", "--run-config", "run.toml")[0]

        try:
            assert "its owner has not approved this code" in run(other, "refused")
            assert "round 1/1" in run(app, "served")
        finally:
            server.terminate()
    assert checkpoint("served") == checkpoint(fleet.simulated("simulated", {}, 1))
    assert Path("device-0.log").read_text().count("Joined") == 1


@pytest.mark.lengthy
def test_a_killed_job_is_reported_at_once_and_the_device_goes_on(fleet_of):
    fleet = fleet_of(1)
    fleet.switch_on(0)
    with fleet.server.start(*fleet.command("run", {"local-steps": 50_000})) as server:
        read_until(server, "Writing to")

        def jobs():
            forks = [p for p in fleet.devices[0].alive() if "fork_server" in " ".join(p.cmdline())]
            return [p for p in forks if psutil.Process(p.ppid()) in forks]

        until(jobs)
        jobs()[0].kill()
        read_until(server, "Client 0 ran out of memory")
        until(jobs)
        server.terminate()


GREEDY = """
import os, time
from torch import nn

class Greedy(nn.Identity):
    def forward(self, inputs):
        mark = os.environ.get("GREED", "")
        if self.training and not inputs.is_meta and os.path.exists(mark):
            os.remove(mark)
            held = b"x" * 2**30
            time.sleep(60)
        return inputs

def build(classes):
    body = nn.Conv2d(3, 64, 3), Greedy(), nn.Conv2d(64, 4, 3)
    return [*body, nn.Flatten(), nn.Linear(256, classes)]
"""


@pytest.mark.lengthy
def test_a_job_over_the_limit_is_stopped_and_the_next_is_planned_smaller(fleet_of, monkeypatch):
    fleet, given = fleet_of(1), {"model": "greedy:build"}
    Path("greedy.py").write_text(GREEDY)
    (mark := Path("mark").resolve()).touch()
    monkeypatch.setenv("GREED", str(mark))
    assert fleet.server.run(*FADE, "fleet", "sign", fleet.path, *as_pairs(given))[1] == 0
    fleet.edit("device-0/device.toml", 'memory-limit = "auto"', 'memory-limit = "1200MiB"')
    fleet.switch_on(0, budget="auto")
    printed, status = fleet.run("run", given)
    assert status == 0, printed
    assert "Client 0 ran out of memory. From now on it has" in printed
    assert re.search(r"took \S+ of its memory-limit, 1200MiB", Path("device-0.log").read_text())


@pytest.mark.lengthy
def test_a_device_goes_on_after_cuts_and_its_log_has_times_and_no_error(fleet_of, bad_link):
    fleet = fleet_of(1)
    with bad_link(port := ServerFolder.find(fleet.path).port) as link:
        fleet.edit("device-0/device.toml", f"port = {port}", f"port = {link.port}")
        fleet.switch_on(0)
        with fleet.server.start(*fleet.command("run", {"num-server-rounds": 8})) as server:
            for done in (1, 3, 5):
                read_until(server, f"round {done}/")
                time.sleep(done / 20)
                link.cut_until = time.monotonic() + 2
            printed = server.communicate(timeout=200)[0]
    assert server.returncode == 0, printed
    expected = fleet.simulated("simulated", {"num-server-rounds": 8}, 1)
    assert checkpoint("run") == checkpoint(expected)
    lines = Path("device-0.log").read_text().splitlines()
    assert all(re.match(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d[+-]\d{4} (?!Err|Warn)", x) for x in lines)
    assert any("Round 8: trained conv1..fc2" in line for line in lines)


@pytest.mark.lengthy
def test_floors_masks_and_encryption(fleet_of):
    fleet = fleet_of(3)
    holder = shutil.move(fleet.path / "key-holder", fleet.home / "elsewhere")
    command = " ".join([*FADE, "fleet", "hold-key", str(holder)])
    fleet.edit("server/server.toml", 'key-holder = ""', f'key-holder = "{command}"')
    for client in range(3):
        fleet.edit(f"device-{client}/device.toml", "least-group = 0", "least-group = 3")
        fleet.switch_on(client)
    printed, status = fleet.run("plain")
    assert (status, "only in sums of 3 or more" in printed) == (1, True)
    expected = fleet.simulated("simulated", {"secure-aggregation": True}, 3)
    for name, value in {"secure-aggregation": True, "encryption": "ckks"}.items():
        printed, status = fleet.run(name, {name: value})
        assert status == 0, printed
        assert checkpoint(name) == checkpoint(expected)


@pytest.mark.lengthy
def test_resnet_50_goes_through_nginx_masked(fleet_of):
    fleet = fleet_of(3)
    given = {"model": "torchvision:resnet50", "pretrained": False, "image-size": 32, "epsilon": 0}
    given |= {"local-steps": 1, "learning-rate": 0.001}
    assert fleet.server.run(*FADE, "fleet", "sign", fleet.path, *as_pairs(given))[1] == 0
    for client in range(3):
        fleet.switch_on(client, budget="1GiB", shape=(32, 32, 3))
    printed, status = fleet.run("run", given | {"secure-aggregation": True})
    assert status == 0, printed
    assert metrics("run")[0]["bytes_up"] > 3 * 4 * 23_000_000
    plain = weights(fleet.simulated("plain", given, 3))
    torch.testing.assert_close(weights("run"), plain, atol=1e-5, rtol=1e-5)
