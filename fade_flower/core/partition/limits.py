"""What a client has too little of, beside memory: time, traffic and its disk."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from fade_flower.core.disks import Disk, DiskUse
from fade_flower.core.models.architecture import Span
from fade_flower.core.options.budgets import size_text
from fade_flower.core.partition.costs import Costs
from fade_flower.core.partition.plans import Plan
from fade_flower.core.partition.savings import work
from fade_flower.core.training.job import Job
from fade_flower.core.training.memory_plan import PLAIN, MemoryPlan
from fade_flower.core.training.recipe import costliest_round, recipe
from fade_flower.core.training.ways.way import Stages
from fade_flower.core.updates.traffic import messages_on_disk, traffic

Limit = Literal["round-time", "round-traffic", "disk", "daily-writes"]


class Kind(Hashable, Protocol):
    """Says how quick a kind of device is."""

    @property
    def gflops(self) -> float: ...
    @property
    def start_seconds(self) -> float: ...
    @property
    def down_mbps(self) -> float: ...
    @property
    def up_mbps(self) -> float: ...


class Device(NamedTuple):
    """Names one kind of device in the fleet file."""

    name: str
    kind: Kind


def typical_job(costs: Costs, span: Span, memory_plan: MemoryPlan) -> Job:
    usual = recipe(costs.options, costliest_round(costs.options))
    shape = costs.features[span.stop].shape
    return Job(
        0, 1, span, shape, usual, memory_plan, "", way_name=costs.way.name, needs=costs.needs
    )


def seconds(costs: Costs, span: Span, stages: Stages, kind: Kind) -> float:
    """Return the modelled seconds from a job's sending to its reply, with frozen weights cached."""
    job = typical_job(costs, span, stages.get(span, PLAIN))
    down, up = traffic(job, costs.architecture, costs.options.sharing)
    step = sum(work(costs, *stage) for stage in stages.items())
    computing = costs.options.local_steps.most * step / 1e9 / kind.gflops
    return kind.start_seconds + computing + 8e-6 * (down / kind.down_mbps + up / kind.up_mbps)


def longest(plan: Plan, costs: Costs, kind: Kind) -> float:
    own, modules = plan.own(costs), plan.trainable_modules(costs)
    return max(seconds(own, module, plan.stages(module, costs), kind) for module in modules)


def disk_use(costs: Costs, job: Job, steps: int = 0, *, with_messages: bool = True) -> DiskUse:
    """Return what a round of this job takes, once frozen weights are cached."""
    steps = steps or costs.options.local_steps.most
    use = job.way.scratch(costs, job.memory_plan, steps)
    if not with_messages:
        return use
    return use.plus(messages_on_disk(job, costs.architecture, costs.options.sharing))


@dataclass(frozen=True)
class Limits:
    """Holds a client's limits other than memory.

    `round-time` holds only for a `device`, and the disk's limits only if it is known.
    """

    device: Device | None = None
    disk: Disk | None = None

    def allows_traffic(self, costs: Costs, span: Span) -> bool:
        sharing = costs.options.sharing
        return not sharing.round_traffic or sharing.round_traffic >= sum(
            traffic(typical_job(costs, span, PLAIN), costs.architecture, sharing)
        )

    def broken_by_module(self, costs: Costs, span: Span, plan: MemoryPlan) -> Limit | None:
        time = costs.options.sharing.round_time
        if self.device and seconds(costs, span, {span: plan}, self.device.kind) > time:
            return "round-time"
        if not self.allows_traffic(costs, span):
            return "round-traffic"
        if not (disk := self.disk):
            return None
        use = disk_use(costs, typical_job(costs, span, plan), with_messages=disk.holds_messages)
        if use.space > disk.room:
            return "disk"
        is_wearing = disk.daily_writes is not None and use.written > disk.daily_writes
        return "daily-writes" if is_wearing else None

    def broken_by(self, plan: Plan, costs: Costs) -> Limit | None:
        own, modules = plan.own(costs), plan.trainable_modules(costs)
        broken = (self.broken_by_module(own, each, plan.memory_plan[each]) for each in modules)
        return next(filter(None, broken), None)

    def excess(self, limit: Limit) -> str:
        """Return the end of a sentence that begins with what would break this limit."""
        if limit == "disk":
            assert self.disk
            if not self.disk.room:
                return "needs a disk, and its folder is full or lies in memory, as on tmpfs"
            return f"would need more of the disk than the {size_text(self.disk.room)} that it has"
        return {
            "round-time": "would take longer than round-time",
            "round-traffic": "would move more bytes than round-traffic",
            "daily-writes": "would write more to the disk in one round than daily-writes",
        }[limit]

    def refusal(self, limit: Limit, costs: Costs, budget: object, what: str) -> str:
        """Return the error for a budget on which a client can train `what`, such as no layer."""
        sharing = costs.options.sharing
        if limit == "round-time":
            assert self.device
            return (
                f"round-time: on {budget}, a device of the kind {self.device.name!r} can train "
                f"{what} in {sharing.round_time:g} seconds. Raise it, or lower local-steps, "
                "batch-size or attack-steps."
            )
        if limit == "round-traffic":
            return (
                f"round-traffic: on {budget}, a client can train {what} in "
                f"{size_text(sharing.round_traffic)}. Raise it, or set compression or trainable."
            )
        remedy = "Give it room on a disk" if limit == "disk" else "Raise daily-writes"
        return (
            f"{limit}: on {budget}, training {self.excess(limit)}. {remedy}, or raise the budget."
        )
