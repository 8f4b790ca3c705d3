"""One message's way through the SuperNode's Runtime API, which Flower offers to other executors."""

import time
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import httpx
from flwr.app import Context, Error, Message

from fade_flower.federation.internals.tasks import (
    ConfirmMessageReceivedRequest,
    InflatableObject,
    Node,
    ObjectPushError,
    ObjectTree,
    PullAppMessagesRequest,
    PullAppMessagesResponse,
    PullObjectRequest,
    PullTaskInputRequest,
    PullTaskInputResponse,
    RuntimeHttpClient,
    RuntimeTokenHttpInterceptor,
    RuntimeVersionHttpInterceptor,
    SendTaskHeartbeatRequest,
    SubStatus,
    TaskIdentity,
    context_from_proto,
    inflate_object_from_contents,
    iterate_object_tree,
    make_pull_object_fn_protobuf,
    message_from_proto,
    pull_objects,
    push_message,
    push_task_output,
)

# The SuperNode offers a task while it is still fetching the message.
SHORT_PAUSE, LONG_PAUSE = 0.02, 0.2


def runtime_client(address: str, token: str = "") -> RuntimeHttpClient:
    version = RuntimeVersionHttpInterceptor(component_name="flwr-clientapp")
    own = [RuntimeTokenHttpInterceptor(token)] if token else []
    return RuntimeHttpClient.from_server_address(address, True, None, [version, *own])


@dataclass
class Task:
    address: str
    token: str
    given: PullTaskInputResponse
    listed: PullAppMessagesResponse
    """The message without its content, and the list of its objects."""

    @classmethod
    def begin(cls, address: str, token: str) -> "Task":
        with runtime_client(address, token) as client:
            given = client.PullTaskInput(PullTaskInputRequest())
            while not (listed := client.PullMessages(PullAppMessagesRequest())).messages_list:
                time.sleep(SHORT_PAUSE)
        return cls(address, token, given, listed)

    def frames(self) -> list[bytes]:
        """For another process."""
        records = self.given.SerializeToString(), self.listed.SerializeToString()
        return [self.address.encode(), self.token.encode(), *records]

    @classmethod
    def from_frames(cls, address: bytes, token: bytes, given: bytes, listed: bytes) -> "Task":
        records = (
            PullTaskInputResponse.FromString(given),
            PullAppMessagesResponse.FromString(listed),
        )
        return cls(address.decode(), token.decode(), *records)

    @cached_property
    def client(self) -> RuntimeHttpClient:
        return runtime_client(self.address, self.token)

    @cached_property
    def context(self) -> Context:
        context = context_from_proto(self.given.context)
        TaskIdentity.task_id = self.given.task_id  # No Message can be made without these.
        TaskIdentity.run_id, TaskIdentity.node_id = context.run_id, context.node_id
        return context

    def message(self) -> Message:
        message = self._inflated(tree := self.listed.message_object_trees[0])
        assert isinstance(message, Message)
        message.metadata.__dict__["_message_id"] = tree.object_id  # As Flower's own executor does.
        self._free_message()
        return message

    def _inflated(self, tree: ObjectTree) -> InflatableObject:
        """An array at a time. Flower's own way holds all of a message twice."""
        children = {child.object_id: self._inflated(child) for child in tree.children}
        node, run = Node(node_id=self.context.node_id), self.context.run_id
        content = pull_objects(
            [tree.object_id],
            make_pull_object_fn_protobuf(self.client.PullObject, node, run),
            max_tries_per_object=None,
            initial_backoff=SHORT_PAUSE,
            backoff_cap=LONG_PAUSE,
        )
        return inflate_object_from_contents(tree.object_id, content, objects=children)

    def _await_message(self) -> None:
        """Wait until the SuperNode has all of the message, unless it has been freed.

        It fails to store a message that is freed sooner, and then does not send the reply.
        """
        node, run = Node(node_id=self.context.node_id), self.context.run_id
        for tree in iterate_object_tree(self.listed.message_object_trees[0]):
            asked = PullObjectRequest(node=node, run_id=run, object_id=tree.object_id)
            while (got := self.client.PullObject(asked)).object_found and not got.object_available:
                self.keep_alive()
                time.sleep(LONG_PAUSE)

    def keep_alive(self) -> None:
        """Send a heartbeat. Flower's own function raises SIGINT if the task has just ended."""
        with suppress(httpx.HTTPError):
            self.client.SendTaskHeartbeat(SendTaskHeartbeatRequest())

    def _free_message(self) -> None:
        self.client.ConfirmMessageReceived(
            ConfirmMessageReceivedRequest(
                node=Node(node_id=self.context.node_id),
                run_id=self.context.run_id,
                message_object_id=self.listed.message_object_trees[0].object_id,
            )
        )

    def answer(self, reply: Message) -> None:
        with suppress(ObjectPushError):  # The SuperNode has already sent the reply, or given it up.
            push_message(self.client, reply, self.context)
        ending = SubStatus.FAILED if reply.has_error() else SubStatus.COMPLETED
        push_task_output(self.client, self.context, ending, "")

    def failure(self, code: int, reason: str) -> Message:
        """Free the message, and return the reply that gives this error."""
        self._await_message()
        self._free_message()
        asked = message_from_proto(self.listed.messages_list[0])
        return Message(Error(code, reason), reply_to=asked)
