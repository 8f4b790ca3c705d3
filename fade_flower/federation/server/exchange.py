"""Sending messages, and deciding how long to wait for their replies."""

import time
from collections.abc import Callable, Iterable

from flwr.app import Message

from fade_flower.federation.server.delivery import Delivery
from fade_flower.federation.server.roster import Roster

IsSound = Callable[[Message], bool] | None


def exchange(roster: Roster, messages: Iterable[Message], is_sound: IsSound) -> list[Message]:
    """All replies, or those by `round-deadline` once enough are sound. With None, all."""
    if not (messages := list(messages)):
        return []
    delivery = Delivery(messages, roster.caches, roster.nodes)
    replies = (
        _until_deadline(roster, delivery, is_sound) if roster.devices else _all(roster, delivery)
    )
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


def _until_deadline(roster: Roster, delivery: Delivery, is_sound: IsSound) -> list[Message]:
    began, awaited = time.monotonic(), roster.inbox.send(delivery.first(), roster.timeout)
    deadline, needed = roster.settings.round_deadline, roster.settings.replies_awaited(len(awaited))
    replies: list[Message] = []
    while True:
        while arrived := next((pending for pending in awaited if pending.reply), None):
            assert arrived.reply
            awaited.remove(arrived)
            if again := delivery.after(arrived.reply):
                awaited += roster.inbox.send([again], roster.timeout)
            else:
                replies.append(arrived.reply)
        waited = time.monotonic() - began
        if not awaited or waited > roster.timeout:
            return replies
        if is_sound and waited > deadline and sum(map(is_sound, replies)) >= needed:
            return replies
        roster.wait()
