"""Flower's Grid inside one process, for tests, notebooks and debuggers."""

import secrets
import uuid
from collections.abc import Iterable, Mapping

from flwr.app import Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid

from fade_flower.core.options.fields import Scalar
from fade_flower.federation.internals.grid import SUPERLINK_NODE_ID, Run, TaskIdentity
from fade_flower.federation.settings.schema import DEFAULTS
from fade_flower.federation.wire.error_codes import ErrorCode


def simulated_nodes(count: int) -> list[dict[str, Scalar]]:
    return [{"partition-id": number, "num-partitions": count} for number in range(count)]


class LocalGrid(Grid):
    """Serves each message at once, in the caller's thread. Ids are random, as Flower's are."""

    def __init__(
        self,
        app: ClientApp,
        node_configs: Iterable[Mapping[str, Scalar]],
        overrides: Mapping[str, Scalar],
    ) -> None:
        self._app = app
        self._run = Run.create_empty(secrets.randbits(63))
        self._run.override_config = dict(overrides)
        self._replies: dict[str, Message] = {}
        self.server_context = self._context(SUPERLINK_NODE_ID, {})
        contexts = (self._context(secrets.randbits(63), config) for config in node_configs)
        self.nodes = {context.node_id: context for context in contexts}
        # Internal to Flower, whose runtimes set it; `Message` cannot be built without it.
        TaskIdentity.task_id, TaskIdentity.node_id = 1, SUPERLINK_NODE_ID
        TaskIdentity.run_id = self._run.run_id

    def _context(self, node_id: int, node_config: Mapping[str, Scalar]) -> Context:
        run_config = DEFAULTS | self._run.override_config
        return Context(self._run.run_id, node_id, dict(node_config), RecordDict(), run_config)

    def set_run(self, run: Run) -> None:
        self._run = run

    @property
    def run(self) -> Run:
        return self._run

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def get_node_ids(self) -> list[int]:
        return list(self.nodes)

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        replies = {}
        for message in messages:
            message.metadata.__dict__["_message_id"] = key = str(uuid.uuid4())  # As Flower's do.
            replies[key] = self._serve(message)
        self._replies |= replies
        return list(replies)

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        return [self._replies.pop(key) for key in message_ids if key in self._replies]

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        return self.pull_messages(self.push_messages(messages))

    def _serve(self, message: Message) -> Message:
        try:
            return self._app(message, self.nodes[message.metadata.dst_node_id])
        except Exception as error:
            return Message(
                Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, str(error)), reply_to=message
            )
