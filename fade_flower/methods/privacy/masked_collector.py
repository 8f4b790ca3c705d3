"""The server's part in secure aggregation. All groups go through its four exchanges together."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial

import numpy as np
import torch
from flwr.app import Message, MessageType, RecordDict

from fade_flower.core.models.architecture import Tensors
from fade_flower.core.updates.lazy import loaded
from fade_flower.core.updates.sums import BadUpdate
from fade_flower.federation.internals.crypto import combine_shares
from fade_flower.federation.wire.messages import Header, read_reply
from fade_flower.methods.privacy.group_collector import GroupCollector, checked_record
from fade_flower.methods.privacy.masks import Mask, Words, shared_secret
from fade_flower.methods.privacy.protocol import (
    Group,
    Member,
    Parcels,
    Record,
    Stage,
    Survivors,
    terms_of,
    with_record,
)
from fade_flower.methods.privacy.vector import length_of

Groups = dict[tuple[int, ...], Group]
"""The groups are keyed by their nodes."""


class MaskedCollector(GroupCollector[Tensors]):
    def add_up(self) -> None:
        groups, boxes = self._share_keys()
        passed_on = {
            node: Parcels(items=[boxes[sender].items[place] for sender in nodes])
            for nodes in groups
            for place, node in enumerate(nodes)
        }
        updates = self.train(
            {n: partial(with_record, stage="mask", record=own) for n, own in passed_on.items()}
        )
        survivors = {nodes: [node for node in nodes if node in updates] for nodes in groups}
        groups = {
            nodes: group
            for nodes, group in groups.items()
            if self.may_open([*nodes], survivors[nodes], group.threshold)
        }
        asked = {
            node: Survivors(places=frozenset(map(nodes.index, survivors[nodes])))
            for nodes in groups
            for node in survivors[nodes]
        }
        # One that drops out only now still counts, if enough of the others answer.
        replies = self.replies_to(self._stage("unmask", asked))
        for nodes, group in groups.items():
            try:
                total = self._unmasked(nodes, group, updates, replies)
            except BadUpdate as error:
                self.give_up(nodes, str(error))
            else:
                self.take(total, survivors[nodes], len(nodes))

    def _share_keys(self) -> tuple[Groups, dict[int, Parcels]]:
        """Have the groups exchange their keys and shares.

        All members mask against all others. So if one leaves before that, they begin again.
        """
        while nodes := [node for group in self.groups() for node in group]:
            members = self.ask(self._stage("keys", dict.fromkeys(nodes, Record())), self._member)
            groups = {(*own,): Group(members=[members[n] for n in own]) for own in self.groups()}
            asked = {node: group for own, group in groups.items() for node in own}
            boxes = self.ask(
                self._stage("shares", asked),
                lambda node, reply, asked=asked: _parcels(reply, asked[node]),  # type: ignore[misc]
            )
            if len(boxes) == len(asked):
                return groups, boxes
        return {}, {}

    def _stage(self, stage: Stage, records: Mapping[int, Record]) -> list[Message]:
        def message(node: int, record: Record) -> Message:
            content, number = (
                with_record(RecordDict(), stage, record),
                self.job_at[node].server_round,
            )
            return Message(content, node, MessageType.TRAIN, group_id=str(number))

        return [message(node, record) for node, record in records.items()]

    def _member(self, node: int, reply: Message | None) -> Member:
        if (member := self.member_in(_content(reply), node)).box_key is None:
            raise BadUpdate("it did not follow the protocol")
        return member

    def update_in(self, content: RecordDict, tensors: Tensors, node: int) -> Tensors:
        is_flat = all(each.dtype == torch.int32 and each.ndim == 1 for each in tensors.values())
        if not is_flat or sum(map(len, tensors.values())) != length_of(self.blanks(node)):
            raise BadUpdate("its masked update has the wrong size")
        return tensors

    def _unmasked(
        self,
        nodes: tuple[int, ...],
        group: Group,
        updates: dict[int, Tensors],
        replies: Mapping[int, Message],
    ) -> Words:
        """Return a group's sum without its masks, and take the group's updates out of `updates`."""
        shares = []
        for node in nodes:
            with suppress(BadUpdate):
                shares.append(_parcels(replies.get(node), group).items)
        if len(shares) < (needed := group.threshold):
            raise BadUpdate(f"fewer than {needed} of its group's {len(nodes)} clients were left")
        stayed = [place for place, node in enumerate(nodes) if node in updates]
        works = terms_of(group.floor, [self.reports[nodes[place]].work for place in stayed])
        masks = []
        try:
            for place, own in enumerate(zip(*shares[:needed], strict=True)):
                secret = combine_shares([*own])
                if place in stayed:
                    masks.append(Mask(secret, subtracts=True))
                    continue
                # What each survivor shared with this one has not cancelled.
                for other, terms in zip(stayed, works, strict=True):
                    seed = shared_secret(secret, group.members[other].mask_key)
                    masks.append(Mask(seed, terms, subtracts=other < place))
        except (ValueError, IndexError, TypeError):
            raise BadUpdate("a member of its group sent wrong shares") from None
        total = np.zeros(length_of(self.blanks(nodes[0])), np.uint32)
        for place in stayed:
            start = 0
            for block in updates.pop(nodes[place]).values():
                total[start : start + len(block)] += loaded(block).numpy().view(np.uint32)
                start += len(block)
        for mask in masks:
            mask.apply(total)
        return total


def _content(reply: Message | None) -> RecordDict:
    read_reply(reply, Header)
    assert reply
    return reply.content


def _parcels(reply: Message | None, group: Group) -> Parcels:
    parcels = checked_record(_content(reply), Parcels)
    if len(parcels.items) != len(group.members):
        raise BadUpdate("it did not follow the protocol")
    return parcels
