"""The SuperLink's register of keys, which the server keeps up to date."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from threading import Event, Thread

import httpx

from fade_flower.errors import FadeError
from fade_flower.federation.internals.registry import (
    ControlHttpClient,
    ListNodesRequest,
    NodeStatus,
    RegisterNodeRequest,
    UnregisterNodeRequest,
    public_key_to_bytes,
)
from fade_flower.federation.server.status import Connections
from fade_flower.federation.wire.names import client_named, name_of
from fade_flower.fleet import certificates
from fade_flower.fleet.folders import ServerFolder
from fade_flower.fleet.proxies import exempt_loopback

log = logging.getLogger(__name__)

SECONDS_BETWEEN_LOOKS = 0.5


@contextmanager
def keys_registered(server: ServerFolder, superlink: str) -> Iterator[None]:
    """Have the SuperLink let in exactly the keys that lie in the server's folder.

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
