"""The SuperLink's register of keys: the server keeps it up to date, and a device asks about it."""

import logging
import ssl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Event, Thread

import httpx

from fade_flower.errors import FadeError
from fade_flower.federation.internals.registry import (
    ActivateNodeRequest,
    ApiErrorCode,
    ControlHttpClient,
    FleetHttpClient,
    FlowerError,
    ListNodesRequest,
    NodeAuthHttpInterceptor,
    NodeStatus,
    RegisterNodeRequest,
    UnregisterNodeRequest,
    public_key_to_bytes,
)
from fade_flower.federation.server.status import Connections
from fade_flower.federation.wire.names import client_named, name_of
from fade_flower.fleet import certificates
from fade_flower.fleet.folders import DeviceFolder, ServerFolder
from fade_flower.fleet.proxies import exempt_loopback, is_proxied

log = logging.getLogger(__name__)

SECONDS_BETWEEN_LOOKS = 0.5


@contextmanager
def keys_registered(server: ServerFolder, superlink: str) -> Iterator[None]:
    """Meanwhile, the SuperLink lets in exactly the keys that lie in the server's folder.

    The folder also learns which of them are connected.
    """
    done, trusted = Event(), server.authority.read_bytes()
    exempt_loopback()
    control = ControlHttpClient.from_server_address(superlink, False, trusted, interceptors=[])

    def keep() -> None:
        nodes: dict[tuple[int, bytes], int | None] = {}
        connections = Connections.read(server.status)
        while not done.wait(SECONDS_BETWEEN_LOOKS):
            # The SuperLink is not up yet, or a file went while it was being read.
            with suppress(httpx.HTTPError, OSError):
                _bring_up_to_date(nodes, server, control)
                connections.note(_connected(control), server.status)
        connections.note(set(), server.status)

    (keeper := Thread(target=keep, daemon=True)).start()
    try:
        yield
    finally:
        done.set()
        keeper.join()


def _connected(control: ControlHttpClient) -> set[int]:
    nodes = control.ListNodes(ListNodesRequest()).nodes_info
    clients = (client_named(node.name) for node in nodes if node.status == NodeStatus.ONLINE)
    return {client for client in clients if client is not None}


def _bring_up_to_date(
    nodes: dict[tuple[int, bytes], int | None], server: ServerFolder, control: ControlHttpClient
) -> None:
    wanted = {(client, server.public_key(client).read_bytes()) for client in server.clients()}
    for entry in nodes.keys() - wanted:
        with suppress(httpx.HTTPStatusError):  # It was taken out by hand.
            control.UnregisterNode(UnregisterNodeRequest(node_id=nodes[entry] or 0))
        del nodes[entry]
        log.info("The key of client %d is revoked", entry[0])
    for entry in sorted(wanted - nodes.keys()):
        client, _ = entry
        try:
            key = public_key_to_bytes(certificates.read_public_key(server.public_key(client)))
            request = RegisterNodeRequest(public_key=key, name=name_of(client))
            nodes[entry] = control.RegisterNode(request).node_id
        except (FadeError, httpx.HTTPStatusError) as error:
            reason = error if isinstance(error, FadeError) else "the SuperLink has had it before"
            log.warning("The key of client %d is not registered: %s", client, reason)
            nodes[entry] = None


def check_registered(device: DeviceFolder) -> None:
    """Raises FadeError with the remedy, unless the server would let this device in now."""
    key, where = certificates.read_key(device.key, ssh=True), device.address
    certificates.read_certificate(device.authority)
    signer, trusted = NodeAuthHttpInterceptor(key, key.public_key()), device.authority.read_bytes()
    # The SuperLink checks the key before the interval, so a wrong one asks without joining.
    request = ActivateNodeRequest(public_key=public_key_to_bytes(key.public_key()))
    exempt_loopback(device.server)
    try:
        with FleetHttpClient.from_server_address(where, False, trusted, [signer]) as fleet:
            fleet.ActivateNode(request)
    except httpx.HTTPStatusError as error:
        _check_answer(error.response, device)
    except httpx.TransportError as error:
        reason = _unreachable(error, where, device.path / device.FILE_NAME)
        if is_proxied(device.server):
            reason += (
                f" The call went to a proxy. To call directly, add {device.server} to no_proxy."
            )
        raise FadeError(reason) from None


def _check_answer(response: httpx.Response, device: DeviceFolder) -> None:
    code = getattr(FlowerError.from_json(response.text), "code", None)
    if code == ApiErrorCode.FLEET_INVALID_HEARTBEAT_INTERVAL:
        return
    if code == ApiErrorCode.FLEET_NODE_ACTIVATION_FAILED:
        raise FadeError(
            f"{device.address} does not know this key. It was revoked, or the server's copy of "
            f"the fleet lacks devices/{device.client}.pub. `fade fleet add` makes a new one."
        )
    if response.status_code == httpx.codes.UNAUTHORIZED:
        raise FadeError(
            "the server refuses this device's clock, which must be at most 5 s ahead of its own "
            "and 300 s behind. Turn on NTP on both: timedatectl set-ntp true"
        )
    raise FadeError(
        f"{device.address} answers with HTTP {response.status_code}, and not as a SuperLink. "
        "See that nothing else has the port, and look at the server's output."
    )


def _unreachable(error: BaseException, where: str, file: Path) -> str:
    cause: BaseException | None = error
    while cause and not isinstance(cause, ssl.SSLCertVerificationError):
        cause = cause.__cause__ or cause.__context__
    if isinstance(cause, ssl.SSLCertVerificationError):
        return (
            f"the certificate of {where} is not accepted: {cause.verify_message.rstrip('.')}. "
            "Check this device's date, and that its ca.crt is from the same fleet. For another "
            "name of the server, run `fade fleet certify` there."
        )
    return (
        f"nothing answers at {where} ({error}). The server answers while `fade run --fleet` or "
        f"`fade fleet serve` runs. Check its firewall, and the address in {file}."
    )
