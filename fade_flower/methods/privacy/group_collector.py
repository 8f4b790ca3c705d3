"""What masking and encryption share on the server: one client a node, and one sum a group."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import partial
from typing import Any, Generic, TypeVar

from flwr.app import Message, RecordDict

from fade_flower.core.models.architecture import Tensors
from fade_flower.core.updates.sums import BadUpdate, add_into
from fade_flower.errors import FadeError
from fade_flower.federation.server.collector import Collector, Outcome, note_loss
from fade_flower.federation.server.exchange import exchange
from fade_flower.federation.server.protection import Folder
from fade_flower.federation.server.replies import train_reply_for
from fade_flower.federation.server.roster import Roster
from fade_flower.federation.settings.clashes import check_nodes
from fade_flower.federation.wire.messages import ARRAYS, TrainReply, read_tensors, tidy
from fade_flower.methods.privacy.grouping import group_of, regrouped
from fade_flower.methods.privacy.masks import Words
from fade_flower.methods.privacy.opened_sums import OpenedSums
from fade_flower.methods.privacy.protocol import MOST_IN_A_GROUP, Member, R, record_in
from fade_flower.methods.privacy.vector import PAST_RANGE, Coding

T = TypeVar("T")
U = TypeVar("U")
REPEATED = "this round has opened a sum before, and the difference could give an update away"


class GroupCollector(Collector, ABC, Generic[U]):
    """Collects one hidden sum for each group. `U` is one client's hidden update."""

    def __init__(self, *arguments: Any, opened: OpenedSums) -> None:
        super().__init__(*arguments)
        self.opened, self.job_at = opened, {node: job for node, [job] in self.bundles.items()}
        self.outcome = Outcome(self.jobs, {job.client for job in self.devices.values()})
        self.reports: dict[int, TrainReply] = {}

    @classmethod
    def connect(cls, roster: Roster, folder: Folder | None) -> Callable[..., Collector]:
        if roster.simulated:
            check_nodes(roster.settings, len(roster.simulated))
        else:
            roster.quorum = roster.settings.hidden_by, roster.least_group
        return partial(cls, opened=OpenedSums(folder.opened if folder else None))

    arrange = staticmethod(regrouped)

    def messages(self) -> list[Message]:
        """Return no messages, since `collect` makes the exchanges."""
        return []

    def collect(self, replies: Iterable[Message]) -> Outcome:
        self.add_up()
        return self.outcome

    @abstractmethod
    def add_up(self) -> None: ...

    @abstractmethod
    def update_in(self, content: RecordDict, tensors: Tensors, node: int) -> U:
        """Return a reply's update, or raise BadUpdate unless it is of the right form and size."""

    def groups(self) -> list[list[int]]:
        """Return the nodes of each group.

        One that is too small sits the round out, and a large one is split.
        """
        by_module, least = defaultdict[Hashable, list[int]](list), self.roster.least_group
        for node, job in sorted(self.job_at.items(), key=lambda pair: pair[1].client):
            if job.client not in self.outcome.failed:
                by_module[group_of(job)].append(node)
        groups = []
        for nodes in by_module.values():
            if len(nodes) < least:
                self.give_up(nodes, f"its group has under {least} clients")
            else:
                count = math.ceil(len(nodes) / MOST_IN_A_GROUP)
                groups += [nodes[at::count] for at in range(count)]
        return groups

    def give_up(self, nodes: Iterable[int], reason: str) -> None:
        for node in nodes:
            self.outcome.failed.setdefault(self.job_at[node].client, reason)

    def ask(
        self, messages: list[Message], read: Callable[[int, Message | None], T]
    ) -> dict[int, T]:
        """Send the messages, and return what the nodes answer.

        One for which `read` raises BadUpdate has dropped out.
        """
        replies, answers = self.replies_to(messages), {}
        for node in (message.metadata.dst_node_id for message in messages):
            reply = replies.pop(node, None)
            try:
                answers[node] = read(node, reply)
            except BadUpdate as error:
                note_loss(self.outcome, {self.job_at[node].client}, reply, tidy(str(error)))
        return answers

    def replies_to(self, messages: list[Message]) -> dict[int, Message]:
        replies = exchange(self.roster, messages, Message.has_content)
        return {reply.metadata.src_node_id: reply for reply in replies}

    def train(self, extended: Mapping[int, Callable[[RecordDict], object]]) -> dict[int, U]:
        """Have the nodes train, and return their hidden updates.

        Each node's function adds to its message.
        """
        messages = self._messages(extended, labels={}, held=set())
        for message in messages:
            extended[message.metadata.dst_node_id](message.content)
        return self.ask(messages, self._checked)

    def _checked(self, node: int, reply: Message | None) -> U:
        job = self.job_at[node]
        report = train_reply_for([job], reply)
        assert reply
        for reason in report.failed.values():
            if reason.startswith(PAST_RANGE):
                raise FadeError(f"{reason}. Raise that setting and resume, or lower learning-rate.")
            self.outcome.out_of_memory |= report.out_of_memory & {job.client}
            raise BadUpdate(reason)
        names = map(job.returned_as, self.blanks(node))
        if not all(0 < report.factors.get(name, (0, 0))[1] < 2**53 for name in names):
            raise BadUpdate("it has a weight that is not a positive count")
        update = self.update_in(reply.content, read_tensors(reply.content, ARRAYS), node)
        self.roster.paths |= report.paths
        self.reports[node] = report
        return update

    def member_in(self, content: RecordDict, node: int) -> Member:
        member = checked_record(content, Member)
        if member.floor != self.roster.nodes[node].least_group:
            raise BadUpdate("its least-group has changed")
        if member.proof is None and any(each.least_group for each in self.roster.nodes.values()):
            raise BadUpdate("it has no device.crt, which the devices with a least-group ask for")
        return member

    def blanks(self, node: int) -> Tensors:
        return self.job_at[node].uploads(self.architecture, self.settings.norm_sharing)

    def may_open(self, group: list[int], survivors: list[int], needed: int) -> bool:
        if len(survivors) < needed:
            self.give_up(
                group, f"fewer than {needed} of its group's {len(group)} clients were left"
            )
        elif not self.opened.admit([self.job_at[node] for node in survivors]):
            self.give_up(group, REPEATED)
            self.outcome.may_be_empty = True
        else:
            return True
        return False

    def take(self, total: Words, survivors: list[int], members: int) -> None:
        """Add to the outcome the opened sum of a group that began with so many members."""
        first, blanks = self.job_at[survivors[0]], self.blanks(survivors[0])
        weights = {
            name: sum(self.reports[node].factors[first.returned_as(name)][1] for node in survivors)
            for name in blanks
        }
        try:
            sums, extras = Coding(self.settings, members).opened(total, blanks, weights)
        except BadUpdate as error:
            self.give_up(survivors, str(error))
            return
        add_into(self.outcome.sums[first.group], sums)
        loss, unclipped = (each / len(survivors) for each in extras)
        means = {"loss": loss, "unclipped": min(1, max(0, unclipped))}
        for node in survivors:
            client = self.job_at[node].client
            self.outcome.trained[client] = (
                self.reports[node].trained[client].model_copy(update=means)
            )


def checked_record(content: RecordDict, kind: type[R]) -> R:
    try:
        return record_in(content, kind)
    except ValueError:
        raise BadUpdate("it did not follow the protocol") from None
