"""Leaving out of a message the frozen arrays that its node holds, and sending them if it asks."""

import math
from collections import Counter
from collections.abc import Mapping, Set
from dataclasses import dataclass, field

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, RecordDict

from fade_flower.wire.frozen import FROZEN, LACKING, cached_in, names_in
from fade_flower.wire.messages import ARRAYS, PREFIX, NodeInfo

# Without what the node is thought to hold, then without what it says it holds, and then whole.
MOST_TRIES = 3


@dataclass
class Caches:
    """What the nodes are thought to hold. A wrong belief costs a message, and never a round."""

    of_device: dict[int, frozenset[str]] = field(default_factory=dict)
    of_simulation: frozenset[str] = frozenset()
    """One for all its nodes, since Flower may serve a node from any process."""
    sent_bytes: Counter[int] = field(default_factory=Counter)
    """By the devices' clients: of frozen tensors, and of any that had to be sent again."""


class Delivery:
    """The messages of one exchange."""

    def __init__(
        self, messages: list[Message], caches: Caches, nodes: Mapping[int, NodeInfo]
    ) -> None:
        self.messages, self.caches, self.nodes = messages, caches, nodes
        self._whole = {m.metadata.dst_node_id: m for m in messages if FROZEN in m.content}
        self._tries = Counter[int]()

    def first(self) -> list[Message]:
        devices, simulated = self.caches.of_device, self.caches.of_simulation
        return [
            self._without(node, devices.get(node, simulated))
            if (node := message.metadata.dst_node_id) in self._whole
            else message
            for message in self.messages
        ]

    def after(self, reply: Message) -> Message | None:
        """The message to send again, if that is what this reply asks for."""
        node = reply.metadata.src_node_id
        if node not in self._whole or not reply.has_content():
            return None
        held = cached_in(reply.content)
        if node in self.caches.of_device:
            self.caches.of_device[node] = held
        if LACKING not in reply.content or self._tries[node] == MOST_TRIES:
            return None
        return self._without(node, held if self._tries[node] < MOST_TRIES - 1 else frozenset())

    def _without(self, node: int, held: Set[str]) -> Message:
        whole, caches = self._whole[node], self.caches
        content, names = _copy(whole.content), names_in(whole.content)
        frozen = content.array_records[FROZEN]
        for key in (key for key, name in names.items() if name in held):
            del frozen[key]
        # A device whose reply comes too late to be read has most likely kept them.
        if node in caches.of_device:
            caches.of_device[node] |= set(names.values())
            counted = (FROZEN, PREFIX, ARRAYS) if self._tries[node] else (FROZEN,)
            caches.sent_bytes[self.nodes[node].partition_id] += sum(
                math.prod(array.shape) * np.dtype(array.dtype).itemsize
                for group in counted
                for array in content.array_records.get(group, {}).values()
            )
        else:
            caches.of_simulation |= set(names.values())
        self._tries[node] += 1
        return Message(content, node, whole.metadata.message_type, group_id=whole.metadata.group_id)


def _copy(content: RecordDict) -> RecordDict:
    """A node in this process empties its records. Arrays stay shared: Flower hashes each once."""
    copied = RecordDict()
    for name, arrays in content.array_records.items():
        copied[name] = ArrayRecord(dict(arrays))
    for name, config in content.config_records.items():
        copied[name] = ConfigRecord(dict(config))
    return copied
