"""Federations for `frontier.py`. At its small size, no budget would lead to them."""

from dataclasses import replace

from pydantic.dataclasses import dataclass

from fade_flower.core.partition.plans import Plan
from fade_flower.core.training.job import Job
from fade_flower.core.training.memory_plan import MemoryPlan
from fade_flower.core.training.ways import EXACT_IN_TURN, HEADS
from fade_flower.federation.strategies.fade_exact import FadeExact


@dataclass
class InPieces(FadeExact):
    """Each client adds up its gradient over micro-batches of this size."""

    micro_batch: int

    def assign(self, server_round: int, client: int) -> Job:
        job = super().assign(server_round, client)
        return replace(job, memory_plan=MemoryPlan(micro_batch=self.micro_batch))


class InTurn(FadeExact):
    """Each client trains all its modules in each round, as `fade-auto` has it where that fits."""

    def plan_of(self, client: int) -> Plan:
        return replace(super().plan_of(client), way=EXACT_IN_TURN)


class Mixed(FadeExact):
    """A third of the clients train the whole model, a third by its loss, and a third with heads."""

    def plan_of(self, client: int) -> Plan:
        dealt = super().plan_of(client)
        return (self.experiment.whole_plan, dealt, replace(dealt, way=HEADS))[client % 3]
