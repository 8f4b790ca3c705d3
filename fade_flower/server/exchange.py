"""Sending messages, and deciding how long to wait for their replies."""

import time
from collections.abc import Callable, Iterable

from flwr.app import Message

from fade_flower.server.roster import Roster

IsSound = Callable[[Message], bool] | None


def exchange(roster: Roster, messages: Iterable[Message], is_sound: IsSound) -> list[Message]:
    """All replies, or those by `round-deadline` once enough are sound. With None, all."""
    if not (messages := list(messages)):
        return []
    if roster.devices:
        replies = _until_deadline(roster, messages, is_sound)
    else:
        replies = list(roster.grid.send_and_receive(messages, timeout=roster.timeout))
    roster.hook.hear(replies)
    return replies


def _until_deadline(roster: Roster, messages: list[Message], is_sound: IsSound) -> list[Message]:
    began, awaited = time.monotonic(), roster.inbox.send(messages, roster.timeout)
    deadline, needed = roster.settings.round_deadline, roster.settings.replies_awaited(len(awaited))
    while True:
        replies = [pending.reply for pending in awaited if pending.reply]
        waited = time.monotonic() - began
        if len(replies) == len(awaited) or waited > roster.timeout:
            return replies
        if is_sound and waited > deadline and sum(map(is_sound, replies)) >= needed:
            return replies
        roster.wait()
