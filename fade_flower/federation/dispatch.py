"""One round's jobs on their way: a message to each node, and a check of all that comes back."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from flwr.app import Array, Message, MessageType

from fade_flower.errors import FadeError
from fade_flower.federation.arrays import Flat, decode, flatten
from fade_flower.federation.messages import (
    ARRAYS,
    RESEND,
    Order,
    Receipt,
    Report,
    StorePlace,
    pack,
    read_reply,
    read_tensors,
    tidy,
)
from fade_flower.federation.roster import Roster
from fade_flower.federation.shelf import Labels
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


class Cost(NamedTuple):
    """Of a job, as planned."""

    flops: int
    memory: int


class Dispatch:
    def __init__(
        self,
        costs: Mapping[Job, Cost],
        arrays: Mapping[str, Array],
        architecture: Architecture,
        roster: Roster,
        store: StorePlace | None = None,
    ) -> None:
        self.costs, self.jobs, self.arrays = costs, list(costs), arrays
        self.architecture, self.roster, self.store = architecture, roster, store
        devices = roster.devices
        self.bundles = {devices[job.client]: [job] for job in costs if job.client in devices}
        hosted = [job for job in costs if job.client not in devices]
        self.bundles |= deal(hosted, roster.simulated, costs)

    def messages(self) -> list[Message]:
        """Without the layers that the simulated nodes hold already."""
        needs = [set.union(*self._needs(n)) for n in self.roster.simulated if n in self.bundles]
        common = set.intersection(*needs) if needs else set()
        self.labels, held = self.roster.deliveries.renew(self.arrays, common)
        return self._messages(self.bundles, self.labels, held)

    def _needs(self, node: int) -> tuple[set[str], set[str]]:
        """The names of the tensors that its jobs train, and of those that they only run."""
        jobs, architecture = self.bundles[node], self.architecture
        trained = {
            job.sent_as(n) for job in jobs for n in names_of(job.trained_parts(architecture))
        }
        frozen = {job.sent_as(n) for job in jobs for n in names_of(job.prefix_parts(architecture))}
        return trained, frozen - trained

    def _messages(self, nodes: Iterable[int], labels: Labels, held: Set[str]) -> list[Message]:
        @cache  # Nodes that need the same tensors share their bytes.
        def flat(names: frozenset[str]) -> Flat:
            return flatten(decode({name: self.arrays[name] for name in sorted(names)}))

        job_bytes, messages = max((cost.memory for cost in self.costs.values()), default=0), []
        for node in nodes:
            jobs, keeps = self.bundles[node], self.roster.nodes[node].simulated_nodes
            trained, frozen = (frozenset(n - held if keeps else n) for n in self._needs(node))
            order = Order(
                settings=self.roster.settings,
                spec=self.architecture.spec,
                jobs=jobs,
                store=self.store,
                job_bytes=job_bytes,
                shelved=labels if keeps else {},
            )
            content = pack(order, prefix=flat(frozen), arrays=flat(trained))
            group = str(jobs[0].server_round)
            messages.append(Message(content, node, MessageType.TRAIN, group_id=group))
        return messages

    def _send(self, messages: list[Message]) -> dict[int, Message]:
        timeout = round_timeout(self.roster)
        return _by_node(self.roster.grid.send_and_receive(messages, timeout=timeout))

    def run(self) -> Outcome:
        return self.collect(self._send(self.messages()).values())

    def collect(self, replies: Iterable[Message]) -> Outcome:
        """Merge the sound replies. The clients of a lost simulated node run again on the others."""
        outcome, by_node = Outcome(self.jobs), _by_node(replies)
        if lacking := [node for node in self.roster.simulated if _asks_again(by_node.get(node))]:
            by_node |= self._send(self._messages(lacking, self.labels, held=set()))
        lost = self._merge(by_node, outcome)
        simulated = self.roster.simulated
        orphans = [job for node in simulated if node in lost for job in self.bundles[node]]
        if orphans and (spare := [node for node in simulated if node not in lost]):
            self.bundles = deal(orphans, spare, self.costs)
            again = self._send(self._messages(self.bundles, labels={}, held=set()))
            if lost := self._merge(again, outcome):
                # Going on would save a round that a dying simulation has cut short.
                raise FadeError(f"The simulation's nodes keep failing: {min(lost.values())}")
        return outcome

    def _merge(self, by_node: Mapping[int, Message], outcome: Outcome) -> dict[int, str]:
        """Return the nodes without a sound reply, and why. A fixed order keeps the sums exact."""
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
            self.roster.pass_on(node, receipt.notes)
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
        values = read_tensors(reply.content, ARRAYS)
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


def _by_node(replies: Iterable[Message]) -> dict[int, Message]:
    return {reply.metadata.src_node_id: reply for reply in replies}


def _asks_again(reply: Message | None) -> bool:
    return reply is not None and reply.has_content() and RESEND in reply.content


def deal(
    jobs: Sequence[Job], nodes: Sequence[int], costs: Mapping[Job, Cost]
) -> dict[int, list[Job]]:
    """The longest job first, to the node with the least work. So nodes and lanes end together."""
    bundles, loads = defaultdict[int, list[Job]](list), dict.fromkeys(nodes, 0)
    for job in sorted(jobs, key=lambda job: -costs[job].flops) if nodes else ():
        node = min(loads, key=loads.__getitem__)
        bundles[node].append(job)
        loads[node] += costs[job].flops
    return dict(bundles)
