"""A fleet's server: a SuperLink on loopback, nginx before it, and the keys that it lets in."""

import os
import shutil
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fade_flower.errors import FadeError
from fade_flower.files import write_whole
from fade_flower.fleet import certificates
from fade_flower.fleet.folders import ServerFolder, address_of
from fade_flower.launch.app_folder import current_app, lay_out, pack_code, shipped_app
from fade_flower.launch.display import Display
from fade_flower.launch.superlink import SuperLink, flowers_environment, temporary_root
from fade_flower.settings import Settings
from fade_flower.wire.registry import keys_registered

NGINX_CONFIG = Path("docker", "nginx.conf")


def run_on_fleet(settings: Settings, server: ServerFolder, display: Display) -> None:
    with _serving(server, display) as (link, nginx):
        lay_out(link.workspace / "app", current_app())
        pack_code(link.workspace / "app", settings)
        link.run(settings, display, flags=[], beside=[nginx])


def serve(server: ServerFolder, display: Display) -> None:
    """Until it is stopped."""
    with _serving(server, display) as (link, nginx):
        display.show("To use Flower's own commands on this machine:")
        display.show(f"  export FLWR_HOME={link.environment['FLWR_HOME']}")
        raise FadeError(link.serve(display, beside=[nginx]))


def check_server(server: ServerFolder) -> None:
    _find_nginx()
    certificates.read_key(server.key)
    for path in (server.certificate, server.authority):
        certificates.read_certificate(path)
    family = socket.AF_INET6 if ":" in server.listen else socket.AF_INET
    try:
        socket.create_server((server.listen, server.port), family=family).close()
    except OSError as error:
        raise FadeError(
            f"Cannot listen on {address_of(server.listen, server.port)}: "
            f"{os.strerror(error.errno or 0)}. Stop any other run or `fade fleet serve` of this "
            f"fleet, or change {server.path / server.FILE_NAME}."
        ) from None


@contextmanager
def _serving(server: ServerFolder, display: Display) -> Iterator[tuple[SuperLink, list[str]]]:
    """The SuperLink has no database: a run's state is its folder, and transfers are quicker."""
    options = ["--enable-supernode-auth", "--disable-runtime-dependency-installation"]
    options += ["--ssl-ca-certfile", str(server.authority), "--ssl-keyfile", str(server.key)]
    options += ["--ssl-certfile", str(server.certificate)]
    with tempfile.TemporaryDirectory(
        prefix="fade-", dir=temporary_root(), ignore_cleanup_errors=True
    ) as scratch:
        workspace = Path(scratch)
        environment = flowers_environment(workspace / "flwr")
        link = SuperLink(workspace, environment, options, server.authority)
        display.show(f"Serving at {server.address}. Devices let in: {len(server.clients())}")
        with keys_registered(server, link.address):
            yield link, _nginx_command(server, link)


def _nginx_command(server: ServerFolder, link: SuperLink) -> list[str]:
    listen = address_of(server.listen, server.port) + " ipv6only=off" * (server.listen == "::")
    text = (shipped_app() / NGINX_CONFIG).read_text()
    config = link.workspace / NGINX_CONFIG.name
    text = text.replace("@LISTEN@", listen).replace("@SUPERLINK@", link.address)
    write_whole(config, text.encode())
    for file in (server.certificate, server.key):  # So that no path needs nginx's quoting.
        (link.workspace / file.name).symlink_to(file)
    # Not `-e stderr`, which Ubuntu 22.04's nginx 1.18 lacks. The config sends the log there.
    return [_find_nginx(), "-p", str(link.workspace), "-c", str(config)]


def _find_nginx() -> str:
    # Debian keeps it off an ordinary user's PATH.
    if found := shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin"):
        return found
    raise FadeError("A fleet's server needs nginx. On Debian or Ubuntu: sudo apt install nginx")
