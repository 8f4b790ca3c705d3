"""Devices that check in and follow publications, with the relay's routes in this process."""

import json
import os
import shutil
import subprocess
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
from family import until
from helpers import FADE, ROOT
from packaging.requirements import Requirement
from starlette.applications import Starlette
from starlette.testclient import TestClient

from fade_flower import FadeError
from fade_flower.app.launch.check_ins import CheckIns
from fade_flower.app.launch.guard import free_port
from fade_flower.federation.census import Census
from fade_flower.federation.server.status import Connections
from fade_flower.fleet import bundles, certificates, kit, reports, versions
from fade_flower.fleet.device import check_in, models
from fade_flower.fleet.device.check_in import Contact, keep_in_touch
from fade_flower.fleet.folders import DeviceFolder, ServerFolder
from fade_flower.fleet.publications import PIECE_BYTES, Published, digest_of
from fade_flower.fleet.reports import Report, Reports


class Fleet:
    def __init__(self, name="f"):
        kit.create(path := Path(name).resolve(), ["localhost"], free_port(), devices=2)
        self.path, self.server = path, ServerFolder.find(path)
        self.key = bundles.read_signing_key(path / kit.SIGNING_KEY)
        self.published, self.relay = Published(self.server), CheckIns(self.server)
        self.http = TestClient(Starlette(routes=self.relay.routes()))
        self.http.event_hooks["request"] = [self._count]
        self.pieces, self.cut_after = 0, None
        self.device = DeviceFolder.read(path / "device-0")

    def _count(self, request):
        if request.url.path == reports.PIECE:
            if self.pieces == self.cut_after:
                raise httpx.ReadError("cut")
            self.pieces += 1

    def publish(self, content, key=None, imports=()):
        with self.published.drafting() as draft:
            (draft / "export").mkdir()
            (draft / "export/weights").write_bytes(content)
            return self.published.publish(draft, key or self.key, imports).model.name

    def start(self):
        """Start the device anew, and let it check in once."""
        (contact := Contact(self.device, self.http, threading.Event())).catch_up()
        return contact

    def weights(self):
        return (self.device.state / "model/export/weights").read_bytes()

    def report(self):
        return self.relay.latest[0][1]

    def status(self, fade, *flags):
        self.relay.save()
        return fade("fleet", "status", self.path, *flags)[1]


@pytest.fixture
def fleet(monkeypatch):
    monkeypatch.setattr("fade_flower.core.disks.is_memory", lambda folder: False)
    return Fleet()


def numbers_in(folder):
    return sorted(each.name.partition("-")[0] for each in folder.iterdir() if each.is_dir())


def test_two_models_are_kept_and_a_rollback_downloads_nothing(fleet):
    contact = fleet.start()
    for content in (b"one", b"two", b"three"):
        name = fleet.publish(content)
        contact.catch_up()
        assert (fleet.weights(), fleet.report().model) == (content, name)
    assert numbers_in(fleet.device.state / "models") == ["2", "3"]
    assert numbers_in(fleet.published.path) == ["2", "3"]
    fleet.published.roll_back(fleet.key)
    contact.catch_up()
    assert (fleet.weights(), fleet.pieces) == (b"two", 3)
    with pytest.raises(FadeError, match="No model is kept from before model 2-"):
        fleet.published.roll_back(fleet.key)
    assert fleet.publish(b"four").startswith("4-")


def test_publishing_the_same_model_again_keeps_the_one_before(fleet):
    first, second = fleet.publish(b"one"), fleet.publish(b"two")
    assert fleet.publish(b"two") == second
    assert fleet.published.roll_back(fleet.key).model.name == first
    fleet.start()
    assert fleet.weights() == b"one"


def test_a_download_that_is_cut_leaves_the_old_model_and_goes_on_after_a_restart(fleet):
    fleet.publish(b"old")
    fleet.start()
    fleet.publish(new := os.urandom(3 * PIECE_BYTES + 5))
    fleet.pieces, fleet.cut_after = 0, 2
    fleet.start()
    assert fleet.weights() == b"old"
    fleet.cut_after = None
    fleet.start()
    assert (fleet.weights(), fleet.pieces) == (new, 4)


def test_a_damaged_piece_on_the_device_is_fetched_again_at_its_next_start(fleet):
    fleet.publish(content := bytes(2 * PIECE_BYTES))
    fleet.start()
    (fleet.device.state / "model/export/weights").write_bytes(b"x" + content[1:] + b"more")
    fleet.start()
    assert (fleet.weights(), fleet.pieces) == (content, 3)


def test_a_file_that_differs_from_the_signed_one_is_never_written(fleet):
    fleet.publish(b"old")
    fleet.start()
    name = fleet.publish(b"new")
    (fleet.published.path / name / "export/weights").write_bytes(b"bad")
    fleet.start()
    assert fleet.weights() == b"old"
    assert (fleet.device.state / "models" / name / "export/weights").read_bytes() == b""
    assert "not what was signed" in fleet.report().refusal


def test_an_older_publication_is_refused_even_after_a_restart(fleet):
    fleet.publish(b"old")
    older = fleet.published.signed()
    fleet.publish(b"new")
    fleet.start()
    fleet.published.file.write_bytes(older)
    fleet.start()
    assert fleet.weights() == b"new"
    assert "older" in fleet.report().refusal


def test_a_publication_needs_this_fleets_signer_and_its_own_purpose(fleet):
    def refusal():
        fleet.start()
        assert not (fleet.device.state / "model").exists()
        return fleet.report().refusal

    other = Fleet("other")
    fleet.publish(b"one", other.key)
    assert "none of the signers" in refusal()
    with pytest.raises(FadeError, match="none of the signers"):  # Nor is it signed afterwards.
        fleet.publish(b"two")
    text = fleet.published.signed().partition(b"\n")[2]
    fleet.published.file.write_bytes(bundles.signature(fleet.key, digest_of(text)) + text)
    assert "none of the signers" in refusal()
    other.publish(b"one", fleet.key)
    shutil.copytree(other.published.path, fleet.published.path, dirs_exist_ok=True)
    assert "another fleet" in refusal()


def test_a_model_is_refused_before_its_download_if_it_cannot_be_kept_or_read(fleet, monkeypatch):
    fleet.publish(bytes(2048))
    monkeypatch.setattr(models, "room_in", lambda folder: 2047)
    fleet.start()
    assert "no room" in fleet.report().refusal
    fleet.publish(b"two", imports=["json", "not_installed"])
    fleet.start()
    assert "needs the package not_installed" in fleet.report().refusal
    monkeypatch.setattr(models, "LEVEL", 0)
    fleet.start()
    assert "later version" in fleet.report().refusal
    assert fleet.pieces == 0


def test_only_a_registered_device_is_answered_and_only_for_itself(fleet):
    name, key = fleet.publish(b"one"), certificates.read_key(fleet.device.key, ssh=True)

    def call(client, route=reports.PIECE, file="export/weights"):
        body = json.dumps({"model": name, "file": file, "number": 0}).encode()
        headers = reports.proof(client, key, route, body) if client is not None else {}
        answer = fleet.http.post(reports.PIECE, content=body, headers=headers)
        return answer.status_code, answer.content

    assert call(0) == (200, b"one")
    assert call(0, file="../../server.key") == (200, b"")
    assert call(None) == call(1) == call(7) == call(0, reports.CHECK_IN) == (401, b"")
    kit.revoke(fleet.path, 0)
    assert call(0) == (401, b"")


@pytest.mark.parametrize("wrong", [{"refusal": "x" * 301}, {"celsius": "nan"}, {"level": -1}])
def test_a_report_out_of_bounds_is_refused(fleet, wrong):
    body = json.dumps({"version": "1", "level": 1} | wrong).encode()
    proof = reports.proof(
        0, certificates.read_key(fleet.device.key, ssh=True), reports.CHECK_IN, body
    )
    assert fleet.http.post(reports.CHECK_IN, content=body, headers=proof).status_code == 400
    assert not fleet.relay.latest


def test_the_status_is_saved_for_news_and_not_for_each_reading(fleet, monkeypatch):
    contact = fleet.start()
    fleet.relay.save()
    monkeypatch.setattr(check_in, "temperature", lambda: 51.5)
    contact.catch_up()
    assert not fleet.relay.is_due
    fleet.device.state.mkdir()
    Census(examples=7).write(fleet.device.state)
    contact.catch_up()
    assert fleet.relay.is_due


def test_an_absent_server_is_no_error(fleet, log):
    threading.Timer(0.3, (stop := threading.Event()).set).start()
    keep_in_touch(fleet.device, stop)
    assert not log.text


def test_the_requirements_are_those_that_a_device_installs():
    lines = (ROOT / "docker/device.txt").read_text().splitlines()
    listed = {r.name: r.specifier for r in (Requirement(x) for x in lines if x[:1].isalnum())}
    assert {each.name: each.specifier for each in versions.REQUIREMENTS[1:]} == listed


def test_the_status_shows_each_devices_health_in_80_columns(fleet, fade, monkeypatch):
    fleet.device.state.mkdir()
    Census(examples=1234, unreadable=2, other_class=30).write(fleet.device.state)
    monkeypatch.setattr(check_in, "temperature", lambda: None)
    name = fleet.publish(b"one")
    fleet.start()
    printed = fleet.status(fade)
    for words in (versions.own_version(), name, "1,234", "not measured", "no report"):
        assert words in printed
    assert "Client 0 leaves examples out: 2 unreadable, 30 of a class" in printed
    assert "upgrade" not in printed
    assert max(map(len, printed.splitlines())) <= 80
    first, second = json.loads(fleet.status(fade, "--json"))
    assert (first["model_is_current"], first["celsius"], first["needs"]) == (True, None, [])
    assert first.keys() == second.keys()

    Census().write(fleet.device.state)
    fleet.start()
    fleet.publish(b"two")
    assert "withheld" in (printed := fleet.status(fade))
    assert "Client 0 does not have the published model yet" in printed


def test_a_devices_words_stay_on_their_line_in_the_status(fleet, fade):
    words = "\x1b[2J\n[red]x"
    report = Report(version=words, level=1, refusal=words, packages={"torch": words})
    fleet.relay.latest[0] = time.time(), report
    assert "\x1b" not in (printed := fleet.status(fade))
    assert "\n[red]" not in printed


def test_the_status_names_what_a_device_has_to_upgrade(fleet, fade):
    packages = {"python": "3.10.12", "torch": "2.7.0a0+nv25", "flwr": "1.43.0", "rich": ""}
    fleet.relay.latest[0] = time.time(), Report(version="0.1.0", level=0, packages=packages)
    assert json.loads(fleet.status(fade, "--json"))[0]["needs"] == [
        "a later `fade join`",
        "python>=3.11 (it has 3.10.12)",
        "flwr<1.43,>=1.42 (it has 1.43.0)",
        "rich>=14 (it has none)",
    ]
    assert "To upgrade a device" in fleet.status(fade)


def test_a_device_that_connects_and_never_checks_in_needs_an_upgrade(fleet, fade, monkeypatch):
    contact, connections, start = fleet.start(), Connections(), time.time()

    def needs_after(seconds):
        monkeypatch.setattr(time, "time", lambda: start + seconds)
        connections.note({0, 1}, fleet.server.status)
        contact.catch_up()
        return [bool(each["needs"]) for each in json.loads(fleet.status(fade, "--json"))]

    assert needs_after(0) == needs_after(10) == [False, False]
    assert needs_after(22) == [False, True]


@pytest.mark.parametrize(
    ("readings", "shown"), [([], None), ([0, -256], None), ([-256, 41, 7], 41)]
)
def test_the_temperature_is_that_of_the_hottest_sensor_that_works(monkeypatch, readings, shown):
    sensors = {"chip": [SimpleNamespace(current=each) for each in readings]}
    monkeypatch.setattr("psutil.sensors_temperatures", lambda: sensors, raising=False)
    assert check_in.temperature() == shown


@pytest.mark.slow
@pytest.mark.deployment
def test_a_model_reaches_a_device_through_nginx(fleet, family, monkeypatch):
    monkeypatch.setattr(check_in, "SECONDS_BETWEEN_CALLS", 0.1)
    name, stop = fleet.publish(content := os.urandom(2 * PIECE_BYTES + 1)), threading.Event()
    (thread := threading.Thread(target=keep_in_touch, args=(fleet.device, stop))).start()
    try:
        family.start(*FADE, "fleet", "serve", fleet.path, log=subprocess.DEVNULL)
        until(lambda: name in Reports.read(fleet.server.status).model_dump_json())
    finally:
        stop.set()
        thread.join()
    assert fleet.weights() == content
