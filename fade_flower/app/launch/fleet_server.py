"""A fleet's server: a SuperLink on loopback, nginx before it, and the keys that it lets in."""

import json
import os
import shutil
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from fade_flower.app.launch.app_folder import shipped_app
from fade_flower.app.launch.display import Display
from fade_flower.app.launch.relay import relaying
from fade_flower.app.launch.signing import check_signed, lay_out_for_fleet
from fade_flower.app.launch.superlink import SuperLink, flowers_environment, temporary_root
from fade_flower.app.runs.assessment import Request
from fade_flower.app.serving import assessment
from fade_flower.core.files import write_whole
from fade_flower.errors import FadeError
from fade_flower.federation.server.status import STATUS_VARIABLE
from fade_flower.federation.settings import Settings
from fade_flower.federation.settings.tasks import OWN_KEYS
from fade_flower.fleet import certificates
from fade_flower.fleet.folders import ServerFolder, address_of
from fade_flower.fleet.registry import keys_registered
from fade_flower.methods.privacy.credentials import KEY_HOLDER_VARIABLE

NGINX_CONFIG = Path("docker", "nginx.conf")
OF_A_TEST = (
    *("model", "model-options", "pretrained", "trainable", "lora-rank"),
    *("norm", "norm-sharing", "threat", "epsilon", "train-epsilon", "test-samples", "output-dir"),
    *("seed", "hold-out", "validation-share", "decoder"),
    *("batch-size", "augment", "withdrawn", "client-timeout"),
    *OWN_KEYS,
)
OF_OWN_DATA = ("dataset", "file-column", "label-column")


def run_on_fleet(settings: Settings, server: ServerFolder, display: Display) -> None:
    with _serving(server, display) as (link, nginx):
        lay_out_for_fleet(link.workspace / "app", settings)
        link.run(settings, display, flags=[], beside=[nginx])


def evaluate_on_fleet(
    settings: Settings, request: Request, server: ServerFolder, display: Display
) -> dict[str, Any]:
    """Have a fleet's devices test a run's model, and return the report.

    The devices get the bundle of the run in `output-dir`, so its signature holds.
    """
    check_server(server)
    check_signed(server, settings)
    with tempfile.TemporaryDirectory() as scratch, _serving(server, display) as (link, nginx):
        lay_out_for_fleet(app := link.workspace / "app", settings)
        text = (app / "pyproject.toml").read_text("utf-8")
        own = text.replace('"server_app:app"', f'"{assessment.__name__}:app"')
        write_whole(app / "pyproject.toml", own.encode())
        order = assessment.Order(request=request, report=Path(scratch, "report.json"))
        link.environment = {**link.environment, assessment.ORDER_VARIABLE: order.model_dump_json()}
        error = link.run_app(_for_testing(settings, server), display, flags=[], beside=[nginx])
        if not order.report.exists():
            raise FadeError(error)
        return dict(json.loads(order.report.read_bytes()))


def _for_testing(settings: Settings, server: ServerFolder) -> Settings:
    """Return the run's settings as a test on this fleet needs them.

    The run may have been a simulation, or had other clients.
    """
    written, clients = settings.written(), server.defaults()
    kept = {key: written[key] for key in OF_A_TEST} | {"resume": True, "clients-per-round": 1}
    kept |= {"budgets": "full"}  # Each device has its own.
    own = {key: written[key] for key in OF_OWN_DATA} if settings.has_own_images else {}
    return Settings.read(kept | clients | ({} if settings.loads_dataset else own))


def serve(server: ServerFolder, display: Display) -> None:
    """Run the fleet's server until it is stopped."""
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
    """Set up a fleet's server, and yield its SuperLink and the command for nginx.

    The SuperLink has no database: a run's state is its folder, and transfers are quicker.
    """
    options = ["--enable-supernode-auth", "--disable-runtime-dependency-installation"]
    options += ["--ssl-ca-certfile", str(server.authority), "--ssl-keyfile", str(server.key)]
    options += ["--ssl-certfile", str(server.certificate)]
    with tempfile.TemporaryDirectory(
        prefix="fade-", dir=temporary_root(), ignore_cleanup_errors=True
    ) as scratch:
        workspace = Path(scratch)
        environment = flowers_environment(workspace / "flwr") | _for_server_app(server, display)
        link = SuperLink(workspace, environment, options, server.authority)
        display.show(
            f"Serving at {server.address}. Waiting for devices ({len(server.clients())} known)"
        )
        with keys_registered(server, link.address), relaying(server, link.address) as relay:
            yield link, _nginx_command(server, link, relay)


def _for_server_app(server: ServerFolder, display: Display) -> dict[str, str]:
    with suppress(OSError):
        server.status.mkdir(exist_ok=True)
    if not os.access(server.status, os.W_OK):
        display.show(f"Warning: {server.status} is read-only, so `fade fleet status` sees nothing.")
    holder = json.dumps(server.key_holder) if server.key_holder else ""
    return {STATUS_VARIABLE: str(server.status), KEY_HOLDER_VARIABLE: holder}


def _nginx_command(server: ServerFolder, link: SuperLink, relay: str) -> list[str]:
    listen = address_of(server.listen, server.port) + " ipv6only=off" * (server.listen == "::")
    text = (shipped_app() / NGINX_CONFIG).read_text()
    config = link.workspace / NGINX_CONFIG.name
    text = text.replace("@LISTEN@", listen).replace("@SUPERLINK@", link.address)
    write_whole(config, text.replace("@RELAY@", relay).encode())
    for file in (server.certificate, server.key):  # So that no path needs nginx's quoting.
        (link.workspace / file.name).symlink_to(file)
    # Not `-e stderr`, which Ubuntu 22.04's nginx 1.18 lacks. The config sends the log there.
    return [_find_nginx(), "-p", str(link.workspace), "-c", str(config)]


def _find_nginx() -> str:
    # Debian keeps it off an ordinary user's PATH.
    if found := shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin"):
        return found
    raise FadeError("A fleet's server needs nginx. On Debian or Ubuntu: sudo apt install nginx")
