"""The nodes of a user's own app, each of which is one client."""

from itertools import count

from fade_flower.server.roster import Connection, Roster
from fade_flower.wire.messages import NodeInfo


class Nodes(Roster):
    """A node is the client that its `partition-id` names, if it has one that no other has."""

    expected = 1
    """How many to wait for: as many as the program or a node's `num-partitions` says."""

    def _present(self) -> dict[int, Connection]:
        return dict.fromkeys(self.grid.get_node_ids(), Connection())

    def _admit(self, node: int, node_info: NodeInfo) -> NodeInfo:
        taken = {each.partition_id for each in self.nodes.values()}
        client = next(each for each in count(node_info.partition_id) if each not in taken)
        self.expected = max(self.expected, node_info.simulated_nodes or 0)
        gpu = None if self.settings.device == "cpu" else node_info.gpu
        changes = {"partition_id": client, "simulated_nodes": None, "gpu": gpu}
        self._check(node_info := node_info.model_copy(update=changes))
        self.caches.of_device[node] = node_info.cached
        return node_info

    def _is_complete(self) -> bool:
        return not self._asked and len(self.nodes) + len(self._refused) >= self.expected

    def budgets(self) -> dict[int, int]:
        """Return each node's own budget, if all have one."""
        own = {client: size for client in self.devices if (size := self.own_budget(client))}
        return own if len(own) == len(self.devices) else {}
