"""A real SuperLink, the shipped nginx config and three SuperNodes, with TLS, on loopback."""

import json
import re
import shutil
import ssl
from pathlib import Path
from types import SimpleNamespace

import httpx
import psutil
import pytest
import tomli_w
import torch
from family import Family, read_until, until
from helpers import (
    FADE,
    TINY,
    all_in,
    as_pairs,
    checkpoint,
    metrics,
    summary,
    tiny,
    train,
    weights,
    write_tree,
)

from fade_flower import FadeError
from fade_flower.app.data.device_folders import write_device_folders
from fade_flower.app.launch.app_folder import lay_out, shipped_app
from fade_flower.app.launch.guard import free_port
from fade_flower.app.launch.signing import digest_for
from fade_flower.app.launch.superlink import flowers_environment
from fade_flower.app.run_model.experiment import RunExperiment
from fade_flower.fleet import kit
from fade_flower.fleet.device.reaching import check_registered
from fade_flower.fleet.folders import DeviceFolder

pytestmark = [pytest.mark.slow, pytest.mark.deployment, pytest.mark.xdist_group("deployment")]

# With `local`, a device keeps its BatchNorm: the result is right only if its state lasts too.
RUN = TINY | {
    "dataset": "folder",
    "num-clients": 3,
    "clients-per-round": 3,
    "min-replies": 3,
    "num-server-rounds": 3,
    "budgets": "34%:64MiB, 33%:3MiB, 33%:2.6MiB",
    "norm-sharing": "local",
    "batch-size": 24,
    "evaluate-samples": 0,
    "test-samples": 0,
}
NOT_COMPARED = {"validation_robust_accuracy": None}


def refusal(folder):
    try:
        return check_registered(DeviceFolder.read(folder)) or ""
    except FadeError as error:
        return str(error)


@pytest.fixture(scope="module")
def story(tmp_path_factory):
    """One run. A device is killed after round 1 and started again, and the server after round 2."""
    home = tmp_path_factory.mktemp("story")
    on_server = RUN | {"data-dir": write_tree(home / "all", count=40, shape=(28, 28))}
    experiment = RunExperiment(tiny(on_server))
    images = write_device_folders(experiment.data, home / "images")
    kit.create(home / "fleet", ["localhost"], free_port(), devices=3)
    kit.sign(home / "fleet", digest_for({}))
    server, *devices = families = [Family() for _ in range(4)]

    def switch_on(client):
        devices[client].environment["OMP_NUM_THREADS"] = "1"  # As a simulated client has.
        budget = f"{experiment.plan_of(client).budget_bytes}B"
        flags = "--data-dir", images[client], "--memory-budget", budget
        with (home / f"device-{client}.log").open("a") as log:
            devices[client].start(*FADE, "join", home / f"fleet/device-{client}", *flags, log=log)

    command = *FADE, "run", "--fleet", home / "fleet", "--out", home / "deployed"
    try:
        for client in range(3):
            switch_on(client)
        with server.start(*command, *as_pairs(RUN | {"client-timeout": 180})) as first:
            before = read_until(first, "round 1/3")
            devices[1].kill()
            switch_on(1)
            before += read_until(first, "round 2/3")
            server.kill()
        saved = summary(home / "deployed")["rounds"]
        after, status = server.run(*command, "--resume")
        is_clean = server.dies_out()
    finally:
        for each in families:
            each.kill()
    return SimpleNamespace(**locals(), simulated=train(home / "simulated", on_server))


@pytest.mark.lengthy
def test_the_result_matches_the_simulation(story):
    deployed = story.home / "deployed"
    assert story.status == 0, story.after
    assert len({story.experiment.plan_of(client).modules for client in range(3)}) == 3
    assert checkpoint(deployed) == checkpoint(story.simulated)
    # An image's random start follows its place in the set, so robust accuracy may differ.
    for real, simulated in zip(metrics(deployed), metrics(story.simulated), strict=True):
        assert real | NOT_COMPARED == simulated | NOT_COMPARED
    held_out = len(story.experiment.data.test)
    assert summary(deployed)["samples"] == summary(story.simulated)["samples"] == held_out
    assert story.is_clean


@pytest.mark.lengthy
def test_the_output_shows_each_device(story):
    for client in range(3):
        line = rf"client {client}  \S+  [\d.]+ s  [\d.]+MiB planned, \d{{3}}[\d.]*MiB in the"
        assert re.search(line, story.after), story.after


@pytest.mark.lengthy
def test_a_killed_device_rejoins(story):
    since_the_kill = story.before.partition("round 1/3")[2]
    assert "Client 1 has left" in since_the_kill
    assert "Client 1 has joined" in since_the_kill
    assert [line["clients"] for line in metrics(story.home / "deployed")] == [[0, 1, 2]] * 3


@pytest.mark.lengthy
def test_a_killed_server_resumes_with_no_round_lost(story):
    assert story.saved == 2
    assert "Resuming after round 2" in story.after
    assert re.findall(r"^round (\d)/", story.before + story.after, re.MULTILINE) == ["1", "2", "3"]


@pytest.mark.lengthy
def test_the_bundle_holds_code_and_no_key(story):
    apps = story.home / "fleet/device-0/state/bundle"
    files = [path for path in apps.rglob("*") if path.is_file()]
    assert any(path.match("fade_flower/core/training/attacks.py") for path in files)
    assert not any(b"PRIVATE KEY-----" in path.read_bytes() for path in files)


@pytest.mark.lengthy
def test_secure_aggregation_with_differential_privacy(family):
    kit.create(Path("fleet").resolve(), ["localhost"], free_port(), devices=3)
    kit.sign(Path("fleet"), digest_for({}))
    private = {"dp-noise-multiplier": 1e-4, "secure-aggregation": True, "norm": "group"}
    given = TINY | all_in(3, budgets="full", num_server_rounds=1) | private
    given |= {"dataset": "folder", "data-dir": write_tree("all", count=20)}
    images = write_device_folders(RunExperiment(tiny(given)).data, Path("images").resolve())
    for client in range(3):
        with Path(f"device-{client}.log").open("a") as log:
            flags = "--data-dir", images[client], "--memory-budget", "64MiB"
            family.start(*FADE, "join", f"fleet/device-{client}", *flags, log=log)
    printed, status = family.run(*FADE, "run", "--fleet", "fleet", "--out", "run", *as_pairs(given))
    assert status == 0, printed
    simulated = train("simulated", given, nodes=3)
    torch.testing.assert_close(weights("run"), weights(simulated), atol=2e-4, rtol=0)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    fleet, server = tmp_path_factory.mktemp("served") / "a fleet", Family()
    kit.create(fleet, ["localhost"], port := free_port(), devices=1)
    try:
        process = server.start(*FADE, "fleet", "serve", fleet)
        flower_home = read_until(process, "FLWR_HOME=").rpartition("=")[2].strip()
        until(lambda: not refusal(fleet / "device-0"))
        yield SimpleNamespace(fleet=fleet, port=port, flower_home=flower_home, family=server)
    finally:
        server.kill()
        # nginx deletes its own files there as it ends.
        shutil.rmtree(Path(flower_home).parent, ignore_errors=True)


def test_an_unknown_key_is_refused(served, family):
    kit.create(Path("other").resolve(), ["localhost"], served.port, devices=1)
    assert "is not accepted: unable to get local issuer" in refusal(Path("other/device-0"))
    shutil.copyfile(served.fleet / "server/ca.crt", "other/device-0/ca.crt")
    assert "does not know this key" in refusal(Path("other/device-0"))

    family.environment |= flowers_environment(Path("flwr").resolve())
    printed, status = family.run(
        *(
            "flower-supernode",
            "--superlink",
            f"localhost:{served.port}",
            "--port",
            str(free_port()),
        ),
        *("--root-certificates", "other/device-0/ca.crt"),
        *("--auth-supernode-private-key", "other/device-0/device.key"),
    )
    assert status != 0
    assert "Failed to activate SuperNode" in printed


def test_a_running_server_takes_an_added_key_and_drops_a_revoked_one(served):
    shutil.copytree(kit.add(served.fleet), "added")
    until(lambda: not refusal(Path("added")))
    kit.revoke(served.fleet, 1)
    until(lambda: "does not know this key" in refusal(Path("added")))
    assert not refusal(served.fleet / "device-0")


def test_run_and_register_fail_through_the_devices_port(served, family):
    kit.create(Path("other").resolve(), ["localhost"], served.port, devices=1)
    lay_out(Path("app"), shipped_app())
    door = {"address": f"localhost:{served.port}"}
    door["root-certificates"] = str(served.fleet / "server/ca.crt")
    Path("flwr").mkdir()
    Path("flwr/config.toml").write_text(tomli_w.dumps({"superlink": {"default": "a", "a": door}}))
    register = "flwr", "supernode", "register", "other/server/devices/0.pub"

    family.environment |= flowers_environment(Path("flwr").resolve())
    for command in (("flwr", "run", "app"), register):
        printed, status = family.run(*command)
        assert status != 0
        assert "403" in printed

    family.environment["FLWR_HOME"] = served.flower_home  # On loopback, both calls do work.
    assert json.loads(family.run("flwr", "ls", "--format", "json")[0])["runs"] == []
    assert "registered successfully" in family.run(*register)[0]


def test_the_door_passes_only_the_fleets_routes_and_limits_sizes(served):
    trust = ssl.create_default_context(cafile=served.fleet / "server/ca.crt")

    def status(path, size=0):
        with httpx.Client(verify=trust, trust_env=False) as client:
            url = f"https://localhost:{served.port}{path}"
            return client.post(url, content=bytes(size)).status_code

    closed = ("/docs", "/v1/control/list-runs", "/v1/fleet/register-node", "/v1/runtime/get-nodes")
    assert {status(path) for path in (*closed, "/v1/fleet/%2e%2e/control/list-runs")} == {403}
    assert status("/v1/fleet/push-messages", 32 * 1024) not in (403, 413)
    assert status("/v1/fleet/push-messages", 32 * 1024 + 1) == 413
    assert status("/v1/fleet/pull-messages") in range(400, 500)  # The SuperLink's own answer.
    assert status("/signatures/..%2fserver.key") == status("/signatures/") == 403
    assert status("/v1/fleet/push-object", 6 * 2**20 + 1) == 413


def test_the_superlink_listens_on_loopback_alone(served):
    [link] = [p for p in served.family.alive() if "--enable-supernode-auth" in p.cmdline()]
    sockets = [each for each in link.net_connections() if each.status == psutil.CONN_LISTEN]
    assert {each.laddr.ip for each in sockets} == {"127.0.0.1"}


def test_the_doctor_finds_all_in_order(served, fade):
    images = write_tree("images", shape=(28, 28))
    status, printed = fade("doctor", served.fleet / "device-0", "--data-dir", images, "--json")
    found = {finding["check"]: finding for finding in json.loads(printed)}
    assert status == 0
    assert "knows this device's key" in found["server"]["text"]
    assert found["data"]["text"].startswith("30 training images of 1x28x28 in 3 classes")


def test_a_second_server_is_refused(served, fade):
    status, _ = fade("run", "--fleet", served.fleet)
    assert f"Cannot listen on 127.0.0.1:{served.port}: Address already in use" in status
    assert not Path("runs").exists()
