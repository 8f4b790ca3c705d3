"""A round's jobs under secure aggregation: one client a node, and one sum for each group."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence

import torch
from flwr.app import Array, ConfigRecord, Message
from flwr.common.secure_aggregation.secaggplus_constants import RECORD_KEY_CONFIGS, Key

from fade_flower.errors import FadeError
from fade_flower.models.architecture import Tensors
from fade_flower.privacy.grouping import group_of, regrouped
from fade_flower.privacy.masking import EXTRAS, PAST_RANGE, as_fit_result, unit_of
from fade_flower.privacy.workflow import LEAST_GROUP, GroupWorkflow, workflows
from fade_flower.server.collector import Collector, Outcome, note_loss
from fade_flower.server.exchange import exchange
from fade_flower.server.replies import SPARE_BYTES, train_reply_for
from fade_flower.server.roster import Roster
from fade_flower.settings.clashes import check_nodes
from fade_flower.training.job import Job
from fade_flower.updates.sums import BadUpdate, Sum, add_into
from fade_flower.wire.arrays import decode
from fade_flower.wire.messages import TrainReply, read_reply, tidy

Replies = dict[int, Message]


class MaskedCollector(Collector):
    @classmethod
    def check(cls, roster: Roster) -> None:
        if roster.simulated:
            check_nodes(roster.settings, len(roster.simulated))
        else:
            roster.quorum = "secure-aggregation", LEAST_GROUP

    arrange = staticmethod(regrouped)

    def messages(self) -> list[Message]:
        """None: the protocol takes four exchanges, which `collect` makes."""
        return []

    def collect(self, replies: Iterable[Message]) -> Outcome:
        outcome = Outcome(self.jobs, {job.client for job in self.devices.values()})
        self._cause = ""
        self._job_at = {node: job for node, [job] in self.bundles.items()}
        while groups := self._groups(outcome):
            with workflows(groups, self.jobs[0].server_round, self.settings.secure_range) as begun:
                # Flower cannot unmask a sum if a node left before it had shared its keys.
                if self._all_answer(begun, outcome) and self._all_answer(begun, outcome):
                    self._add_up(begun, outcome)
                    break
        return outcome

    def _groups(self, outcome: Outcome) -> list[list[int]]:
        """The nodes of each. One that is too small sits the round out."""
        groups = defaultdict[Hashable, list[int]](list)
        for node, job in self._job_at.items():
            if job.client not in outcome.failed:
                groups[group_of(job)].append(node)
        for node in (n for nodes in groups.values() if len(nodes) < LEAST_GROUP for n in nodes):
            outcome.failed[self._job_at[node].client] = f"its group has under {LEAST_GROUP} clients"
        return [nodes for nodes in groups.values() if len(nodes) >= LEAST_GROUP]

    def _next_messages(self, begun: Sequence[GroupWorkflow]) -> list[Message]:
        """If one group has halted, no other is unmasked: a repeat could be told from its sum."""
        messages = []
        for workflow in begun:
            if not (own := workflow.next_messages()) and workflow.mean is None:
                job = self._job_at[workflow.nodes[0]]
                raise FadeError(
                    f"secure-aggregation halted in round {job.server_round}, for module "
                    f"{self.architecture.label(job.module)}: {workflow.reason}.{self._cause}"
                )
            messages += own
        return messages

    def _exchange(self, messages: list[Message]) -> Replies:
        replies = exchange(self.roster, messages, Message.has_content)
        return {reply.metadata.src_node_id: reply for reply in replies}

    def _answer(self, begun: Sequence[GroupWorkflow], replies: Replies) -> None:
        for workflow in begun:
            sound = (replies[node] for node in workflow.nodes if node in replies)
            workflow.answer(reply for reply in sound if _is_of_protocol(reply))

    def _all_answer(self, begun: Sequence[GroupWorkflow], outcome: Outcome) -> bool:
        replies = self._exchange(self._next_messages(begun))
        nodes = (node for workflow in begun for node in workflow.nodes)
        if absent := [node for node in nodes if not _is_of_protocol(replies.get(node))]:
            for node in absent:
                try:
                    read_reply(replies.get(node), TrainReply)
                    raise BadUpdate("it did not follow the protocol")
                except BadUpdate as error:
                    self._lose(node, replies, error, outcome)
        else:
            self._answer(begun, replies)
        return not absent

    def _lose(self, node: int, replies: Replies, error: BadUpdate, outcome: Outcome) -> None:
        client, reason = self._job_at[node].client, tidy(str(error))
        note_loss(outcome, {client}, replies.pop(node, None), reason)
        self._cause = f" One was lost so: {reason}"

    def _add_up(self, begun: Sequence[GroupWorkflow], outcome: Outcome) -> None:
        """The last two exchanges: masked updates, then the shares that unmask each sum."""
        asked = {message.metadata.dst_node_id: message for message in self._next_messages(begun)}
        for order in self._messages(asked, labels={}, held=set()):
            asked[order.metadata.dst_node_id].content.update(order.content)
        replies, train_replies = self._exchange(list(asked.values())), {}
        for node in asked:
            try:
                train_replies[node] = self._checked(self._job_at[node], replies.get(node), outcome)
            except BadUpdate as error:
                self._lose(node, replies, error, outcome)
        self._answer(begun, replies)
        self._answer(begun, self._exchange(self._next_messages(begun)))
        self._next_messages(begun)
        for workflow in begun:
            assert workflow.mean is not None
            own = {
                self._job_at[node]: train_replies[node]
                for node in workflow.nodes
                if node in train_replies
            }
            self._unpack(workflow.mean, own, outcome)

    def _blanks(self, job: Job) -> Tensors:
        return dict(sorted(job.uploads(self.architecture, self.settings.norm_sharing).items()))

    def _checked(self, job: Job, reply: Message | None, outcome: Outcome) -> TrainReply:
        """Raises BadUpdate unless it holds a masked vector of the right size."""
        train_reply, blanks = train_reply_for([job], reply), self._blanks(job)
        assert reply
        for reason in train_reply.failed.values():
            if reason.startswith(PAST_RANGE):
                raise FadeError(f"{reason}. Raise that setting and resume, or lower learning-rate.")
            outcome.out_of_memory |= train_reply.out_of_memory & {job.client}
            raise BadUpdate(reason)
        if not all(
            0 < train_reply.factors.get(job.returned_as(n), (0, 0))[1] < 2**53 for n in blanks
        ):
            raise BadUpdate("it has a weight that is not a positive count")
        record = reply.content.config_records.get(RECORD_KEY_CONFIGS, ConfigRecord())
        size = sum(blank.numel() for blank in blanks.values()) + len(EXTRAS)
        masked = record.get(Key.MASKED_PARAMETERS)
        if not (isinstance(masked, list) and list(map(_length, masked)) == [1, size]):
            raise BadUpdate("its masked update has the wrong size")
        reply.content = as_fit_result()
        reply.content[RECORD_KEY_CONFIGS] = record
        self.roster.paths |= train_reply.paths
        return train_reply

    def _unpack(
        self, mean: torch.Tensor, train_replies: Mapping[Job, TrainReply], outcome: Outcome
    ) -> None:
        first, sums = next(iter(train_replies)), {}
        blanks = self._blanks(first)
        *chunks, extras = torch.split(mean, [*(b.numel() for b in blanks.values()), len(EXTRAS)])
        for (name, blank), chunk in zip(blanks.items(), chunks, strict=True):
            weight = sum(
                each.factors[first.returned_as(name)][1] for each in train_replies.values()
            )
            scale = len(train_replies) * unit_of(self.settings, blank)
            sums[name] = Sum(chunk.view(blank.shape), scale, weight)
        # Masks that do not cancel leave values from all over the modulus.
        if not mean.abs().max() <= 1.001 * self.settings.secure_range:
            raise FadeError(
                f"secure-aggregation: in round {first.server_round}, the sum for module "
                f"{self.architecture.label(first.module)} is out of range. A node sent it wrong."
            )
        add_into(outcome.sums[first.group], sums)
        loss, unclipped = extras.tolist()
        means = {"loss": loss, "unclipped": min(1, max(0, unclipped))}
        for job, train_reply in train_replies.items():
            outcome.trained[job.client] = train_reply.trained[job.client].model_copy(update=means)


def _is_of_protocol(reply: Message | None) -> bool:
    return bool(reply and reply.has_content() and RECORD_KEY_CONFIGS in reply.content)


def _length(data: object) -> int | None:
    """Of a vector of 64-bit integers. Flower would believe any size that its header claims."""
    if not isinstance(data, bytes):
        return None
    vector = decode({"its masked update": Array("", (), "", data)}).popitem()[1]
    is_sound = vector.dtype == torch.int64 and vector.ndim == 1
    return len(vector) if is_sound and len(data) < vector.nbytes + SPARE_BYTES else None
