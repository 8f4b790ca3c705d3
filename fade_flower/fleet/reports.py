"""A device's calls to the relay: what they say, and how they prove the device's key."""

import base64
import time
from collections.abc import Mapping
from typing import Annotated

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.hashes import SHA384
from pydantic import BaseModel, Field

from fade_flower.errors import FadeError
from fade_flower.federation.census import Census
from fade_flower.federation.server.status import StatusModel
from fade_flower.fleet import certificates
from fade_flower.fleet.folders import ServerFolder

CHECK_IN, PIECE = "/device/check-in", "/device/piece"
PROOF, PURPOSE = "fade-proof", "fade-flower call"
MOST_SECONDS_APART, MOST_PACKAGES, MOST_REASON, MOST_WORD = 300, 64, 300, 64
# The server saves news within the first, and a temperature or free space within the second.
SECONDS_FOR_NEWS, SECONDS_FOR_READINGS = 2, 60

Word = Annotated[str, Field(max_length=MOST_WORD)]
Number = Annotated[int, Field(ge=0, lt=2**63)]


class Report(BaseModel):
    """A report is what a device says of itself. Fields that a later version adds are dropped."""

    version: Word
    level: Number
    packages: dict[Word, Word] = Field({}, max_length=MOST_PACKAGES)
    """The versions of those that the server has asked about. Empty for one that it lacks."""
    sequence: Number = 0
    """This is the number of the last publication that it has accepted."""
    model: Word = ""
    """The one that is in place."""
    refusal: str = Field("", max_length=MOST_REASON)
    census: Census | None = None
    memory_limit_bytes: Number | None = None
    free_disk_bytes: Number | None = None
    celsius: float | None = Field(None, gt=-100, lt=200)

    def steady(self) -> dict[str, object]:
        """Return all but the readings, which differ from one report to the next."""
        return self.model_dump(exclude={"free_disk_bytes", "celsius"})


class Answer(BaseModel):
    packages: list[Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,64}$")]] = Field(
        [], max_length=MOST_PACKAGES
    )
    publication: str = ""
    """Signed. It is left out if the device has it."""


class PieceRequest(BaseModel):
    model: str
    file: str
    number: int = Field(ge=0, lt=2**20)


class Reports(StatusModel):
    NAME = "reports.json"

    by_client: dict[int, tuple[float, Report]] = Field({})
    """Each with the server's time."""


def proof(client: int, key: certificates.Key, route: str, body: bytes) -> dict[str, str]:
    """Return the header that proves who makes this very call."""
    claim = f"{client} {int(time.time())}"
    signature = key.sign(_signed(claim, route, body), ec.ECDSA(SHA384()))
    return {PROOF: f"{claim} {base64.b64encode(signature).decode()}"}


def caller(server: ServerFolder, headers: Mapping[str, str], route: str, body: bytes) -> int | None:
    """Return the client whose key has signed this call, if the server lets that key in now."""
    try:
        client, stamp, signature = headers.get(PROOF, "").split()
        key = certificates.read_public_key(server.public_key(int(client)))
        signed = _signed(f"{client} {stamp}", route, body)
        key.verify(base64.b64decode(signature), signed, ec.ECDSA(SHA384()))
        return int(client) if abs(int(time.time()) - int(stamp)) <= MOST_SECONDS_APART else None
    except (ValueError, OSError, FadeError, InvalidSignature):
        return None


def _signed(claim: str, route: str, body: bytes) -> bytes:
    return f"{PURPOSE} {claim} {route}\n".encode() + body
