"""One round's jobs on their way: a message to each node, and a check of all that comes back."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from flwr.app import Array, ArrayRecord, Message, MessageType

from fade_flower.errors import FadeError
from fade_flower.federation.messages import (
    ARRAYS,
    Order,
    Receipt,
    Report,
    StorePlace,
    decode,
    pack,
    read_reply,
    tidy,
)
from fade_flower.federation.roster import Roster
from fade_flower.federation.sums import BadUpdate, Sum, Sums, add_into, check_sums
from fade_flower.models.architecture import Architecture, names_of
from fade_flower.training.job import Job

SECONDS_OF_TRANSPORT = 120


def round_timeout(roster: Roster) -> float:
    """Simulated nodes may all share one process, and so train their clients one after another."""
    in_a_row = roster.settings.clients_per_round if roster.simulated else 1
    return in_a_row * roster.settings.client_timeout + SECONDS_OF_TRANSPORT


@dataclass
class Outcome:
    jobs: Sequence[Job]
    sums: defaultdict[str, Sums] = field(default_factory=lambda: defaultdict(dict))
    """By the jobs' group."""
    trained: dict[int, Report] = field(default_factory=dict)
    failed: dict[int, str] = field(default_factory=dict)

    @property
    def done(self) -> list[tuple[Job, Report]]:
        return [(job, self.trained[job.client]) for job in self.jobs if job.client in self.trained]


class Dispatch:
    def __init__(
        self,
        jobs: Sequence[Job],
        arrays: Mapping[str, Array],
        architecture: Architecture,
        roster: Roster,
        store: StorePlace | None = None,
    ) -> None:
        self.store = store
        self.jobs, self.arrays, self.architecture, self.roster = jobs, arrays, architecture, roster
        devices = roster.devices
        self.bundles = {devices[job.client]: [job] for job in jobs if job.client in devices}
        self.bundles |= _deal([job for job in jobs if job.client not in devices], roster.simulated)

    def messages(self) -> list[Message]:
        return [self._message(node, jobs) for node, jobs in self.bundles.items()]

    def _message(self, node: int, jobs: list[Job]) -> Message:
        architecture = self.architecture
        trained = {
            job.sent_as(n) for job in jobs for n in names_of(job.trained_parts(architecture))
        }
        frozen = {job.sent_as(n) for job in jobs for n in names_of(job.prefix_parts(architecture))}
        content = pack(
            Order(
                settings=self.roster.settings, spec=architecture.spec, jobs=jobs, store=self.store
            ),
            prefix={name: self.arrays[name] for name in sorted(frozen - trained)},
            arrays={name: self.arrays[name] for name in sorted(trained)},
        )
        return Message(content, node, MessageType.TRAIN, group_id=str(jobs[0].server_round))

    def run(self) -> Outcome:
        timeout = round_timeout(self.roster)
        return self.collect(self.roster.grid.send_and_receive(self.messages(), timeout=timeout))

    def collect(self, replies: Iterable[Message]) -> Outcome:
        """Merge the sound replies. The clients of a lost simulated node run again on the others."""
        outcome = Outcome(self.jobs)
        lost = self._merge(replies, outcome)
        simulated = self.roster.simulated
        orphans = [job for node in simulated if node in lost for job in self.bundles[node]]
        if orphans and (spare := [node for node in simulated if node not in lost]):
            self.bundles = _deal(orphans, spare)
            again = self.roster.grid.send_and_receive(
                self.messages(), timeout=round_timeout(self.roster)
            )
            if lost := self._merge(again, outcome):
                # Going on would save a round that a dying simulation has cut short.
                raise FadeError(f"The simulation's nodes keep failing: {min(lost.values())}")
        return outcome

    def _merge(self, replies: Iterable[Message], outcome: Outcome) -> dict[int, str]:
        """Return the nodes without a sound reply, and why. A fixed order keeps the sums exact."""
        by_node = {reply.metadata.src_node_id: reply for reply in replies}
        lost = {}
        for node, jobs in self.bundles.items():
            try:
                receipt, sums = self._open(by_node.get(node), jobs)
            except BadUpdate as error:
                lost[node] = tidy(str(error))
                outcome.failed |= {job.client: lost[node] for job in jobs}
                continue
            for group, part in sums.items():
                add_into(outcome.sums[group], part)
            outcome.trained |= receipt.trained
            outcome.failed |= receipt.failed
            for client in receipt.trained:
                outcome.failed.pop(client, None)
        return lost

    def _open(self, reply: Message | None, jobs: list[Job]) -> tuple[Receipt, dict[str, Sums]]:
        receipt = read_reply(reply, Receipt)
        assert reply is not None
        if receipt.server_round != jobs[0].server_round:
            raise BadUpdate(f"its reply is for round {receipt.server_round}")
        if sorted([*receipt.trained, *receipt.failed]) != sorted(job.client for job in jobs):
            raise BadUpdate("its reply is for other clients than it was given")
        values = decode(reply.content.array_records.get(ARRAYS, ArrayRecord()))
        sums = {name: Sum(v, *receipt.factors.get(name, (0, 0))) for name, v in values.items()}
        expected = {
            job.returned_as(name): (job.group, name, blank)
            for job in jobs
            if job.client in receipt.trained
            for name, blank in job.uploads(
                self.architecture, self.roster.settings.norm_sharing
            ).items()
        }
        check_sums(sums, {sent: blank for sent, (*_, blank) in expected.items()})
        by_group = defaultdict[str, Sums](dict)
        for sent, (group, name, _) in expected.items():
            by_group[group][name] = sums[sent]
        return receipt, by_group


def _deal(jobs: Sequence[Job], nodes: Sequence[int]) -> dict[int, list[Job]]:
    """Deal like cards, long modules first, so that the nodes end at about the same time."""
    ordered = sorted(jobs, key=lambda job: (job.module.start - job.module.stop, job.module))
    return {node: ordered[place :: len(nodes)] for place, node in enumerate(nodes[: len(jobs)])}
