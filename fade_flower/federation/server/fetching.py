"""Fetching a reply from its device's outbox. It counts whole, or not at all.

Each piece is checked by its hash, and asked for at most `MOST_TRIES` times. An encrypted update is
not made in pieces.
"""

from flwr.app import Error, Message

from fade_flower.core.updates.sums import BadUpdate
from fade_flower.federation.server.spool import Spool
from fade_flower.federation.wire.error_codes import ErrorCode
from fade_flower.federation.wire.frozen import name_of, size_in
from fade_flower.federation.wire.messages import tidy
from fade_flower.federation.wire.outbox import (
    OUTBOX,
    Manifest,
    Terms,
    fetch_request,
    padding,
    piece_in,
)

MOST_TRIES = 3


class Fetch:
    def __init__(self, request: Message, terms: Terms, reply: Message) -> None:
        self._request, self._reply, self._terms = request, reply, terms
        self._place = self._tries = 0
        self.result: Message | None = None
        """The whole reply, or an error in its place."""
        try:
            self._manifest, self._spool = _checked(reply, terms), Spool()
        except BadUpdate as error:
            self.result = Message(Error(ErrorCode.UNKNOWN, str(error)), reply_to=request)

    def message(self) -> Message:
        """Ask for the next piece or, once there is a result, for the outbox to be emptied."""
        content, sent = fetch_request(), self._request.metadata
        if self.result is None:
            size = size_in(self._manifest.pieces[self._place])
            content = fetch_request(self._place * self._terms.piece_bytes, size)
        return Message(content, sent.dst_node_id, sent.message_type, group_id=sent.group_id)

    def take(self, answer: Message | None) -> None:
        """Keep the piece that was asked for, if that is what the answer holds."""
        data = piece_in(answer.content) if answer and answer.has_content() else b""
        pieces = self._manifest.pieces
        if name_of(data) == pieces[self._place]:
            self._spool.write(data)
            self._place, self._tries = self._place + 1, 0
        elif (tries := self._tries + 1) < MOST_TRIES:
            self._tries = tries
        else:
            why = "it is not what the device had announced" if answer else "no reply in time"
            self.give_up(tidy(answer.error.reason or "") if answer and answer.has_error() else why)
        if self._place == len(pieces):
            del self._reply.content[OUTBOX]
            self._spool.hand_to(self._reply.content, self._manifest.sizes)
            self.result = self._reply

    def give_up(self, why: str) -> None:
        if self.result is None:
            self._spool.close()
            place = f"piece {self._place + 1} of {len(self._manifest.pieces)}"
            error = Error(ErrorCode.REPLY_MESSAGE_UNAVAILABLE, f"its reply lacks {place}: {why}")
            self.result = Message(error, reply_to=self._request)


def _checked(reply: Message, terms: Terms) -> Manifest:
    try:
        manifest = Manifest.of(reply.content)
    except ValueError:
        raise BadUpdate("its list of pieces cannot be read") from None
    total = sum(size + len(padding(size)) for size in manifest.sizes.values())
    if total > terms.most_bytes:
        raise BadUpdate(
            f"its reply has {total:,} bytes, over the limit of {terms.most_bytes:,} for its job"
        )
    sizes = [min(terms.piece_bytes, total - at) for at in range(0, total, terms.piece_bytes)]
    if list(map(size_in, manifest.pieces)) != sizes:
        raise BadUpdate("its pieces do not add up to its arrays")
    return manifest
