"""One round's jobs on their way: a message to each node, and a check of all that comes back."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from flwr.app import Array, ArrayRecord, Message, MessageType

from fade_flower.errors import FadeError
from fade_flower.federation.messages import (
    ARRAYS,
    Order,
    Receipt,
    Report,
    decode,
    pack,
    read_reply,
    tidy,
)
from fade_flower.federation.roster import Roster
from fade_flower.federation.sums import BadUpdate, Sum, Sums, add_into, check_sums
from fade_flower.models.architecture import Architecture, names_of
from fade_flower.training.local import Job

SECONDS_OF_TRANSPORT = 120


def round_timeout(roster: Roster) -> float:
    """Simulated nodes may all share one process, and so train their clients one after another."""
    in_a_row = roster.settings.clients_per_round if roster.simulated else 1
    return in_a_row * roster.settings.client_timeout + SECONDS_OF_TRANSPORT


@dataclass
class Outcome:
    jobs: Sequence[Job]
    sums: Sums = field(default_factory=dict)
    trained: dict[int, Report] = field(default_factory=dict)
    failed: dict[int, str] = field(default_factory=dict)


class Dispatch:
    def __init__(
        self,
        jobs: Sequence[Job],
        arrays: Mapping[str, Array],
        architecture: Architecture,
        roster: Roster,
    ) -> None:
        self.jobs, self.arrays, self.architecture, self.roster = jobs, arrays, architecture, roster
        devices = roster.devices
        self.bundles = {devices[job.client]: [job] for job in jobs if job.client in devices}
        self.bundles |= _deal([job for job in jobs if job.client not in devices], roster.simulated)

    def messages(self) -> list[Message]:
        return [self._message(node, jobs) for node, jobs in self.bundles.items()]

    def _message(self, node: int, jobs: list[Job]) -> Message:
        architecture = self.architecture
        trained = {name for job in jobs for name in names_of(job.trained_parts(architecture))}
        frozen = {name for job in jobs for name in names_of(job.prefix_parts(architecture))}
        content = pack(
            Order(settings=self.roster.settings, spec=architecture.spec, jobs=jobs),
            prefix={name: self.arrays[name] for name in sorted(frozen - trained)},
            arrays={name: self.arrays[name] for name in sorted(trained)},
        )
        return Message(content, node, MessageType.TRAIN, group_id=str(jobs[0].server_round))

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
            add_into(outcome.sums, sums)
            outcome.trained |= receipt.trained
            outcome.failed |= receipt.failed
            for client in receipt.trained:
                outcome.failed.pop(client, None)
        return lost

    def _open(self, reply: Message | None, jobs: list[Job]) -> tuple[Receipt, Sums]:
        receipt = read_reply(reply, Receipt)
        assert reply is not None
        if receipt.server_round != jobs[0].server_round:
            raise BadUpdate(f"its reply is for round {receipt.server_round}")
        if sorted([*receipt.trained, *receipt.failed]) != sorted(job.client for job in jobs):
            raise BadUpdate("its reply is for other clients than it was given")
        values = decode(reply.content.array_records.get(ARRAYS, ArrayRecord()))
        sums = {name: Sum(v, *receipt.factors.get(name, (0, 0))) for name, v in values.items()}
        done = (job for job in jobs if job.client in receipt.trained)
        parts = (part for job in done for part in job.trained_parts(self.architecture))
        check_sums(sums, {name: blank for part in parts for name, blank in part.blanks.items()})
        return receipt, sums


def _deal(jobs: Sequence[Job], nodes: Sequence[int]) -> dict[int, list[Job]]:
    """Deal like cards, long modules first, so that the nodes end at about the same time."""
    ordered = sorted(jobs, key=lambda job: (job.module.start - job.module.stop, job.module))
    return {node: ordered[place :: len(nodes)] for place, node in enumerate(nodes[: len(jobs)])}
