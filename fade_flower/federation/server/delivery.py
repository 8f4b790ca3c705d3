"""Leaving out of a message the frozen arrays that its node holds, and sending them if it asks.

For a device with little memory they go in pieces, each in a message of its own.
"""

import math
from collections import Counter
from collections.abc import Mapping, Set
from dataclasses import dataclass, field

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, RecordDict

from fade_flower.core.updates.traffic import CHANGING
from fade_flower.federation.wire.error_codes import ErrorCode
from fade_flower.federation.wire.frozen import FROZEN, LACKING, PIECES, cached_in, names_in, size_in
from fade_flower.federation.wire.messages import ARRAYS, PREFIX, NodeInfo

# Without what the node is thought to hold, then without what it says it holds, and then whole.
MOST_TRIES = 3
LOST = ErrorCode.MESSAGE_UNAVAILABLE, ErrorCode.REPLY_MESSAGE_UNAVAILABLE


@dataclass
class Caches:
    """Records what the nodes are thought to hold.

    A wrong belief costs a message, and never a round.
    """

    of_device: dict[int, frozenset[str]] = field(default_factory=dict)
    of_simulation: frozenset[str] = frozenset()
    """One for all its nodes, since Flower may serve a node from any process."""
    sent_bytes: Counter[int] = field(default_factory=Counter)
    """This counts, by client, the bytes of frozen tensors, and of any that had to be sent again."""


class Delivery:
    """Tracks the messages of one exchange, and what each node still lacks of them."""

    def __init__(
        self, messages: list[Message], caches: Caches, nodes: Mapping[int, NodeInfo]
    ) -> None:
        self.messages, self.caches, self.nodes = messages, caches, nodes
        self._whole = {m.metadata.dst_node_id: m for m in messages if FROZEN in m.content}
        self._tries, self._had_rest = Counter[int](), set[int]()

    def first(self) -> list[Message]:
        devices, simulated = self.caches.of_device, self.caches.of_simulation
        return [
            self._without(node, devices.get(node, simulated))
            if (node := message.metadata.dst_node_id) in self._whole
            else message
            for message in self.messages
        ]

    def after(self, reply: Message) -> Message | None:
        """Return the message to send again, if that is what this reply asks for."""
        node = reply.metadata.src_node_id
        if node not in self._whole:
            return None
        if reply.has_content():
            held, asks = cached_in(reply.content), LACKING in reply.content
            if node in self.caches.of_device:
                self.caches.of_device[node] = held
        else:  # The next answer shows whether this piece has arrived.
            held = self.caches.of_device.get(node, frozenset())
            asks = reply.error.code in LOST and node not in self._had_rest
        pieces, tries = len(_pieces(whole := self._whole[node].content, set())), self._tries[node]
        if not asks or tries >= MOST_TRIES * pieces:
            return None
        is_last = tries == MOST_TRIES - 1 and PIECES not in whole
        return self._without(node, frozenset() if is_last else held)

    def _without(self, node: int, held: Set[str]) -> Message:
        whole, caches = self._whole[node], self.caches
        content, is_last = next_piece(whole.content, held)
        sent = {name for key, name in names_in(content).items() if key in content[FROZEN]}
        if node in caches.of_device:
            # A device whose reply comes too late to be read has most likely kept them.
            caches.of_device[node] |= sent
            self._count(node, content)
        else:
            caches.of_simulation |= sent
        self._had_rest |= {node} if is_last else set()
        self._tries[node] += 1
        return Message(content, node, whole.metadata.message_type, group_id=whole.metadata.group_id)

    def _count(self, node: int, content: RecordDict) -> None:
        """Count the bytes sent that the job's `traffic` leaves out."""
        is_again = node in self._had_rest
        self.caches.sent_bytes[self.nodes[node].partition_id] += sum(
            math.prod(array.shape) * np.dtype(array.dtype).itemsize
            for group in (FROZEN, PREFIX, ARRAYS)
            for key, array in content.array_records.get(group, {}).items()
            if is_again or (group == FROZEN and not key.startswith(CHANGING))
        )


def next_piece(whole: RecordDict, held: Set[str]) -> tuple[RecordDict, bool]:
    """Return what to send a node that holds these arrays, and whether it then has all."""
    content, (piece, *later) = _copy(whole), _pieces(whole, held)
    for key in names_in(whole).keys() - piece:
        del content.array_records[FROZEN][key]
    for group in content.array_records.keys() & {PREFIX, ARRAYS} if later else ():
        content.array_records[group].clear()  # It cannot begin its work yet.
    return content, not later


def _pieces(content: RecordDict, held: Set[str]) -> list[set[str]]:
    """Return the keys of the arrays that a node lacks, for one message or more."""
    most = content.config_records[PIECES]["bytes"] if PIECES in content else math.inf
    assert isinstance(most, int | float)
    pieces, size = [set[str]()], 0
    for key, name in names_in(content).items():
        if name not in held:
            if size and size + size_in(name) > most:
                pieces, size = [*pieces, set()], 0
            pieces[-1].add(key)
            size += size_in(name)
    return pieces


def _copy(content: RecordDict) -> RecordDict:
    """Copy the records, since a node in this process empties them.

    The arrays stay shared, because Flower hashes each once.
    """
    copied = RecordDict()
    for name, arrays in content.array_records.items():
        copied[name] = ArrayRecord(dict(arrays))
    for name, config in content.config_records.items():
        copied[name] = ConfigRecord(dict(config))
    return copied
