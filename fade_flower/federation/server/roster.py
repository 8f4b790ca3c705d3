"""Who is who. Node ids are random, so each new node is asked which clients it hosts."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import NamedTuple

import torch
from flwr.app import Message, MessageType, RecordDict
from flwr.serverapp import Grid

from fade_flower.core.disks import Disk
from fade_flower.core.hardware import Gpu
from fade_flower.core.options.budgets import size_text
from fade_flower.core.updates.sums import BadUpdate
from fade_flower.errors import FadeError
from fade_flower.federation.server.delivery import Caches
from fade_flower.federation.server.inbox import Inbox, PendingReply
from fade_flower.federation.server.round_hook import RoundHook
from fade_flower.federation.server.status import StatusFile
from fade_flower.federation.settings import Settings
from fade_flower.federation.settings.clashes import LEAST_GROUP
from fade_flower.federation.wire.frozen import FrozenArrays
from fade_flower.federation.wire.layer_cache import SentLayers
from fade_flower.federation.wire.messages import NodeInfo, read_reply, tidy
from fade_flower.federation.wire.names import client_named

log = logging.getLogger(__name__)

SECONDS_TO_ARRIVE, SECONDS_TO_ASK_AGAIN, SECONDS_OF_TRANSPORT = 120, 300, 120
SECONDS_BETWEEN_LOOKS, SECONDS_PASSED_OVER = 0.5, 60


class Connection(NamedTuple):
    since: str = ""
    name: str = ""
    """The node's key was registered under this name, if it has one."""


class Roster:
    """Knows the run's nodes, and which clients each of them hosts."""

    def __init__(self, grid: Grid, settings: Settings, *, trains: bool = True) -> None:
        self.grid, self.settings, self.trains = grid, settings, trains
        self.nodes: dict[int, NodeInfo] = {}
        self.devices: dict[int, int] = {}
        """The node of each client that has its own. The latest to arrive counts."""
        self.lowered: dict[int, int] = {}
        """The budgets, in bytes, of the clients whose devices have run out of memory."""
        self.inbox, self.sent_layers = Inbox(grid), SentLayers()
        self.frozen, self.caches = FrozenArrays(), Caches()
        self.hook, self.status = RoundHook(), StatusFile()
        self.opened = ExitStack()
        """What is to be closed when the rounds end."""
        self.quorum = "min-replies", max(1, settings.min_replies)
        """The clients that a round waits for, and the setting that asks for so many."""
        self.paths: set[str] = set()
        """The nodes say that they have trained by these paths."""
        self._passed_on: set[str] = set()
        self._since: dict[int, str] = {}
        """When each node connected. One with a key keeps its id when it starts anew."""
        self._registered: dict[int, int] = {}
        """The client for which a node's key was registered with the SuperLink."""
        self._held_back: dict[int, float] = {}
        """Each node gets no job until this time, as a rule because of its `daily-writes`."""
        self._asked: dict[int, PendingReply] = {}
        self._refused: dict[int, tuple[str, float]] = {}
        self._check: Callable[[NodeInfo], object] = lambda node_info: None

    @property
    def simulated(self) -> list[int]:
        """Return the nodes that can host any client, in a fixed order."""
        ids = [node for node, node_info in self.nodes.items() if node_info.simulated_nodes]
        return sorted(ids, key=lambda node: self.nodes[node].partition_id)

    @property
    def least_group(self) -> int:
        """Return the fewest updates in a hidden sum, by the strictest owner."""
        return max([LEAST_GROUP, *(node_info.least_group for node_info in self.nodes.values())])

    @property
    def timeout(self) -> float:
        """Return the seconds to wait for a reply.

        Simulated nodes may share one process, and so train one after another.
        """
        in_a_row = self.settings.clients_per_round if self.simulated else 1
        return in_a_row * self.settings.client_timeout + SECONDS_OF_TRANSPORT

    def clients(self) -> range | list[int]:
        """Return the clients that can be given work.

        A device that is still at an earlier round's cannot.
        """
        if self.simulated:
            return range(self.settings.num_clients)
        busy = self.inbox.busy() | self._resting()
        return sorted(client for client, node in self.devices.items() if node not in busy)

    def own_budget(self, client: int) -> int | None:
        """Return what the client's device can afford, in bytes, if that is known."""
        node = self.devices.get(client)
        said = None if node is None else self.nodes[node].memory_budget
        return min(filter(None, [said, self.lowered.get(client)]), default=None)

    def means(self, client: int) -> tuple[int | None, Gpu | None, Disk | None]:
        """Return the budget of the client's device, and the GPU and disk that it reports."""
        if (node := self.devices.get(client)) is None:
            return self.own_budget(client), None, None
        return self.own_budget(client), self.nodes[node].gpu, self.nodes[node].disk

    def hold_back(self, node: int, seconds: float) -> None:
        """Give a device no job for so long, as its `daily-writes` asks."""
        if not seconds:
            return
        self._held_back[node] = until = time.time() + seconds
        if not self.settings.is_private:  # It would show that the client was sampled.
            client = self.nodes[node].partition_id
            when = time.strftime("%Y-%m-%d %H:%M", time.localtime(until))
            log.warning("Client %d is held back by daily-writes until %s", client, when)
            self.status.note(client, held_back_until=until)
            self.status.save()

    def pass_over(self, clients: set[int]) -> bool:
        """Give these devices no job for a moment, and return whether there are any."""
        nodes = [node for client, node in self.devices.items() if client in clients]
        self._held_back |= dict.fromkeys(nodes, time.time() + SECONDS_PASSED_OVER)
        return bool(nodes)

    def _resting(self) -> set[int]:
        return {node for node, until in self._held_back.copy().items() if until > time.time()}

    def await_any_held_back(self) -> bool:
        """Wait until one of the devices that are held back is free. Return whether any was."""
        if resting := self._resting():
            log.info("Waiting for devices that are held back, by daily-writes or after a failure")
        while resting and resting <= self._resting():
            self.wait()
        return bool(resting)

    def pass_on(self, node: int, notes: list[str]) -> None:
        """Log what a node has to say, once. A device is heard only the first time."""
        if node not in self.simulated and notes:
            who = f"Client {self.nodes[node].partition_id}"
            notes = [] if who in self._passed_on else [f"{who}: {tidy(notes[0])}"]
            self._passed_on.add(who)
        for note in notes:
            if note not in self._passed_on:
                self._passed_on.add(note)
                log.warning("%s", note)

    def admit_only(self, check: Callable[[NodeInfo], object]) -> None:
        """Leave out the nodes that fail the check. One that has shaped the model stops the run."""
        for node, node_info in list(self.nodes.items()):
            try:
                check(node_info)
            except FadeError as error:
                if self._shapes_model():
                    raise FadeError(
                        f"Client {node_info.partition_id} cannot take part: {error}"
                    ) from None
                del self.nodes[node]
                self._refuse(node, error)
                self.refresh()
        self._check = check
        if not self.nodes:
            self.gather()
        self._warn_of_idle_gpu()

    def _shapes_model(self) -> bool:
        """Return whether the nodes' data has given the model its classes and size."""
        return self.settings.data_is_on_devices

    def gather(self) -> None:
        """Wait for enough nodes, then until all are here or none has arrived for a while."""
        self.await_enough()
        known, deadline = 0, 0.0
        while not self._is_complete():
            if len(self.nodes) > known:
                known, deadline = len(self.nodes), time.monotonic() + SECONDS_TO_ARRIVE
            if time.monotonic() > deadline:
                log.warning("Starting with %d of the nodes. Others may join later", known)
                break
            self.wait()

    def await_enough(self) -> None:
        """Wait until as many clients are ready as the quorum asks for."""
        self.refresh()
        (setting, needed), began = self.quorum, time.monotonic()
        has_said = False
        while (here := len(self.clients())) < needed:
            if here + len(self._resting()) >= needed and self.await_any_held_back():
                began = time.monotonic()
                continue
            all_are_here = not self._registered or len(self._since) >= self.settings.num_clients
            is_hopeless = all_are_here and len(self._since) - len(self._refused) < (
                needed if self._registered else 1
            )
            waited = time.monotonic() - began
            if (self._refused and is_hopeless) or waited > self.timeout:
                raise FadeError(
                    f"{setting}: only {here} of the {needed} devices that it takes are ready."
                    if here
                    else f"No client can take part: {next(self.refusals(), 'none has answered')}"
                )
            if not (has_said or self._asked):
                log.info("Waiting for devices: %d ready, %d needed", here, needed)
                has_said = True
            self.wait()

    def refusals(self) -> Iterator[str]:
        """Yield why each node that is left out cannot take part."""
        return (reason for reason, _ in self._refused.values())

    def wait(self) -> None:
        """Wait for a moment, or until any reply arrives."""
        self.inbox.arrival.wait(SECONDS_BETWEEN_LOOKS)
        self.inbox.arrival.clear()
        self.refresh()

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

    def refresh(self) -> None:
        """Forget nodes that left, and ask those that came, without waiting for their answers."""
        present = self._present()
        since = {node: each.since for node, each in present.items()}
        due = {node for node, (_, until) in self._refused.items() if until < time.monotonic()}
        for node in due | {node for node, _ in self._since.items() - since.items()}:
            self._forget(node)
        named = ((node, client_named(each.name)) for node, each in present.items())
        self._registered = {node: client for node, client in named if client is not None}
        if new := [node for node in since if node not in self._since]:
            queries = [Message(RecordDict(), node, MessageType.QUERY) for node in new]
            self._asked |= zip(new, self.inbox.send(queries, self.timeout), strict=True)
        self._since = since
        for node in [node for node, pending in self._asked.items() if pending.reply]:
            try:
                self.nodes[node] = self._admit(
                    node, read_reply(self._asked.pop(node).reply, NodeInfo)
                )
            except (BadUpdate, FadeError) as error:
                self._refuse(node, error)
            self.status.save()
        self.devices = {h.partition_id: n for n, h in self.nodes.items() if not h.simulated_nodes}

    def _present(self) -> dict[int, Connection]:
        nodes = self.grid.get_nodes()
        return {each.node_id: Connection(each.last_activated_at, each.name) for each in nodes}

    def _refuse(self, node: int, error: Exception) -> None:
        self._refused[node] = tidy(str(error)), time.monotonic() + SECONDS_TO_ASK_AGAIN
        client = self._registered.get(node)
        who = f"Node {node}" if client is None else f"Client {client}"
        log.warning("%s cannot take part: %s", who, self._refused[node][0])
        if client is not None:
            self.status.note(client, error=self._refused[node][0])

    def _forget(self, node: int) -> None:
        self.inbox.give_up(node)
        if (node_info := self.nodes.pop(node, None)) and not node_info.simulated_nodes:
            log.warning("Client %d has left", node_info.partition_id)
        for known in (self._since, self._asked, self._refused, self.caches.of_device):
            known.pop(node, None)
        self._held_back.pop(node, None)

    def _admit(self, node: int, node_info: NodeInfo) -> NodeInfo:
        client, settings = node_info.partition_id, self.settings
        if self._registered:
            self._check_claim(node, node_info)
        is_extra = self._registered and settings.data_is_on_devices
        if client >= settings.num_clients and not (node_info.simulated_nodes or is_extra):
            raise BadUpdate(f"its partition-id, {client}, is not below num-clients")
        if settings.device == "cpu":
            node_info = node_info.model_copy(update={"gpu": None})
        _check_floor(node_info.least_group * self.trains, settings)
        self._check(node_info)
        for twin in [n for n, other in self.nodes.items() if other.partition_id == client][-1:]:
            log.warning("Node %d also has partition-id %d, and is no longer used", twin, client)
        if not node_info.simulated_nodes:
            self.caches.of_device[node] = node_info.cached
            log.info("Client %d has joined, on its %s", client, _described(node_info))
            is_idle = node_info.has_idle_gpu
            if is_idle and settings.device != "cpu":
                log.warning(
                    "Client %d has a GPU, but cannot use it. Run `fade doctor` there", client
                )
            facts = {"budget_bytes": node_info.memory_budget, "trains_on": node_info.device}
            self.status.note(client, has_idle_gpu=is_idle, held_back_until=None, **facts)
        return node_info

    def _check_claim(self, node: int, node_info: NodeInfo) -> None:
        """Check that a node is the client to which its key is registered, and no other."""
        if (client := self._registered.get(node)) is None:
            raise BadUpdate("its key was registered without a client's name, such as client-0")
        if node_info.simulated_nodes:
            raise BadUpdate("it claims to be simulated. Take num-partitions out of --node-config")
        if node_info.partition_id != client:
            raise BadUpdate(
                f"it claims to be client {node_info.partition_id}, but has this one's key"
            )

    def _is_complete(self) -> bool:
        if simulated := self.simulated:
            expected = self.nodes[simulated[0]].simulated_nodes or 0
            return len(simulated) + len(self._refused) >= expected
        accounted_for = self.devices.keys() | self.settings.withdrawn_clients
        return len(accounted_for) + len(self._refused) >= self.settings.num_clients


def _check_floor(floor: int, settings: Settings) -> None:
    if floor and not (settings.hidden_by and floor <= settings.clients_per_round):
        raise BadUpdate(
            f"its owner lets updates leave only in sums of {floor} or more (least-group). Set "
            f"secure-aggregation or encryption, with at least {floor} clients-per-round"
        )


def _described(node_info: NodeInfo) -> str:
    text = node_info.device.upper()
    if node_info.gpu and node_info.gpu.shares_memory:
        text += ", with shared memory"
    if node_info.fixed_bytes:
        text += f". Its runtime takes {size_text(node_info.fixed_bytes)}"
    return text
