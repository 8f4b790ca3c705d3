"""Who is who. Node ids are random, so each new node is asked which clients it hosts."""

import logging
import time

import torch
from flwr.app import Message, MessageType, RecordDict
from flwr.serverapp import Grid

from fade_flower.errors import FadeError
from fade_flower.federation.messages import Hello, read_header, tidy
from fade_flower.federation.sums import BadUpdate
from fade_flower.settings import Settings

log = logging.getLogger(__name__)

SECONDS_TO_ANSWER = 120
SECONDS_BETWEEN_LOOKS = 0.1


def error_of(reply: Message) -> str:
    """The end of an error's text, where Ray's traceback has the cause."""
    lines = (reply.error.reason or "no reason given").strip().splitlines()
    return tidy(lines[-1].removesuffix("'>").rpartition("occurred. Message: ")[2])


class Roster:
    def __init__(self, grid: Grid, settings: Settings) -> None:
        self.grid, self.settings = grid, settings
        self.nodes: dict[int, Hello] = {}
        self._refused: dict[int, str] = {}

    @property
    def simulated(self) -> list[int]:
        """The nodes that can host any client, in a fixed order."""
        ids = [node for node, hello in self.nodes.items() if hello.simulated_nodes]
        return sorted(ids, key=lambda node: self.nodes[node].partition_id)

    @property
    def devices(self) -> dict[int, int]:
        """The node of each client that has its own. The latest to arrive counts."""
        return {h.partition_id: node for node, h in self.nodes.items() if not h.simulated_nodes}

    def clients(self) -> range | list[int]:
        return range(self.settings.num_clients) if self.simulated else sorted(self.devices)

    def gather(self) -> None:
        """Wait until every node is here, or none has arrived for a while."""
        known, deadline = -1, 0.0
        while self.refresh() and not self._is_complete():
            if len(self.nodes) > known:
                known, deadline = len(self.nodes), time.monotonic() + SECONDS_TO_ANSWER
                if self.devices:
                    log.info("%d of %d devices are here", known, self.settings.num_clients)
            if time.monotonic() > deadline:
                break
            time.sleep(SECONDS_BETWEEN_LOOKS)
        if not self.nodes:
            reason = next(iter(self._refused.values()), "none connected")
            raise FadeError(f"No node can take part: {reason}")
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
        """Forget nodes that left and ask those that came. False if all present were refused."""
        present = set(self.grid.get_node_ids())
        self.nodes = {node: hello for node, hello in self.nodes.items() if node in present}
        new = present - self.nodes.keys() - self._refused.keys()
        queries = [Message(RecordDict(), node, MessageType.QUERY) for node in new]
        for reply in self.grid.send_and_receive(queries, timeout=SECONDS_TO_ANSWER) if new else ():
            node = reply.metadata.src_node_id
            try:
                self.nodes[node] = self._admit(reply)
            except BadUpdate as error:
                self._refused[node] = tidy(str(error))
                log.warning("Node %d cannot take part: %s", node, self._refused[node])
        return not present or not present <= self._refused.keys()

    def _admit(self, reply: Message) -> Hello:
        if reply.has_error():
            raise BadUpdate(error_of(reply))
        hello = read_header(reply.content, Hello)
        if not hello.simulated_nodes and hello.partition_id >= self.settings.num_clients:
            raise BadUpdate(f"its partition-id, {hello.partition_id}, is not below num-clients")
        return hello

    def _is_complete(self) -> bool:
        if simulated := self.simulated:
            expected = self.nodes[simulated[0]].simulated_nodes or 0
            return len(simulated) + len(self._refused) >= expected
        return len(self.devices) == self.settings.num_clients
