"""Who is who. Node ids are random, so each new node is asked which clients it hosts."""

import logging
import time
from collections.abc import Callable

import torch
from flwr.app import Message, MessageType, RecordDict
from flwr.serverapp import Grid

from fade_flower.errors import FadeError
from fade_flower.federation.messages import Hello, read_reply, tidy
from fade_flower.federation.shelf import Deliveries
from fade_flower.federation.sums import BadUpdate
from fade_flower.settings import Settings

log = logging.getLogger(__name__)

SECONDS_TO_ARRIVE = 120
SECONDS_BETWEEN_LOOKS = 0.1


class Roster:
    def __init__(self, grid: Grid, settings: Settings) -> None:
        self.grid, self.settings = grid, settings
        self.nodes: dict[int, Hello] = {}
        self.devices: dict[int, int] = {}
        """The node of each client that has its own. The latest to arrive counts."""
        self.deliveries = Deliveries()
        self._passed_on: set[str] = set()
        self._asked: dict[int, str] = {}
        self._refused: dict[int, str] = {}
        self._check: Callable[[Hello], None] = lambda hello: None

    @property
    def simulated(self) -> list[int]:
        """The nodes that can host any client, in a fixed order."""
        ids = [node for node, hello in self.nodes.items() if hello.simulated_nodes]
        return sorted(ids, key=lambda node: self.nodes[node].partition_id)

    def clients(self) -> range | list[int]:
        return range(self.settings.num_clients) if self.simulated else sorted(self.devices)

    def own_budget(self, client: int) -> int | None:
        """What the client's device says that it can afford, in bytes."""
        node = self.devices.get(client)
        return None if node is None else self.nodes[node].memory_budget

    def pass_on(self, node: int, notes: list[str]) -> None:
        """Log what a simulated node has to say, once. Its own log does not reach the user."""
        for note in notes if node in self.simulated else ():
            if note not in self._passed_on:
                self._passed_on.add(note)
                log.warning("%s", note)

    def admit_only(self, check: Callable[[Hello], None]) -> None:
        """A node that fails the check stops the run from starting; a latecomer is left out."""
        if not self.nodes:
            self.gather()
        for hello in self.nodes.values():
            try:
                check(hello)
            except FadeError as error:
                raise FadeError(f"Client {hello.partition_id} cannot take part: {error}") from None
        self._check = check
        self._warn_of_idle_gpu()

    def gather(self) -> None:
        """Wait until every node is here, or none has arrived for a while."""
        known, deadline = -1, 0.0
        while self.refresh() and not self._is_complete():
            if len(self.nodes) > known:
                known, deadline = len(self.nodes), time.monotonic() + SECONDS_TO_ARRIVE
                if self.devices:
                    log.info("%d of %d devices are here", known, self.settings.num_clients)
            if time.monotonic() > deadline:
                break
            time.sleep(SECONDS_BETWEEN_LOOKS)
        if not self.nodes:
            reason = next(iter(self._refused.values()), "none has answered")
            raise FadeError(f"No node can take part: {reason}")

    def _warn_of_idle_gpu(self) -> None:
        on_cpu = all(self.nodes[node].device == "cpu" for node in self.simulated)
        if (
            self.simulated
            and on_cpu
            and self.settings.device != "cpu"
            and torch.cuda.is_available()
        ):
            log.warning(
                "This machine has a GPU, but Flower gave the nodes none. Add "
                "--federation-config 'client-resources-num-gpus=1' to `flwr run`, "
                "or use `fade run`."
            )

    def refresh(self) -> bool:
        """Forget nodes that left, and ask those that came, without waiting for their answers.

        False if all that are present have been refused.
        """
        present = set(self.grid.get_node_ids())
        self.nodes = {node: hello for node, hello in self.nodes.items() if node in present}
        self._asked = {node: query for node, query in self._asked.items() if node in present}
        for node in present - self.nodes.keys() - self._refused.keys() - self._asked.keys():
            for query in self.grid.push_messages([Message(RecordDict(), node, MessageType.QUERY)]):
                self._asked[node] = query
        for reply in self.grid.pull_messages(list(self._asked.values())) if self._asked else ():
            node = reply.metadata.src_node_id
            if self._asked.pop(node, None) is None:
                continue  # The SuperLink's own word that a node has gone.
            try:
                self.nodes[node] = self._admit(reply)
            except (BadUpdate, FadeError) as error:
                self._refused[node] = tidy(str(error))
                log.warning("Node %d cannot take part: %s", node, self._refused[node])
        self.devices = {h.partition_id: n for n, h in self.nodes.items() if not h.simulated_nodes}
        return not present or not present <= self._refused.keys()

    def _admit(self, reply: Message) -> Hello:
        hello = read_reply(reply, Hello)
        if not hello.simulated_nodes and hello.partition_id >= self.settings.num_clients:
            raise BadUpdate(f"its partition-id, {hello.partition_id}, is not below num-clients")
        self._check(hello)
        twins = (n for n, h in self.nodes.items() if h.partition_id == hello.partition_id)
        if (twin := next(twins, None)) is not None:
            log.warning(
                "Node %d also has partition-id %d, and is no longer used", twin, hello.partition_id
            )
        return hello

    def _is_complete(self) -> bool:
        if simulated := self.simulated:
            expected = self.nodes[simulated[0]].simulated_nodes or 0
            return len(simulated) + len(self._refused) >= expected
        return len(self.devices) + len(self._refused) >= self.settings.num_clients
