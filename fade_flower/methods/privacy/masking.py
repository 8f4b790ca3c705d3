"""A node's answers under secure aggregation or encryption. No update leaves here in the clear."""

import hashlib
import logging
from collections.abc import Callable, Iterator

import numpy as np
import torch
from flwr.app import ConfigRecord, Context, Message, RecordDict

from fade_flower.core.models.architecture import Tensors
from fade_flower.errors import FadeError
from fade_flower.federation.node.hosting import Host
from fade_flower.federation.node.train import Upload, train
from fade_flower.federation.wire.messages import Header, TrainReply, TrainRequest, pack, read_header
from fade_flower.methods.privacy import ckks
from fade_flower.methods.privacy.credentials import Credentials
from fade_flower.methods.privacy.masks import Mask, Words, key_pair, shared_secret
from fade_flower.methods.privacy.member import Secrets
from fade_flower.methods.privacy.protocol import (
    SECURE,
    Encrypt,
    Group,
    Member,
    Parcels,
    Record,
    Stage,
    Survivors,
    record_in,
    with_record,
)
from fade_flower.methods.privacy.vector import EXTRAS, Coding

log = logging.getLogger(__name__)

Numbered = Iterator[tuple[str, torch.Tensor]]
Hide = Callable[[Iterator[Words], str], Numbered]
"""It takes the vector's blocks and the digest of the work that was given, and returns what is
sent."""


def is_secure(message: Message) -> bool:
    return SECURE in message.content


def serve_stage(
    message: Message, context: Context, host: Host, credentials: Credentials | None
) -> Message:
    stages = _Stages(message.content, context.state, host, credentials)
    by_name = {"keys": stages.keys, "shares": stages.shares, "mask": stages.mask}
    by_name |= {"unmask": stages.unmask, "encrypt": stages.encrypt}
    return Message(by_name[str(message.content[SECURE]["stage"])](), reply_to=message)


class _Stages:
    def __init__(
        self,
        content: RecordDict,
        state: RecordDict,
        host: Host,
        credentials: Credentials | None,
    ) -> None:
        self.content, self.state, self.credentials, self.host = content, state, credentials, host
        self.floor, self.is_simulated = host.least_group, bool(host.simulated_nodes)

    def keys(self) -> RecordDict:
        self._keep(secrets := Secrets.fresh(self.floor, self.credentials))
        return _answer("keys", secrets.own)

    def shares(self) -> RecordDict:
        secrets, boxes = self._kept().shared_with(record_in(self.content, Group), self.credentials)
        self._keep(secrets)
        return _answer("shares", boxes)

    def mask(self) -> RecordDict:
        secrets = self._kept().holding(record_in(self.content, Parcels))

        def masked(blocks: Iterator[Words], work: str) -> Numbered:
            self._keep(secrets)  # So that no second update gets these masks.
            return _numbered(each.view(np.int32) for each in _with(secrets.masks(work), blocks))

        return self._trained(len(secrets.held), masked)

    def unmask(self) -> RecordDict:
        secrets = self._kept()
        del self.state[SECURE]  # It answers once.
        return _answer("unmask", secrets.revealed(record_in(self.content, Survivors)))

    def encrypt(self) -> RecordDict:
        asked, (private, public) = record_in(self.content, Encrypt), key_pair()
        if not self.is_simulated:
            if not self.credentials:
                raise FadeError("encryption: it has no device.crt, which the key holder asks for.")
            asked.offer.check(self.credentials)
        own = Member(mask_key=public, floor=self.floor).signed(self.credentials)
        secret, key = shared_secret(private, asked.offer.mask_key), asked.offer.encryption_key

        def encrypted(blocks: Iterator[Words], work: str) -> Numbered:
            masked = _with([Mask(secret, ckks.mask_terms(own, work))], blocks)
            texts = ckks.encrypted(ckks.public_context(key), masked)
            return _numbered(np.frombuffer(bytearray(text), np.uint8) for text in texts)

        return with_record(self._trained(asked.members, encrypted), "encrypt", own)

    def _trained(self, members: int, hide: Hide) -> RecordDict:
        request = read_header(self.content, TrainRequest)
        if not request.settings.hidden_by or len(request.jobs) != 1:
            raise FadeError("The server does not follow the protocol of secure aggregation.")

        def hidden(reply: TrainReply, changes: Tensors) -> Upload:
            if reply.failed:
                return self._with_failure(reply, *reply.failed.values()), ()
            if reply.work:  # The group's size scales the update, so all must be told the same.
                work = hashlib.sha256(f"{reply.work} {members}".encode()).hexdigest()
                reply = reply.model_copy(update={"work": work})
            [(client, report)] = reply.trained.items()
            scales = {name: scale for name, (scale, _) in reply.factors.items()}
            extras = [getattr(report, key) for key in EXTRAS]
            blocks = Coding(request.settings, members).blocks(changes, scales, extras)
            bare = {client: report.model_copy(update=dict.fromkeys(EXTRAS, 0.0))}
            return reply.model_copy(update={"trained": bare}), hide(blocks, reply.work)

        return train(self.host, request, self.content, hidden)

    def _with_failure(self, reply: TrainReply, reason: str) -> TrainReply:
        """Return the reply of a job that has failed.

        Under a floor, only the error's kind leaves: a crafted model can make an error quote the
        data.
        """
        if not self.floor:
            return reply
        log.error("The job failed: %s", reason)
        kind = f"{reason.partition(':')[0]} (the device's log has the rest)"
        return reply.model_copy(update={"failed": dict.fromkeys(reply.failed, kind)})

    def _keep(self, secrets: Secrets) -> None:
        self.state[SECURE] = ConfigRecord({"json": secrets.model_dump_json()})

    def _kept(self) -> Secrets:
        if SECURE not in self.state:
            raise FadeError("This node has no keys for this round of secure aggregation.")
        return record_in(self.state, Secrets)


def _answer(stage: Stage, record: Record) -> RecordDict:
    return with_record(pack(Header()), stage, record)


def _with(masks: list[Mask], blocks: Iterator[Words]) -> Iterator[Words]:
    for block in blocks:
        for mask in masks:
            mask.apply(block)
        yield block


def _numbered(arrays: Iterator[np.ndarray]) -> Numbered:
    return ((str(number), torch.from_numpy(array)) for number, array in enumerate(arrays))
