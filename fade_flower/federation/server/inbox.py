"""Messages whose replies are awaited one by one, so that no node holds up another's.

`Grid.send_and_receive` cannot stop early, blocks while any one node uploads, and raises if any
one reply is malformed.
"""

import copy
import threading
from collections.abc import Sequence

from flwr.app import Error, Message, RecordDict
from flwr.serverapp import Grid

from fade_flower.federation.wire.error_codes import ErrorCode

LEAST_PAUSE, MOST_POLLS_A_SECOND = 0.2, 50
GONE = Error(ErrorCode.NODE_UNAVAILABLE, "it left, or started anew")


class PendingReply:
    """Awaits the reply to one message.

    Its reply, once there, is from the node that it was sent to.
    """

    def __init__(self, sent: Message, message_id: str, arrival: threading.Event) -> None:
        self.node = sent.metadata.dst_node_id
        self.reply: Message | None = None
        self._sent, self._id, self._arrival = sent, message_id, arrival
        self._closed = threading.Event()

    def close(self, answer: Message | Error) -> None:
        if not self._closed.is_set():
            if isinstance(answer, Error):
                answer = Message(answer, reply_to=self._sent)
            self.reply = answer
            self._closed.set()
            self._arrival.set()

    def look(self, grid: Grid) -> None:
        try:
            pulled = list(grid.pull_messages([self._id]))
        except Exception as error:  # Flower unpacks a node's bytes, and may raise anything.
            self.close(Error(ErrorCode.UNKNOWN, f"its reply cannot be read: {error!r}"))
            return
        for reply in pulled:
            if reply.metadata.reply_to_message_id != self._id:
                continue
            # The sender writes its own node id into the reply.
            if reply.has_error():
                self.close(reply.error)
            elif reply.metadata.src_node_id != self.node:
                self.close(Error(ErrorCode.UNKNOWN, "its reply is in another node's name"))
            else:
                self.close(reply)

    def watch(self, grid: Grid, pause: float) -> None:
        while not self._closed.wait(pause):
            self.look(grid)


class Inbox:
    def __init__(self, grid: Grid) -> None:
        self.grid, self.arrival = grid, threading.Event()
        self._open: list[PendingReply] = []

    def send(self, messages: Sequence[Message], seconds_to_live: float) -> list[PendingReply]:
        """Send the messages, which empties them, and return their pending replies.

        A reply that nobody waits for any more is fetched and dropped.
        """
        for message in messages:
            message.metadata.ttl = seconds_to_live
        # Flower's simulation keeps the very object that it is given, so that one stays whole.
        ids, awaited = self.grid.push_messages([*map(copy.copy, messages)]), []
        for message, sent_as in zip(messages, ids, strict=True):
            message.content = RecordDict()
            awaited.append(pending := PendingReply(message, sent_as, self.arrival))
            if sent_as:
                pending.look(self.grid)
            else:
                pending.close(GONE)
        waiting = [pending for pending in awaited if pending.reply is None]
        self._open = [pending for pending in self._open if pending.reply is None] + waiting
        pause = max(LEAST_PAUSE, len(self._open) / MOST_POLLS_A_SECOND)
        for pending in waiting:
            threading.Thread(target=pending.watch, args=(self.grid, pause), daemon=True).start()
        return awaited

    def busy(self) -> set[int]:
        """Return the nodes that owe a reply. A node works on one message at a time."""
        return {pending.node for pending in self._open if pending.reply is None}

    def give_up(self, node: int) -> None:
        for pending in self._open:
            if pending.node == node:
                pending.close(GONE)
