"""The key holder: a process of its own, which opens sums and never sees a single update.

Nothing in a ciphertext shows how many were added. So each client also masks its update with a
secret that it shares with the key holder, who takes off the masks of a whole group at once, and
of each client only once. Anything but that group's sum comes out as noise.

It talks on its standard input and output, so that ssh can reach it on another machine.
"""

import hashlib
import math
import os
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection

import numpy as np
from pydantic import Field

from fade_flower.errors import FadeError
from fade_flower.methods.privacy import ckks
from fade_flower.methods.privacy.credentials import Credentials
from fade_flower.methods.privacy.masks import Mask, Words, key_pair, shared_secret
from fade_flower.methods.privacy.protocol import Group, Offer, Record

MOST_RECORD_BYTES = 2**21


class Opening(Record):
    """Asks the key holder to open a sum, whose ciphertexts follow it."""

    group: Group
    works: list[str]
    """The digest of the work that each member was given."""
    length: int = Field(ge=1, le=2 * ckks.MOST_VALUES)


class Refused(Exception):
    """This is raised when the key holder refuses to open a sum."""


class KeyHolder:
    """Opens a sum only for three or more of its fleet's devices, each of which has signed."""

    def __init__(self, credentials: Credentials | None) -> None:
        self.credentials, self._opened = credentials, set[bytes]()
        (self._context, key), (self._mask_key, public) = ckks.new_context(), key_pair()
        self.offer = Offer(encryption_key=key, mask_key=public).signed(credentials)

    def open(self, asked: Opening, texts: list[bytes]) -> Words:
        """Return the opened sum of a group, or raise FadeError or ValueError."""
        group = asked.group
        # Under masking, a dropout's key is handed to the server, which could then pose as it.
        if any(member.box_key for member in group.members):
            raise FadeError("A member's keys were made for masking, and not for encryption.")
        self.check_members(group)
        if group.floor and len(set(asked.works)) > 1:
            raise FadeError("The group's members were not given the same work.")
        secrets = [shared_secret(self._mask_key, member.mask_key) for member in group.members]
        marks = {hashlib.sha256(secret).digest() for secret in secrets}
        if len(marks) < len(secrets) or marks & self._opened:
            raise FadeError("An update counts twice, or has been in a sum before.")
        self._opened |= marks
        total = ckks.decrypted(ckks.parsed(self._context, texts, asked.length))
        for secret, member, work in zip(secrets, group.members, asked.works, strict=True):
            Mask(secret, ckks.mask_terms(member, work), subtracts=True).apply(total)
        return total

    def check_members(self, group: Group) -> None:
        """Check that the fleet's authority knows each member.

        The server knows the mask of a member that it has made up, and could take that off.
        """
        group.check(self.credentials)


class SimulatedKeyHolder(KeyHolder):
    """Serves simulated nodes, which have no certificates. No device encrypts for it."""

    def check_members(self, group: Group) -> None:
        pass


def serve(holder: KeyHolder) -> None:
    """Answer until the input ends. The holder's keys end with it."""
    asking, answers = Connection(os.dup(0), writable=False), Connection(os.dup(1), readable=False)
    answers.send_bytes(holder.offer.model_dump_json().encode())
    with suppress(EOFError, OSError, KeyboardInterrupt):
        while True:
            asked = Opening.model_validate_json(asking.recv_bytes(MOST_RECORD_BYTES))
            count = math.ceil(asked.length / ckks.SLOTS)
            texts = [asking.recv_bytes(ckks.MOST_CIPHERTEXT_BYTES) for _ in range(count)]
            try:
                refusal, total = "", holder.open(asked, texts).astype("<u4").tobytes()
            except (FadeError, ValueError) as error:
                refusal, total = str(error), b""
            answers.send_bytes(refusal.encode())
            answers.send_bytes(total)


class KeyHolderLink:
    """Starts the key holder, and talks to it for the server."""

    def __init__(self, command: Sequence[str]) -> None:
        self._command, pipe = command, subprocess.PIPE
        with self._talking():
            self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe)
            assert self._process.stdin
            assert self._process.stdout
            with self._process.stdin as asking, self._process.stdout as answers:
                self._asking = Connection(os.dup(asking.fileno()), readable=False)
                self._answers = Connection(os.dup(answers.fileno()), writable=False)
            self.offer = Offer.model_validate_json(self._answers.recv_bytes(MOST_RECORD_BYTES))

    def open(self, asked: Opening, texts: list[bytes]) -> Words:
        with self._talking():
            for frame in (asked.model_dump_json().encode(), *texts):
                self._asking.send_bytes(frame)
            refusal = self._answers.recv_bytes(MOST_RECORD_BYTES).decode()
            total = np.frombuffer(self._answers.recv_bytes(4 * asked.length), "<u4").copy()
        if refusal:
            raise Refused(refusal)
        return total

    def close(self) -> None:
        self._asking.close()
        self._answers.close()
        self._process.wait()

    @contextmanager
    def _talking(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, OSError, ValueError):
            raise FadeError(
                f"The key holder does not answer. Try its command: {' '.join(self._command)}"
            ) from None


if __name__ == "__main__":
    serve(SimulatedKeyHolder(None))
