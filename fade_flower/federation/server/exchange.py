"""Sending messages, and deciding how long to wait for their replies."""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable

from flwr.app import Message

from fade_flower.federation.server.delivery import Delivery
from fade_flower.federation.server.fetching import Fetch
from fade_flower.federation.server.inbox import PendingReply
from fade_flower.federation.server.roster import Roster
from fade_flower.federation.server.spool import spool
from fade_flower.federation.wire.held_back import seconds_held_back
from fade_flower.federation.wire.outbox import OUTBOX, Terms

IsSound = Callable[[Message], bool] | None

# The SuperLink holds each piece that is on its way. A slow one soon lets the next device begin.
PIECES_AT_ONCE, SECONDS_OF_A_TURN = 4, 30
# All of a device's messages together: one time-out each for its download, its work and its upload.
TIMEOUTS_IN_ALL = 3


def exchange(roster: Roster, messages: Iterable[Message], is_sound: IsSound) -> list[Message]:
    """Send the messages, and return the replies.

    The wait ends at `round-deadline` if enough of them are sound by then. If `is_sound` is None,
    all are awaited.
    """
    if not (messages := list(messages)):
        return []
    delivery = Delivery(messages, roster.caches, roster.nodes)
    if roster.devices:
        replies = _WithDevices(roster, delivery).until_deadline(is_sound)
    else:
        replies = _all(roster, delivery)
    roster.hook.hear(replies)
    return replies


def _all(roster: Roster, delivery: Delivery) -> list[Message]:
    replies, messages = [], delivery.first()
    while messages:
        arrived, messages = roster.grid.send_and_receive(messages, timeout=roster.timeout), []
        for reply in arrived:
            if again := delivery.after(reply):
                messages.append(again)
            else:
                replies.append(reply)
    return replies


class _WithDevices:
    """Runs an exchange with devices.

    Each node has one message on its way at most, and the next follows from its answer.
    """

    def __init__(self, roster: Roster, delivery: Delivery) -> None:
        self.roster, self.delivery = roster, delivery
        self.requests = {m.metadata.dst_node_id: m for m in delivery.messages}
        self.terms = {node: Terms.of(m.content) for node, m in self.requests.items()}
        self.replies: list[Message] = []
        self.awaited: dict[PendingReply, float] = {}
        """When each was sent."""
        self.spent = defaultdict[int, float](float)
        self.fetches: dict[int, Fetch] = {}
        self.turns = deque[Fetch]()

    def until_deadline(self, is_sound: IsSound) -> list[Message]:
        began, settings = time.monotonic(), self.roster.settings
        self._send(self.delivery.first())
        needed = settings.replies_awaited(len(self.awaited))
        while True:
            while self._advance():
                pass
            is_late = time.monotonic() - began > settings.round_deadline
            has_enough = is_late and is_sound and sum(map(is_sound, self.replies)) >= needed
            if has_enough or not self.awaited:
                for fetch in self.fetches.values():
                    fetch.give_up("round-deadline")
                return self.replies
            self.roster.wait()

    def _send(self, messages: list[Message]) -> None:
        sent = self.roster.inbox.send(messages, self.roster.timeout)
        self.awaited |= dict.fromkeys(sent, time.monotonic())

    def _advance(self) -> bool:
        """Ask for a piece, or deal with an answer or its time-out. Return whether there was any."""
        now, timeout = time.monotonic(), self.roster.timeout
        on_their_way = sum(
            pending.node in self.fetches and now - sent < SECONDS_OF_A_TURN
            for pending, sent in self.awaited.items()
        )
        if self.turns and on_their_way < PIECES_AT_ONCE:
            self._send([self.turns.popleft().message()])
            return True
        for pending, sent in self.awaited.items():
            spent = self.spent[pending.node] + now - sent
            is_over = spent > TIMEOUTS_IN_ALL * timeout
            if pending.reply or is_over or now - sent > timeout:
                del self.awaited[pending]
                self.spent[pending.node] = spent
                if fetch := self.fetches.get(pending.node):
                    self._take_piece(fetch, pending.reply, is_over=is_over)
                elif pending.reply:
                    self._take(pending.node, pending.reply)
                return True
        return False

    def _take(self, node: int, reply: Message) -> None:
        if again := self.delivery.after(reply):
            self._send([again])
        elif not reply.has_content():
            self.replies.append(reply)
        elif OUTBOX in reply.content and (terms := self.terms[node]):
            self.fetches[node] = Fetch(self.requests[node], terms, reply)
            self._go_on(self.fetches[node])
        else:
            if node in self.roster.devices.values():
                self.roster.hold_back(node, seconds_held_back(reply.content))
                spool(reply.content)
            self.replies.append(reply)

    def _take_piece(self, fetch: Fetch, answer: Message | None, *, is_over: bool) -> None:
        if fetch.result is None:
            fetch.take(answer)
            if is_over:
                fetch.give_up("no reply in time")
            self._go_on(fetch)

    def _go_on(self, fetch: Fetch) -> None:
        if fetch.result is None:
            self.turns.append(fetch)
        else:
            self.replies.append(fetch.result)
            self._send([fetch.message()])
