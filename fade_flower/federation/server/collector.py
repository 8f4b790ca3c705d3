"""How a round's sums reach the server. This is the plain way: a message to each node, and back.

Masking and encryption are subclasses of `Collector`, which `methods/privacy/choice.py` chooses.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from flwr.app import Array, Message, MessageType
from numpy.random import Generator

from fade_flower.core.disks import DiskUse
from fade_flower.core.models.architecture import Architecture, Span, Tensors, names_of, under
from fade_flower.core.training.job import Job
from fade_flower.core.updates.bounding import Excess, Single, bound
from fade_flower.core.updates.sums import BadUpdate, Sums, add_into
from fade_flower.core.updates.traffic import CHANGING, base_groups, cached_groups
from fade_flower.core.updates.transforms import BASE, Transform, transforms_for
from fade_flower.errors import FadeError
from fade_flower.federation.server.exchange import exchange
from fade_flower.federation.server.protection import Folder
from fade_flower.federation.server.replies import (
    Opened,
    has_update,
    most_bytes,
    open_reply,
    reweighed,
    samples_cap,
)
from fade_flower.federation.server.roster import Roster
from fade_flower.federation.wire.arrays import Flat, decode, flatten
from fade_flower.federation.wire.error_codes import ErrorCode, was_killed
from fade_flower.federation.wire.frozen import Named
from fade_flower.federation.wire.held_back import HELD_BACK
from fade_flower.federation.wire.layer_cache import Labels
from fade_flower.federation.wire.messages import (
    RESEND,
    Report,
    StorePlace,
    TrainRequest,
    pack,
    tidy,
)
from fade_flower.federation.wire.outbox import ask_for_pieces

NOT_REACHED = (
    ErrorCode.MESSAGE_UNAVAILABLE,
    ErrorCode.REPLY_MESSAGE_UNAVAILABLE,
    ErrorCode.NODE_UNAVAILABLE,
)
Move = Callable[[Job, Span], Job | None]
"""The same client's job at another module, if its budget holds that."""


@dataclass
class Outcome:
    """Holds what became of a round's jobs: the sums, and how each client fared."""

    jobs: Sequence[Job]
    devices: Set[int]
    """The clients among them that have a device of their own."""
    sums: defaultdict[str, Sums] = field(default_factory=lambda: defaultdict(dict))
    """The key is the jobs' group."""
    trained: dict[int, Report] = field(default_factory=dict)
    failed: dict[int, str] = field(default_factory=dict)
    silent: set[int] = field(default_factory=set)
    held_back: set[int] = field(default_factory=set)
    """These clients have declined, because of their `daily-writes`."""
    out_of_memory: set[int] = field(default_factory=set)
    claimed: dict[int, int] = field(default_factory=dict)
    """The counts of images that were cut down to a cap."""
    bounded: dict[int, Excess] = field(default_factory=dict)
    """The clients whose updates were shortened."""
    may_be_empty: bool = False
    """The round counts even if nobody trained, since another try would fare no better."""

    @property
    def done(self) -> list[tuple[Job, Report]]:
        return [(job, self.trained[job.client]) for job in self.jobs if job.client in self.trained]


class Cost(NamedTuple):
    """Holds the planned cost of a job on a simulated node."""

    flops: int
    memory: int
    on_device: int = 0
    """The memory where no part of its plan is skipped."""
    disk: DiskUse = DiskUse()
    """The job takes this of a device's disk."""


class Collector:
    """Turns one round's jobs into messages, and the replies into an `Outcome`."""

    def __init__(
        self,
        costs: Mapping[Job, Cost],
        arrays: Mapping[str, Array],
        architecture: Architecture,
        roster: Roster,
        store: StorePlace | None = None,
        robust_from: int = 0,
    ) -> None:
        """Share the jobs out among the nodes.

        `robust_from` is that of the rule which is to combine the sums.
        """
        self.robust_from = robust_from
        self.costs, self.jobs, self.arrays = costs, list(costs), arrays
        self.architecture, self.roster, self.store = architecture, roster, store
        self.settings, devices = roster.settings, roster.devices
        self.bundles = {devices[job.client]: [job] for job in costs if job.client in devices}
        self.devices = {node: job for node, [job] in self.bundles.items()}
        hosted = [job for job in costs if job.client not in devices]
        self.bundles |= deal(hosted, roster.simulated, costs)

    @classmethod
    def connect(cls, roster: Roster, folder: Folder | None) -> Callable[..., "Collector"]:
        """Return what makes each round's collector, or raise FadeError if the nodes won't do."""
        return cls

    @staticmethod
    def arrange(jobs: list[Job], move: Move, least: int, draws: Generator) -> list[Job]:
        """Return the jobs, with clients moved to other modules if a sum needs `least` of them."""
        return jobs

    def messages(self) -> list[Message]:
        """Return each node's message, without the layers that the simulated nodes hold already."""
        needs = [set.union(*self._needs(n)) for n in self.roster.simulated if n in self.bundles]
        common = set.intersection(*needs) if needs else set()
        self.labels, held = self.roster.sent_layers.renew(self.arrays, common)
        return self._messages(self.bundles, self.labels, held)

    def _needs(self, node: int) -> tuple[set[str], set[str]]:
        """Return the names of the tensors that a node's jobs train, and of those they only run.

        What is in the node's cache is left out.
        """
        jobs, architecture = self._unlike_jobs(node), self.architecture
        trained = {
            job.sent_as(n) for job in jobs for n in names_of(job.returned_parts(architecture))
        }
        received = {job.sent_as(n) for job in jobs for n in names_of(job.parts(architecture))}
        cached = set().union(*self._cached_groups(node).values())
        return trained - cached, received - trained - cached

    def _unlike_jobs(self, node: int) -> list[Job]:
        """Return one job for each set of tensors that the node's jobs need."""
        return list({(job.kind, job.sent_as("")): job for job in self.bundles[node]}.values())

    def _stores(self, node: int) -> bool:
        return node in self.devices and self.devices[node].memory_plan.stores

    def _cached_groups(self, node: int) -> dict[str, frozenset[str]]:
        architecture, groups = self.architecture, dict[str, frozenset[str]]()
        # A slice of the channels, or a client's own model, is made anew in each round.
        for job in (job for job in self._unlike_jobs(node) if not job.sent_as("")):
            stored = job.stored(architecture) if node in self.devices else frozenset()
            groups |= cached_groups(job.received_parts(architecture), stored)
            groups |= base_groups(job.parts(architecture), self.settings.sharing)
        return groups

    def _messages(self, nodes: Iterable[int], labels: Labels, held: Set[str]) -> list[Message]:
        bases = decode(under(BASE, self.arrays))

        def sent(names: Iterable[str]) -> Tensors:
            tensors = decode({name: self.arrays[name] for name in sorted(names)})
            for transform in transforms_for(self.settings.sharing):
                tensors = transform.download(tensors, bases)
            return tensors

        @cache  # Nodes that need the same tensors share their bytes.
        def flat(names: frozenset[str]) -> Flat:
            return flatten(sent(names))

        @cache
        def frozen(groups: tuple[tuple[str, frozenset[str]], ...], planned: int) -> Named:
            tensors: Tensors = {}
            for group, names in groups:
                is_frozen = not group.startswith(CHANGING)
                tensors |= decode({n: self.arrays[n] for n in names}) if is_frozen else sent(names)
            return self.roster.frozen.of(dict(groups), tensors, planned)

        job_bytes, messages = max((cost.memory for cost in self.costs.values()), default=0), []
        architecture = self.architecture
        for node in nodes:
            jobs, keeps = self.bundles[node], node not in self.devices
            trained, run = (frozenset(n - held if keeps else n) for n in self._needs(node))
            request = TrainRequest(
                settings=self.settings,
                spec=self.architecture.spec,
                blueprint=architecture.blueprint if keeps else architecture.portable_blueprint,
                jobs=jobs,
                store=self.store,
                job_bytes=job_bytes if keeps else self.costs[jobs[0]].on_device,
                planned_bytes={job.client: self.costs[job].memory for job in jobs if keeps},
                cached=labels if keeps else {},
                disk=self.costs[jobs[0]].disk,
            )
            planned = self.costs[jobs[0]].on_device if self._stores(node) else 0
            named = frozen(tuple(self._cached_groups(node).items()), planned)
            content = pack(request, named, prefix=flat(run), arrays=flat(trained))
            if planned and jobs[0].memory_plan.streaming:
                most = most_bytes(jobs[0], self.architecture, self.settings)
                ask_for_pieces(content, planned, most)
            group = str(jobs[0].server_round)
            messages.append(Message(content, node, MessageType.TRAIN, group_id=group))
        return messages

    def _send(self, messages: list[Message]) -> dict[int, Message]:
        return _by_node(exchange(self.roster, messages, has_update))

    def run(self) -> Outcome:
        return self.collect(self._send(self.messages()).values())

    def collect(self, replies: Iterable[Message]) -> Outcome:
        """Merge the sound replies. The clients of a lost simulated node run again on the others."""
        outcome = Outcome(self.jobs, {job.client for job in self.devices.values()})
        by_node, simulated = _by_node(replies), self.roster.simulated
        if lacking := [node for node in simulated if _asks_again(by_node.get(node))]:
            by_node |= self._send(self._messages(lacking, self.labels, held=set()))
        opened, lost = self._open_all(by_node, outcome)
        orphans = [job for node in simulated if node in lost for job in self.bundles[node]]
        if orphans and (spare := [node for node in simulated if node not in lost]):
            self.bundles = deal(orphans, spare, self.costs)
            again = self._send(self._messages(self.bundles, labels={}, held=set()))
            more, lost = self._open_all(again, outcome)
            opened += more
            if lost:
                # Going on would save a round that a dying simulation has cut short.
                raise FadeError(f"The simulation's nodes keep failing: {min(lost.values())}")
        self._bound(opened, outcome)
        for _, sums in opened:  # A fixed order keeps the sums exact.
            for group, part in sums.items():
                add_into(outcome.sums[group], part)
        return outcome

    def _open_all(
        self, by_node: Mapping[int, Message], outcome: Outcome
    ) -> tuple[list[Opened], dict[int, str]]:
        """Return the sound replies, and the nodes without one, each with the reason."""
        lost, opened = {}, {}
        for node, jobs in self.bundles.items():
            try:
                opened[node] = open_reply(by_node.get(node), jobs, self.architecture, self.settings)
            except BadUpdate as error:
                lost[node] = tidy(str(error))
                note_loss(outcome, {job.client for job in jobs}, by_node.get(node), lost[node])
        opened |= self._reweighed(opened, outcome)
        for node, (train_reply, _) in opened.items():
            self.roster.pass_on(node, train_reply.notes)
            self.roster.paths |= train_reply.paths
            outcome.trained |= train_reply.trained
            outcome.failed |= train_reply.failed
            outcome.out_of_memory |= train_reply.out_of_memory & train_reply.failed.keys()
            for client in train_reply.trained:
                outcome.failed.pop(client, None)
        return list(opened.values()), lost

    def _bound(self, opened: Iterable[Opened], outcome: Outcome) -> None:
        """Shorten the devices' updates that are far too long. A private run clips them all."""
        if self.settings.is_private or not (limit := self.settings.update_bound):
            return
        sums = {client: each.sums for each in opened for client in each.train_reply.trained}
        singles = [
            self._single(job, sums[job.client], outcome.claimed.get(job.client, report.samples))
            for job, report in outcome.done
            if job.client in outcome.devices
        ]
        excesses = bound(singles, limit, self.robust_from)
        outcome.bounded = {client: each for client, each in excesses.items() if each.times > limit}

    def _single(self, job: Job, groups: Mapping[str, Sums], samples: int) -> Single:
        sums, transforms = groups[job.group], transforms_for(self.settings.sharing)
        starts = decode({name: self.arrays[job.sent_as(name)] for name in sums})
        changes = {
            n for n, start in starts.items() if any(t.needs_start(start) for t in transforms)
        }
        steps, parts = (
            job.local_steps(self.settings, samples),
            job.returned_parts(self.architecture),
        )
        return Single(job, steps, parts, sums, starts, changes)

    def _reweighed(self, opened: Mapping[int, Opened], outcome: Outcome) -> dict[int, Opened]:
        """Return the devices' replies, with weights that the server has worked out itself."""
        claims = {
            node: opened[node].train_reply.trained[job.client].samples
            for node, job in self.devices.items()
            if node in opened and opened[node].train_reply.trained
        }
        if not claims:
            return {}
        cap = self.settings.max_samples or samples_cap(list(claims.values()))
        outcome.claimed |= {self.devices[n].client: c for n, c in claims.items() if c > cap}
        return {
            node: reweighed(
                opened[node], self.devices[node], min(claim, cap), self.architecture, self.settings
            )
            for node, claim in claims.items()
        }

    def decode(self, outcome: Outcome, transforms: Sequence[Transform]) -> None:
        """Run their server halves. Those may have work to do even if nobody trained."""
        prefixes = {job.group: job.sent_as("") for job, _ in outcome.done} or {"": ""}
        for group, prefix in prefixes.items() if transforms else ():
            starts = decode(under(prefix, self.arrays))
            for transform in reversed(transforms):
                transform.decode(outcome.sums[group], starts)


def note_loss(outcome: Outcome, clients: set[int], reply: Message | None, reason: str) -> None:
    outcome.failed |= dict.fromkeys(clients, reason)
    code = reply.error.code if reply and reply.has_error() else None
    if reply is None or code in NOT_REACHED:
        outcome.silent |= clients
    if reply and reply.has_content() and HELD_BACK in reply.content:
        outcome.held_back |= clients
    if was_killed(reply):
        outcome.out_of_memory |= clients


def _by_node(replies: Iterable[Message]) -> dict[int, Message]:
    return {reply.metadata.src_node_id: reply for reply in replies}


def _asks_again(reply: Message | None) -> bool:
    return reply is not None and reply.has_content() and RESEND in reply.content


def deal(
    jobs: Sequence[Job], nodes: Sequence[int], costs: Mapping[Job, Cost]
) -> dict[int, list[Job]]:
    """Deal the jobs out, the longest first, each to the node with the least work.

    So nodes and workers end together.
    """
    bundles, loads = defaultdict[int, list[Job]](list), dict.fromkeys(nodes, 0)
    for job in sorted(jobs, key=lambda job: -costs[job].flops) if nodes else ():
        node = min(loads, key=loads.__getitem__)
        bundles[node].append(job)
        loads[node] += costs[job].flops
    return dict(bundles)
