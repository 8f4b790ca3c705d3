"""The nodes of a user's own app, each of which is one client."""

from collections.abc import Iterable
from itertools import count
from typing import Any

from flwr.app import Message, MessageType
from flwr.serverapp import Grid

from fade_flower.federation.server.exchange import exchange
from fade_flower.federation.server.replies import has_update
from fade_flower.federation.server.roster import Connection, Roster
from fade_flower.federation.settings import Settings
from fade_flower.federation.wire.messages import NodeInfo

MOST_CLIENTS = 1_000_000


class Nodes(Roster):
    """Takes a node for the client that its `partition-id` names, unless another has that too."""

    def __init__(self, grid: Grid, settings: Settings, expected: int | None, least: int) -> None:
        """Make a roster that waits for `expected` nodes.

        Without that, it waits for the nodes' `num-partitions`, and for at least `least`.
        """
        super().__init__(grid, settings)
        self._expected, self._least = expected, least
        self._numbers: dict[int, int] = {}

    def _present(self) -> dict[int, Connection]:
        return dict.fromkeys(self.grid.get_node_ids(), Connection())

    def _admit(self, node: int, node_info: NodeInfo) -> NodeInfo:
        taken = {each.partition_id for each in self.nodes.values()}
        asked = self._numbers.get(node, node_info.partition_id % MOST_CLIENTS)
        self._numbers[node] = client = next(each for each in count(asked) if each not in taken)
        self._least = max(self._least, node_info.simulated_nodes or 0)
        gpu = None if self.settings.device == "cpu" else node_info.gpu
        changes = {"partition_id": client, "simulated_nodes": None, "gpu": gpu}
        self._check(node_info := node_info.model_copy(update=changes))
        self.caches.of_device[node] = node_info.cached
        return node_info

    def _is_complete(self) -> bool:
        answered = len(self.nodes) + len(self._refused)
        return not self._asked and answered >= (self._expected or self._least)

    def _shapes_model(self) -> bool:
        return False

    def budgets(self) -> dict[int, int]:
        """Return each node's own budget, if all have one."""
        own = {client: size for client in self.devices if (size := self.own_budget(client))}
        return own if len(own) == len(self.devices) else {}


class CheckedGrid:
    """Wraps the app's Grid, so that a faulty or slow node cannot end or hold up Flower's loop."""

    def __init__(self, nodes: Nodes) -> None:
        self._nodes = nodes

    def __getattr__(self, name: str) -> Any:
        return getattr(self._nodes.grid, name)

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        messages = list(messages)
        if all(each.metadata.message_type == MessageType.TRAIN for each in messages):
            return exchange(self._nodes, messages, has_update)
        return self._nodes.grid.send_and_receive(messages, timeout=timeout)
