import ipaddress
import shutil
import stat
import subprocess
from pathlib import Path

import pytest
from cryptography import x509
from cryptography.x509.verification import PolicyBuilder, Store, VerificationError

from fade_flower import FadeError
from fade_flower.app.runs.resuming import settle
from fade_flower.fleet.certificates import read_certificate, read_key, read_public_key
from fade_flower.fleet.folders import DeviceFolder, ServerFolder

INIT = "fleet", "init", "f", "--server", "Hub.example.org", "--server", "192.0.2.7", "--devices", 2


@pytest.fixture
def fleet(fade):
    assert fade(*INIT)[0] == 0
    return Path("f")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def vouches_for(fleet, name):
    trusted = Store([read_certificate(fleet / "device-0/ca.crt")])
    try:
        verifier = PolicyBuilder().store(trusted).build_server_verifier(name)
        return bool(verifier.verify(read_certificate(fleet / "server/server.crt"), []))
    except VerificationError:
        return False


def test_a_device_trusts_the_server_under_the_given_names_alone(fleet, fade):
    assert vouches_for(fleet, x509.DNSName("hub.example.org"))
    assert vouches_for(fleet, x509.IPAddress(ipaddress.ip_address("192.0.2.7")))
    assert not vouches_for(fleet, x509.DNSName("new.example.org"))
    key = (fleet / "server/server.key").read_bytes()
    assert fade("fleet", "certify", fleet, "--server", "new.example.org")[0] == 0
    assert vouches_for(fleet, x509.DNSName("new.example.org"))
    assert (fleet / "server/server.key").read_bytes() == key


def test_each_key_is_private_and_lies_in_one_folder(fleet):
    secret = [path for path, content in contents(fleet).items() if b"PRIVATE KEY" in content]
    assert sorted(str(path.relative_to(fleet)) for path in secret) == [
        *("authority/ca.key", "authority/signing.key", "device-0/device.key"),
        *("device-1/device.key", "key-holder/holder.key", "server/server.key"),
    ]
    assert {stat.S_IMODE(path.stat().st_mode) for path in secret} == {0o600}
    for client in (0, 1):
        own = read_key(fleet / f"device-{client}/device.key", ssh=True)
        assert own.public_key() == read_public_key(fleet / f"server/devices/{client}.pub")


def test_git_leaves_out_the_fleet_and_a_copied_folder(fleet):
    shutil.copytree(fleet / "device-1", "copied")
    Path("seen.txt").touch()
    subprocess.run(["git", "init", "--quiet"], check=True)
    assert subprocess.check_output(["git", "status", "--short"], text=True) == "?? seen.txt\n"


def test_no_key_is_overwritten(fleet, fade):
    before = contents(fleet)
    assert "is not empty" in fade(*INIT)[0]
    assert "Client 1 has a key, which is never" in fade("fleet", "add", fleet, "--client", 1)[0]
    assert before.items() <= contents(fleet).items()


def test_a_revoked_number_is_given_again_only_on_request(fleet, fade):
    old = (fleet / "device-1/device.key").read_bytes()
    assert fade("fleet", "revoke", fleet, 1)[0] == 0
    assert "Client 1 has no key to revoke. These have: 0" in fade("fleet", "revoke", fleet, 1)[0]
    assert "device-2" in fade("fleet", "add", fleet / "server")[1]
    assert ServerFolder.find(fleet).clients() == [0, 2]
    assert fade("fleet", "add", fleet, "--client", 1)[0] == 0
    assert (fleet / "device-1/device.key").read_bytes() != old
    assert (fleet / "device-1.revoked-1/device.key").read_bytes() == old


@pytest.mark.parametrize("name", ["https://hub", "hub:8443", "a b", "10.0.0.256", 'x";', ""])
def test_a_wrong_name_makes_nothing(fade, name):
    assert "is neither a host's name" in fade("fleet", "init", "f", "--server", name, *INIT[-2:])[0]
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("name", "address", "listen"),
    [
        ("localhost", "localhost:8443", "127.0.0.1"),
        ("hub.local", "hub.local:8443", "0.0.0.0"),
        ("[2001:db8::1]", "[2001:db8::1]:8443", "::"),
    ],
)
def test_the_server_listens_as_widely_as_its_names_need(fade, name, address, listen):
    fade("fleet", "init", "f", "--server", name, "--devices", 1)
    assert DeviceFolder.read(Path("f/device-0")).address == address
    assert ServerFolder.find(Path("f")).listen == listen


def test_a_devices_file_as_people_edit_it(fleet):
    file = fleet / "device-1/device.toml"
    text = file.read_text().replace('memory-budget = "auto"', "Memory_Budget = '64 MB'")
    file.write_text(text, encoding="utf-8-sig", newline="\r\n")
    config = DeviceFolder.read(file.parent).node_config()
    assert (config["partition-id"], config["memory-budget"]) == (1, "64 MB")
    assert config["data-dir"] == str((fleet / "device-1/data").resolve())

    for wrong, said in (("data-dirr", "Did you mean 'data-dir'"), ("'64'", "'64' is not a size")):
        file.write_text(text.replace("data-dir" if "dir" in wrong else "'64 MB'", wrong))
        with pytest.raises(FadeError, match=said):
            DeviceFolder.read(file.parent)


def test_a_fleet_gives_a_new_run_its_clients(fleet):
    defaults = ServerFolder.find(fleet).defaults()
    plain, larger = settle({}, defaults), settle({"num-clients": "50"}, defaults)
    assert (plain.num_clients, plain.clients_per_round, plain.data_is_on_devices) == (2, 2, True)
    assert (larger.num_clients, larger.clients_per_round, larger.growing_cohort) == (50, 50, True)
    assert not settle({"clients-per-round": 2}, defaults).growing_cohort
    on_server = settle({"num-clients": "50", "dataset": "mnist"}, defaults)
    assert (on_server.clients_per_round, on_server.growing_cohort) == (10, False)


def test_joining_without_images_fails_at_once(fleet, fade):
    assert "device-0/data does not exist" in fade("join", fleet / "device-0")[0]
    assert "has no device.toml" in fade("join", fleet)[0]


def test_a_devices_cache_size_reaches_its_node(fleet, fade):
    assert (
        DeviceFolder.read(fleet / "device-0", {"cache-size": 0}).node_config()["cache-size"] == "0"
    )
    status, _ = fade("join", fleet / "device-0", "--cache-size", "12")
    assert "--cache-size: '12' is not a size" in status
