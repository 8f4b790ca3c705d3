"""Proxies, long temporary folders and crowded app folders, as campuses and clusters have them."""

import http.server
import os
import socket
import subprocess
import sys
import tempfile
import threading
import urllib.request
import zipfile
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest

from fade_flower import FadeError
from fade_flower.app.launch.app_folder import lay_out, load_apps, pack_code, shipped_app
from fade_flower.app.launch.superlink import flowers_environment, temporary_root
from fade_flower.entry.ray_folder import shorten_ray_folder
from fade_flower.federation.settings import Settings
from fade_flower.fleet import kit
from fade_flower.fleet.device.reaching import check_registered
from fade_flower.fleet.folders import DeviceFolder
from fade_flower.fleet.proxies import proxy_variables


@pytest.fixture(autouse=True)
def _own_environment(monkeypatch):
    plain = {name: value for name, value in os.environ.items() if "_proxy" not in name.lower()}
    monkeypatch.setattr(os, "environ", plain)


@contextmanager
def answering(status):
    """A server on loopback, which gives every request this status and forwards nothing."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def answer(self):
            self.send_error(status)

        do_GET = do_CONNECT = answer

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server.server_port
        server.shutdown()


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


@pytest.mark.parametrize("name", ["http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY"])
@pytest.mark.parametrize(
    "exempt",
    [{}, {"NO_PROXY": ".campus.invalid"}, {"no_proxy": "[::1], fd00::/8", "NO_PROXY": "other"}],
)
def test_loopback_is_called_directly_and_downloads_are_not(name, exempt):
    with answering(418) as proxy, answering(404) as superlink:
        os.environ |= {name: f"http://127.0.0.1:{proxy}", **exempt}
        os.environ |= flowers_environment(Path("flwr"))
        with httpx.Client(verify=False) as client:
            for host in ("127.0.0.1", "localhost"):
                assert client.get(f"http://{host}:{superlink}").status_code == 404
            assert client.get("http://downloads.invalid").status_code == 418
    assert not urllib.request.proxy_bypass("downloads.invalid")


@pytest.mark.parametrize("scheme", ["socks", "socks5", "socks5h"])
def test_a_socks_proxy_does_not_stop_calls_on_loopback(scheme):
    with answering(418) as proxy, answering(404) as superlink:
        os.environ["ALL_PROXY"] = f"{scheme}://127.0.0.1:{proxy}"
        os.environ |= flowers_environment(Path("flwr"))
        assert httpx.get(f"http://127.0.0.1:{superlink}", verify=False).status_code == 404


def test_the_users_exemptions_are_kept():
    assert proxy_variables({"NO_PROXY": "a.org"})["no_proxy"] == "a.org,localhost,127.0.0.1,::1"
    assert proxy_variables({"no_proxy": "*"}) == {"no_proxy": "*", "NO_PROXY": "*"}


@pytest.mark.parametrize(("is_here", "server"), [(True, "localhost"), (True, "me"), (False, "far")])
def test_a_device_calls_only_a_distant_server_through_the_proxy(monkeypatch, is_here, server):
    def look_up(host, port, *rest):
        address = "192.0.2.1" if host == "far" and port is None else "127.0.0.1"
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (address, port))]

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    with answering(418) as proxy, answering(404) as not_a_superlink:
        kit.create(Path("fleet").resolve(), [server], not_a_superlink, devices=1)
        os.environ["HTTPS_PROXY"] = f"http://127.0.0.1:{proxy}"
        with pytest.raises(FadeError) as refusal:
            check_registered(DeviceFolder.read(Path("fleet/device-0")))
    assert ("418" not in str(refusal.value)) == is_here
    assert (f"add {server} to no_proxy" not in str(refusal.value)) == is_here


@pytest.mark.parametrize("name", ["x" * 120, "my job", os.fsdecode(b"caf\xe9")])
def test_rays_longest_socket_fits_in_any_folder(name):
    os.environ["RAY_TMPDIR"] = name
    shorten_ray_folder()
    below = "ray/session_2026-01-01_00-00-00_000000_4194304/sockets/plasma_store"
    (path := Path(os.environ["RAY_TMPDIR"], below)).parent.mkdir(parents=True)
    with socket.socket(socket.AF_UNIX) as store:
        store.bind(str(path))
    assert Path(name, below).is_socket()


@pytest.mark.parametrize(("name", "is_used"), [("a b", True), ("a:b", False), ("\udce9", False)])
def test_a_workspace_avoids_a_folder_that_flower_cannot_name(monkeypatch, name, is_used):
    monkeypatch.setattr(tempfile, "tempdir", f"/scratch/{name}")
    assert temporary_root() == (f"/scratch/{name}" if is_used else "/tmp")


@pytest.mark.slow
def test_flowers_own_command_leaves_an_environment_out_of_a_new_app():
    lay_out(Path("app"), shipped_app())
    write({"app/py/pyvenv.cfg": "", "app/py/lib/python3.11/" + "deep/" * 12 + "a.py": ""})
    command = [sys.executable, "-m", "flwr.cli.app", "build", "--app", "app"]
    subprocess.run(command, env=flowers_environment(Path("flwr").resolve()), check=True)
    [bundle] = Path().glob("*.fab")
    assert "client_app.py" in zipfile.ZipFile(bundle).namelist()


OWN_CODE = {
    "greeting.py": "from words.common import WORD\n",
    "words/common.py": "WORD = 'mine'\n",
    "late.py": "WORD = 'late'\n",
}


def test_edited_apps_import_from_their_folder_and_take_that_along(monkeypatch):
    lay_out(Path("app"), shipped_app())
    monkeypatch.chdir("app")
    write(OWN_CODE | {"notes.py": "not Python", "unused/tool.py": ""})
    write({"client_app.py": "import greeting\napp = greeting.WORD\n"})
    write({"server_app.py": "import fade_flower\ndef app():\n    import late\n    return late\n"})
    server, client = load_apps()
    assert (client, server().WORD) == ("mine", "late")

    lay_out(sent := Path("../sent"), Path.cwd())
    files = {str(path.relative_to(sent)) for path in sent.rglob("*.py")}
    assert files == {*OWN_CODE, "client_app.py", "server_app.py", "strategies/example.py"}


def test_a_users_model_takes_the_packages_that_it_imports_to_the_devices():
    write(OWN_CODE | {"nets/small.py": "import greeting\n"})
    pack_code(Path("app"), Settings.read({"model": "nets.small:build"}))
    assert Path("app/words/common.py").exists()
