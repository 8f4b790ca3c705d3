"""A device's calls to the SuperLink's Fleet API, over a network that may fail at any moment."""

import time
from base64 import b64encode
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import httpx
from flwr.app import Error, Message

from fade_flower.federation.internals import node as flower
from fade_flower.fleet import certificates

T = TypeVar("T")

# After this long without a heartbeat, the SuperLink has given the node up in any case.
SECONDS_OF_PATIENCE = 2 * flower.HEARTBEAT_DEFAULT_INTERVAL
FIRST_PAUSE, LONGEST_PAUSE = 0.02, 1
# Each object on its way takes up to 15 MiB.
OBJECTS_AT_ONCE = 2
UNKNOWN = "the server no longer knows this node, as when a new run has started"
NOT_SENT = httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError


class Lost(Exception):
    """A message or its reply may be lost. The node has to join anew, so that nobody awaits it."""


class RunEnded(Exception):
    """The message is of a run that is over."""


class Address(NamedTuple):
    """An address is all that a process needs to call the SuperLink as this device."""

    server: str
    authority: str
    key: str


class _Signer:
    """This proves the device's key. Flower's own class would import 10 MiB of FastAPI."""

    def __init__(self, key: certificates.Key) -> None:
        self.key, self.public_key = key, flower.public_key_to_bytes(key.public_key())

    def intercept(
        self, context: flower.ProtobufRequestContext, call_next: flower.ProtobufCall
    ) -> httpx.Response:
        headers, now = context.request.headers, datetime.now(UTC).isoformat()
        signature = flower.sign_message(self.key, now.encode())
        headers[flower.TIMESTAMP_HEADER] = now
        headers[flower.FLEET_HTTP_PUBLIC_KEY_HEADER] = b64encode(self.public_key).decode()
        headers[flower.FLEET_HTTP_SIGNATURE_HEADER] = b64encode(signature).decode()
        return call_next(context)


class Link:
    """A link makes a node's calls. All but those that join and leave raise Lost or RunEnded."""

    def __init__(self, address: Address, node_id: int = 0) -> None:
        self.address, self.node = address, flower.Node(node_id=node_id)
        self.is_unknown = False
        """The server has turned a heartbeat away, so no job is of use any more."""
        self._signer = _Signer(certificates.read_key(Path(address.key), ssh=True))
        trusted = Path(address.authority).read_bytes()
        self._fleet = flower.FleetHttpClient.from_server_address(
            address.server, False, trusted, [self._signer]
        )

    def close(self) -> None:
        self._fleet.close()

    def activate(self, interval: float = flower.HEARTBEAT_DEFAULT_INTERVAL) -> None:
        asked = flower.ActivateNodeRequest(
            public_key=self._signer.public_key, heartbeat_interval=interval
        )
        self.node = flower.Node(node_id=self._fleet.ActivateNode(asked).node_id)

    def deactivate(self) -> None:
        with suppress(httpx.HTTPError):
            self._fleet.DeactivateNode(flower.DeactivateNodeRequest(node_id=self.node.node_id))

    def send_heartbeat(self) -> None:
        asked = flower.SendNodeHeartbeatRequest(
            node=self.node, heartbeat_interval=flower.HEARTBEAT_DEFAULT_INTERVAL
        )
        try:
            self._fleet.SendNodeHeartbeat(asked)
        except httpx.HTTPStatusError as error:
            self.is_unknown = error.response.status_code == httpx.codes.UNAUTHORIZED
        except httpx.TransportError:
            pass  # The next call for a message meets the same fault.

    def next_message(self) -> flower.PullMessagesResponse | None:
        """Return a message without its content. The SuperLink gives each out only once."""
        asked = flower.PullMessagesRequest(node=self.node)
        listed = patiently(self._fleet.PullMessages, asked, is_repeatable=False)
        return listed if listed.messages_list else None

    def run(self, run_id: int) -> tuple[flower.Run, bytes]:
        """Return a run and its bundle."""
        asked = flower.GetRunRequest(node=self.node, run_id=run_id)
        run = flower.run_from_proto(patiently(self._fleet.GetRun, asked).run)
        bundle = flower.GetFabRequest(node=self.node, hash_str=run.fab_hash, run_id=run_id)
        return run, patiently(self._fleet.GetFab, bundle).fab.content

    def download(self, listed: flower.PullMessagesResponse) -> Message:
        """Return the whole message. Each array is put together as soon as it has come."""

        def inflated(tree: flower.ObjectTree) -> flower.InflatableObject:
            children = {child.object_id: inflated(child) for child in tree.children}
            own = {tree.object_id: next(contents)}
            return flower.inflate_object_from_contents(tree.object_id, own, objects=children)

        with self._contents(listed) as contents:
            message = inflated(tree := listed.message_object_trees[0])
        assert isinstance(message, Message)
        return _known_as(message, tree.object_id)

    @contextmanager
    def _contents(self, listed: flower.PullMessagesResponse) -> Iterator[Iterator[bytes]]:
        """Give a message's objects, children first, and then let the SuperLink free them."""
        tree, run_id = listed.message_object_trees[0], listed.messages_list[0].metadata.run_id
        pull = flower.make_pull_object_fn_protobuf(self._fleet.PullObject, self.node, run_id)
        ids = [each.object_id for each in flower.iterate_object_tree(tree)]
        with ThreadPoolExecutor(OBJECTS_AT_ONCE) as threads:
            yield threads.map(partial(patiently, pull), ids)
        receipt = flower.ConfirmMessageReceivedRequest(
            node=self.node, run_id=run_id, message_object_id=tree.object_id
        )
        patiently(self._fleet.ConfirmMessageReceived, receipt)

    def upload(self, reply: Message) -> None:
        run_id = _known_as(reply, reply.object_id).metadata.run_id
        head = flower.message_to_proto(flower.remove_content_from_message(reply))
        with flower.no_object_id_recompute():
            tree, objects = flower.get_object_tree(reply), flower.get_all_nested_objects(reply)
        asked = flower.PushMessagesRequest(
            node=self.node, messages_list=[head], message_object_trees=[tree]
        )
        if not (wanted := patiently(self._fleet.PushMessages, asked)).objects_to_push:
            raise Lost("the server did not take a reply")
        push = flower.make_push_object_fn_protobuf(
            self._fleet.PushObject, self.node, run_id, wanted.session_id
        )
        names = [name for name in objects if name in wanted.objects_to_push]
        with ThreadPoolExecutor(OBJECTS_AT_ONCE) as threads:
            list(threads.map(lambda name: patiently(push, name, objects[name].deflate()), names))

    def refuse(self, listed: flower.PullMessagesResponse, error: Error) -> None:
        """Answer with an error. Only a message that has been downloaded is freed on the server."""
        with suppress(Lost), self._contents(listed) as contents:  # A job may have freed it.
            for _ in contents:
                pass
        self.upload(Message(error, reply_to=flower.message_from_proto(listed.messages_list[0])))


def _known_as(message: Message, object_id: str) -> Message:
    message.metadata.__dict__["_message_id"] = object_id  # As Flower's own SuperNode does.
    return message


def patiently(call: Callable[..., T], *given: Any, is_repeatable: bool = True) -> T:
    """Make a call, and try again while its failure may pass."""
    deadline, pause = time.monotonic() + SECONDS_OF_PATIENCE, FIRST_PAUSE
    while True:
        try:
            return call(*given)
        except flower.ObjectUnavailableError:  # The ServerApp is still handing it over.
            may_pass, deadline = True, time.monotonic() + SECONDS_OF_PATIENCE
        except (flower.ObjectPullError, flower.ObjectPushError):
            may_pass, reason = False, "the server has given a message up"
        except httpx.TransportError as error:
            may_pass = is_repeatable or isinstance(error, NOT_SENT)
            reason = f"the server has stopped, or the connection broke ({type(error).__name__})"
        except httpx.HTTPStatusError as error:
            if (status := error.response.status_code) == httpx.codes.FORBIDDEN and is_repeatable:
                raise RunEnded from None
            may_pass = is_repeatable and status in (502, 503, 504)
            reason = UNKNOWN if status == 401 else f"HTTP {status}"
        if not may_pass or time.monotonic() > deadline:
            raise Lost(reason)
        time.sleep(pause)
        pause = min(2 * pause, LONGEST_PAUSE)
