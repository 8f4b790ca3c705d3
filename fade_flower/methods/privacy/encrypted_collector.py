"""The server's part under encryption: it adds ciphertexts, and the key holder opens their sum."""

import json
import os
import sys
from collections.abc import Callable, Iterable
from contextlib import closing
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from flwr.app import RecordDict

from fade_flower.core.models.architecture import Architecture, Span, Tensors
from fade_flower.core.updates.lazy import loaded
from fade_flower.core.updates.sums import BadUpdate
from fade_flower.errors import FadeError
from fade_flower.federation.server.collector import Collector
from fade_flower.federation.server.protection import Folder
from fade_flower.federation.server.roster import Roster
from fade_flower.federation.wire.messages import tidy
from fade_flower.methods.privacy import ckks, key_holder
from fade_flower.methods.privacy.credentials import KEY_HOLDER_VARIABLE
from fade_flower.methods.privacy.group_collector import GroupCollector
from fade_flower.methods.privacy.key_holder import KeyHolderLink, Opening, Refused
from fade_flower.methods.privacy.protocol import Encrypt, Group, Member, with_record
from fade_flower.methods.privacy.vector import length_of


class Encrypted(NamedTuple):
    member: Member
    vectors: list[Any]


class EncryptedCollector(GroupCollector[Encrypted]):
    def __init__(self, *arguments: Any, holder: KeyHolderLink, **more: Any) -> None:
        super().__init__(*arguments, **more)
        self.holder = holder
        check_sizes(self.architecture, {job.module for job in self.jobs})

    @classmethod
    def connect(cls, roster: Roster, folder: Folder | None) -> Callable[..., Collector]:
        make, named = super().connect(roster, folder), os.environ.get(KEY_HOLDER_VARIABLE)
        if named:
            command = json.loads(named)
        elif roster.simulated:
            command = [sys.executable, "-P", "-m", key_holder.__name__]
        else:
            raise FadeError(
                "encryption: devices need a key holder on another machine. Set key-holder in the "
                "fleet's server.toml, and start the server anew."
            )
        return partial(make, holder=roster.opened.enter_context(closing(KeyHolderLink(command))))

    @cached_property
    def _context(self) -> Any:
        return ckks.public_context(self.holder.offer.encryption_key)

    def add_up(self) -> None:
        groups, offer = self.groups(), self.holder.offer
        asked = {node: Encrypt(offer=offer, members=len(own)) for own in groups for node in own}
        updates = self.train(
            {n: partial(with_record, stage="encrypt", record=own) for n, own in asked.items()}
        )
        for nodes in groups:
            survivors = [node for node in nodes if node in updates]
            if self.may_open(nodes, survivors, self.roster.least_group):
                self._open(survivors, [updates.pop(node) for node in survivors], len(nodes))

    def _open(self, nodes: list[int], updates: list[Encrypted], members: int) -> None:
        first, *others = (update.vectors for update in updates)
        opening = Opening(
            group=Group(members=[update.member for update in updates]),
            works=[self.reports[node].work for node in nodes],
            length=length_of(self.blanks(nodes[0])),
        )
        try:
            for vectors in others:
                for total, vector in zip(first, vectors, strict=True):
                    total.add_(vector)
            self.take(self.holder.open(opening, [v.serialize() for v in first]), nodes, members)
        except (Refused, ValueError, RuntimeError) as error:  # SEAL refuses a sum that is zero.
            self.give_up(nodes, f"its group's sum cannot be opened: {tidy(str(error))}")

    def update_in(self, content: RecordDict, tensors: Tensors, node: int) -> Encrypted:
        texts = [loaded(t).numpy().tobytes() for t in tensors.values() if t.dtype == torch.uint8]
        try:
            vectors = ckks.parsed(self._context, texts, length_of(self.blanks(node)))
        except ValueError as error:
            raise BadUpdate(f"its encrypted update cannot be read: {error}") from None
        return Encrypted(self.member_in(content, node), vectors)


def check_sizes(architecture: Architecture, modules: Iterable[Span]) -> None:
    for module in modules:
        layers = architecture.layers[module.start : module.stop]
        if (count := sum(layer.trainable_parameters for layer in layers)) > ckks.MOST_VALUES:
            raise FadeError(
                f"encryption: module {architecture.label(module)} trains {count:,} weights, over "
                f"the limit of {ckks.MOST_VALUES:,}. Set trainable to 'lora', choose smaller "
                "budgets, or use secure-aggregation."
            )
