"""A client's part in secure aggregation (Bonawitz et al., 2017): its keys, shares and masks.

It adds a mask of its own, and one that it shares with each other member, which cancel in the sum.
The others hold shares of both secrets, and hand over one of the two, never both.
"""

import os
from typing import Self

from fade_flower.errors import FadeError
from fade_flower.federation.internals.crypto import create_shares, decrypt, encrypt
from fade_flower.methods.privacy.credentials import Credentials
from fade_flower.methods.privacy.masks import SEED_BYTES, Mask, key_pair, shared_secret
from fade_flower.methods.privacy.protocol import Group, Member, Parcels, Record, Survivors, terms_of


class Shares(Record):
    """Holds the shares of one member's two secrets, for another member."""

    group: str
    sender: int
    seed: bytes
    mask_key: bytes


class Secrets(Record):
    """Holds what a client keeps between the four messages of a round."""

    own: Member
    mask_key: bytes
    box_key: bytes
    seed: bytes
    group: Group | None = None
    held: tuple[Shares, ...] = ()
    """From the third message on, these are the shares that each member has sent it."""

    @classmethod
    def fresh(cls, floor: int, credentials: Credentials | None) -> Self:
        (mask_key, public_mask_key), (box_key, public_box_key) = key_pair(), key_pair()
        own = Member(mask_key=public_mask_key, box_key=public_box_key, floor=floor)
        seed = os.urandom(SEED_BYTES)
        return cls(own=own.signed(credentials), mask_key=mask_key, box_key=box_key, seed=seed)

    def shared_with(self, group: Group, credentials: Credentials | None) -> tuple[Self, Parcels]:
        _require(self.group is None and group.members.count(self.own) == 1)
        if self.own.floor:
            group.check(credentials)
        place, size = group.members.index(self.own), len(group.members)
        split = (create_shares(each, group.threshold, size) for each in (self.seed, self.mask_key))
        shares = [
            Shares(group=group.digest, sender=place, seed=seed, mask_key=mask_key)
            for seed, mask_key in zip(*split, strict=True)
        ]
        boxes = [
            encrypt(self._box_secret(member), own.model_dump_json().encode())
            for member, own in zip(group.members, shares, strict=True)
        ]
        return self.model_copy(update={"group": group}), Parcels(items=boxes)

    def holding(self, boxes: Parcels) -> Self:
        """Return these secrets with the shares that the others have sent.

        Each other member must have seen the same group.
        """
        _require(self.group is not None and not self.held)
        assert self.group
        held = [
            Shares.model_validate_json(decrypt(self._box_secret(member), box))
            for member, box in zip(self.group.members, boxes.items, strict=True)
        ]
        digest = self.group.digest
        _require(all((each.group, each.sender) == (digest, at) for at, each in enumerate(held)))
        return self.model_copy(update={"held": tuple(held)})

    def masks(self, work: str) -> list[Mask]:
        assert self.group
        members, [terms] = self.group.members, terms_of(self.group.floor, [work])
        place = members.index(self.own)
        return [Mask(self.seed)] + [
            Mask(shared_secret(self.mask_key, other.mask_key), terms, subtracts=at < place)
            for at, other in enumerate(members)
            if at != place
        ]

    def revealed(self, survivors: Survivors) -> Parcels:
        _require(bool(self.held))
        assert self.group
        places = survivors.places.intersection(range(len(self.held)))
        _require(len(places) >= self.group.threshold)
        _require(self.group.members.index(self.own) in places)
        return Parcels(items=[s.seed if s.sender in places else s.mask_key for s in self.held])

    def _box_secret(self, other: Member) -> bytes:
        return shared_secret(self.box_key, other.box_key or b"")


def _require(holds: bool) -> None:
    if not holds:
        raise FadeError("The server does not follow the protocol of secure aggregation.")
