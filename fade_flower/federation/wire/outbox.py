"""A reply that is too large for its device's memory waits on the disk, and is fetched in pieces.

Its arrays lie end to end, and that is cut into pieces of one size.
"""

from typing import Annotated, NamedTuple

from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict
from pydantic import BaseModel, Field

from fade_flower.federation.wire.frozen import NAME

OUTBOX, FETCH, PIECE = "outbox", "fetch", "piece"
"""The first holds the terms in a request, and the manifest in its reply."""
LEAST_PIECE, LARGEST_PIECE = 2**16, 32 * 2**20
MOST_ARRAYS, MOST_MANIFEST = 2**17, 2**24
ALIGNMENT = 64


class Terms(NamedTuple):
    piece_bytes: int
    most_bytes: int
    """The whole reply may have so many bytes."""

    @classmethod
    def of(cls, content: RecordDict) -> "Terms | None":
        """Return None for a request whose reply is to come whole."""
        record = content.config_records.get(OUTBOX)
        return cls(*(int(str(record[field])) for field in cls._fields)) if record else None


def ask_for_pieces(content: RecordDict, planned: int, most_bytes: int) -> None:
    """Ask in the message for a reply in pieces.

    Flower holds several copies of a piece, which must fit in the job's `planned` memory.
    """
    piece_bytes = min(max(planned // 4, LEAST_PIECE), LARGEST_PIECE)
    content[OUTBOX] = ConfigRecord(Terms(piece_bytes, most_bytes)._asdict())


class Manifest(BaseModel):
    sizes: dict[str, Annotated[int, Field(gt=0, lt=2**50)]] = Field(max_length=MOST_ARRAYS)
    """These are the arrays' sizes, in order, before each is padded."""
    pieces: list[Annotated[str, Field(pattern=NAME)]] = Field(min_length=1)
    """The hash and size of each."""

    @classmethod
    def of(cls, reply: RecordDict) -> "Manifest":
        """Return the manifest of a reply, or raise ValueError."""
        text = reply.config_records.get(OUTBOX, ConfigRecord()).get("json")
        return cls.model_validate_json(text[:MOST_MANIFEST] if isinstance(text, str) else "")


def padding(size: int) -> bytes:
    """Return what follows an array of this size, so that the next one's values are aligned."""
    return bytes(-size % ALIGNMENT)


def fetch_request(start: int = 0, size: int = 0) -> RecordDict:
    """Ask for these bytes. Asking for none tells the device to delete its reply."""
    return RecordDict({FETCH: ConfigRecord({"start": start, "size": size})})


def piece_reply(data: bytes) -> RecordDict:
    arrays = {PIECE: Array("uint8", (len(data),), "bytes", data)} if data else {}
    return RecordDict({PIECE: ArrayRecord(arrays)})


def piece_in(reply: RecordDict) -> bytes:
    array = reply.array_records.get(PIECE, ArrayRecord()).get(PIECE)
    return array.data if array else b""
