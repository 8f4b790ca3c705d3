"""What the members of a group, the server and the key holder say to each other."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, Literal, Self, TypeVar

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric.ec import SECP384R1
from flwr.app import ConfigRecord, RecordDict
from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from fade_flower.errors import FadeError
from fade_flower.federation.internals.crypto import bytes_to_public_key
from fade_flower.federation.settings.clashes import LEAST_GROUP, MOST_LEAST_GROUP
from fade_flower.federation.wire.names import client_named
from fade_flower.methods.privacy.credentials import KEY_HOLDER, Credentials

SECURE, MOST_IN_A_GROUP = "secure", 2 * MOST_LEAST_GROUP

Stage = Literal["keys", "shares", "mask", "unmask", "encrypt"]
Short = Annotated[bytes, Field(max_length=4096)]
Shorts = Annotated[list[Short], Field(max_length=MOST_IN_A_GROUP)]


def _checked_key(key: bytes) -> bytes:
    with suppress(ValueError, UnsupportedAlgorithm):
        if isinstance(getattr(bytes_to_public_key(key), "curve", None), SECP384R1):
            return key
    raise ValueError("it is no key on the curve P-384")


PublicKey = Annotated[Short, AfterValidator(_checked_key)]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_bytes="base64", val_json_bytes="base64")


class Signed(Record):
    proof: tuple[Short, Short] | None = None

    def _statement(self) -> bytes:
        return f"{type(self).__name__} {self.model_dump_json(exclude={'proof'})}".encode()

    def signed(self, credentials: Credentials | None) -> Self:
        proof = credentials.prove(self._statement()) if credentials else None
        return self.model_copy(update={"proof": proof})

    def author(self, credentials: Credentials | None) -> str:
        return credentials.author_of(self._statement(), self.proof) if credentials else ""


class Member(Signed):
    """Holds a client's keys for one round."""

    mask_key: PublicKey
    box_key: PublicKey | None = None
    """Others encrypt the shares that they send it with this key."""
    floor: int = Field(0, ge=0, le=MOST_LEAST_GROUP)
    """This is its owner's `least-group`."""


class Group(Record):
    members: list[Member] = Field(min_length=LEAST_GROUP, max_length=MOST_IN_A_GROUP)

    @property
    def floor(self) -> int:
        return max(member.floor for member in self.members)

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.model_dump_json().encode()).hexdigest()

    def check(self, credentials: Credentials | None) -> None:
        """Raise FadeError unless all are different devices of this fleet, and keep their floor."""
        clients = {client_named(member.author(credentials)) for member in self.members} - {None}
        if len(clients) < max(self.floor, len(self.members)):
            only = f"least-group is {self.floor}, but only" if self.floor else "Only"
            raise FadeError(
                f"{only} {len(clients)} of the group's {len(self.members)} members have proved "
                "that they are devices of this fleet."
            )

    @property
    def threshold(self) -> int:
        """Return how many members must stay to the end, which is also how many shares make a
        secret.

        A server may tell each member of other dropouts. To open the sum of s members it needs t
        shares of each other's key, and each of the n gives at most n - t. So s >= n (2t - n) / t.
        """
        size, hidden = len(self.members), max(1, self.floor - 1)
        choices = range(max(LEAST_GROUP, self.floor), size + 1)
        return next((t for t in choices if size * (2 * t - size) > hidden * t), size)


class Parcels(Record):
    """Holds an item for each member, in the group's order: encrypted shares, or opened ones."""

    items: Shorts


class Survivors(Record):
    places: frozenset[int]


class Offer(Signed):
    """Holds the key holder's keys, which last as long as its process."""

    encryption_key: Annotated[bytes, Field(max_length=2**20)]
    mask_key: PublicKey

    def check(self, credentials: Credentials | None) -> None:
        if self.author(credentials) != KEY_HOLDER:
            raise FadeError("encryption: the key to encrypt for is not this fleet's key holder's.")


class Encrypt(Record):
    offer: Offer
    members: int = Field(ge=LEAST_GROUP, le=MOST_IN_A_GROUP)


def terms_of(floor: int, digests: Sequence[str]) -> list[str]:
    """Return the terms that go into each member's masks.

    Under a floor, masks cancel only if all members were given the same work.
    """
    return [digest if floor else "" for digest in digests]


R = TypeVar("R", bound=Record)


def with_record(content: RecordDict, stage: Stage, record: Record) -> RecordDict:
    content[SECURE] = ConfigRecord({"stage": stage, "json": record.model_dump_json()})
    return content


def record_in(content: RecordDict, kind: type[R]) -> R:
    """Return the record in a message, or raise ValueError."""
    return kind.model_validate_json(
        str(content.config_records.get(SECURE, ConfigRecord()).get("json"))
    )
