"""All that follows from the settings before the first round. Bad input fails here, not later."""

import logging
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import cache, cached_property
from typing import TYPE_CHECKING

import numpy as np

from fade_flower.core.disks import Disk, DiskUse
from fade_flower.core.hardware import Gpu, pick_device
from fade_flower.core.models.architecture import Architecture, Span, Tensors
from fade_flower.core.models.narrowing import WHOLE, Width
from fade_flower.core.options.budgets import Bytes, Modules
from fade_flower.core.partition.costs import Costs
from fade_flower.core.partition.jobs import job_of, module_recipe, planned_memory
from fade_flower.core.partition.limits import Device, Limits, disk_use
from fade_flower.core.partition.planner import NO_LIMITS, capped, check_cut_names, plan
from fade_flower.core.partition.plans import Plan
from fade_flower.core.seeds import draw_seed, rng, seeded_torch
from fade_flower.core.training.job import Job
from fade_flower.core.training.memory_plan import MemoryPlan
from fade_flower.core.training.recipe import RoundRecipe
from fade_flower.core.training.ways.way import may_use_heads
from fade_flower.errors import FadeError
from fade_flower.federation.data.federated import FederatedData
from fade_flower.federation.dealing import deal_budgets, deal_kinds
from fade_flower.federation.settings import Settings
from fade_flower.federation.settings.fleet_file import read_fleet

if TYPE_CHECKING:
    from fade_flower.federation.server.protection import Protection
    from fade_flower.federation.strategies.modular import ModularStrategy

log = logging.getLogger(__name__)


class Experiment:
    """Holds a run's settings, model and data, and each client's plan. It makes the jobs."""

    def __init__(
        self,
        settings: Settings,
        architecture: Architecture,
        data: FederatedData | None = None,
        ask_budgets: Callable[[], dict[int, int]] = dict,
    ) -> None:
        """Work out the costs, and a plan for each budget.

        `data` is None if only the nodes have any.

        If `ask_budgets` gives the devices' own budgets, they take the place of `budgets`.
        """
        self.settings, self.architecture, self.data = settings, architecture, data
        self.device = pick_device(settings.device)
        self.least_attack_steps = 0
        """The guard against collapse has raised the attack's steps to this."""
        self._fill: float = 1
        self._memory, self._flops = dict[Hashable, int](), dict[Hashable, int]()
        self.costs_at = cache(lambda width: Costs(self.architecture.narrowed(width), settings))
        self.job_costs_at = cache(lambda width: settings.task.costs(self.costs_at(width)))
        self.costs: Costs = self.costs_at(WHOLE)
        self._plan = cache(
            lambda budget, gpu=None, limits=NO_LIMITS: plan(budget, self.costs.on(gpu), limits)
        )
        self._plan_of_client = deal_budgets(settings)
        self.fleet = read_fleet(settings.fleet_file) if settings.fleet_file else None
        self._kind_names = list(self.fleet.kinds) if self.fleet else []
        self._kind_of_client = deal_kinds(self.fleet, settings) if self.fleet else None
        self.device_budgets = self._workable(ask_budgets())
        """These are the devices' budgets in bytes, by client, as they were when the run began."""
        dealt = () if self.device_budgets else settings.budgets.shares
        self.plans = [self._plan(budget) for _, budget in dealt]
        check_cut_names(self.costs, [*self.plans, *self.plans_in_use])

    def protection(self, strategy: "ModularStrategy") -> "Protection | None":
        """Return what keeps the clients' updates private. Only a run has the folder for that."""
        assert not self.settings.sharing.sends_changes
        return None

    @property
    def fingerprint(self) -> str:
        """Return the fingerprint of the user's data on the server, if there is any."""
        return self.data.fingerprint if self.data else ""

    def _workable(self, budgets: dict[int, int]) -> dict[int, int]:
        """Return the budgets that have a plan. The other devices are refused when checked."""
        workable, refusal = {}, ""
        for client, budget in budgets.items():
            try:
                self.plan_of(client, budget)
                workable[client] = budget
            except FadeError as error:
                refusal = f"Client {client} cannot take part: {error}"
        if refusal and not workable:
            raise FadeError(refusal)
        return workable

    def plan_of(
        self,
        client: int,
        own_budget: int | None = None,
        gpu: Gpu | None = None,
        disk: Disk | None = None,
    ) -> Plan:
        """Return the client's plan.

        What a device says of itself overrides the share that the client was dealt.
        """
        name = self.kind_of(client) if self.fleet else ""
        kind = self.fleet.kinds[name] if self.fleet else None
        limits = Limits(Device(name, kind) if kind and self.settings.round_time else None, disk)
        if own_budget := own_budget or self.device_budgets.get(client):
            return self._plan(Bytes(own_budget), gpu, limits)
        # A fleet may have grown past `num-clients`.
        place = int(self._plan_of_client[client % self.settings.num_clients])
        dealt = self._plan(self.settings.budgets.shares[place][1])
        made = capped(dealt, kind.memory if kind else None, self._plan)
        return self._plan(made.budget, gpu, limits) if gpu or limits != NO_LIMITS else made

    def kind_of(self, client: int) -> str:
        """Return the name of the client's kind in the fleet file."""
        assert self._kind_of_client is not None
        return self._kind_names[int(self._kind_of_client[client % self.settings.num_clients])]

    @cached_property
    def typical_clients(self) -> dict[int, int]:
        """Return one client for each pair of a budget and a kind, with how many have that pair."""
        if self.device_budgets:
            return dict.fromkeys(self.device_budgets, 1)
        kinds = 0 if self._kind_of_client is None else self._kind_of_client
        pairs = kinds * len(self.plans) + self._plan_of_client
        _, firsts, counts = np.unique(pairs, return_index=True, return_counts=True)
        return dict(zip(firsts.tolist(), counts.tolist(), strict=True))

    @property
    def plans_in_use(self) -> list[Plan]:
        """Return the plans, without those whose share rounds to no client."""
        return list({each.label: each for each in map(self.plan_of, self.typical_clients)}.values())

    def samples_of(self, client: int) -> int:
        """Return how many training examples the client has.

        Where only its device knows, a batch is assumed.
        """
        return len(self.data.shard_rows[client]) if self.data else self.settings.batch_size

    def costs_of(self, job: Job) -> Costs:
        return self.job_costs_at(job.width).under(job.way).on(job.gpu)

    def memory_of(self, job: Job) -> int:
        if (kind := (job.kind, job.gpu)) not in self._memory:
            self._memory[kind] = planned_memory(self.job_costs_at(job.width), job)
        return self._memory[kind]

    def disk_of(self, job: Job) -> DiskUse:
        """Return what the job takes of a device's disk in its round."""
        steps = job.local_steps(self.settings, self.samples_of(job.client))
        return disk_use(self.costs_of(job), job, steps)

    def budget_of(self, job: Job, plan: Plan) -> int:
        """Return the job's budget in bytes.

        One such as `2-modules` stands for more on a GPU, by what that adds.
        """
        if plan.sized_for or not job.gpu:
            return plan.budget_bytes
        on_cpu = replace(job, gpu=None, memory_plan=replace(job.memory_plan, bfloat16=False))
        return plan.budget_bytes + self.memory_of(job) - self.memory_of(on_cpu)

    def step_flops(self, job: Job, samples: int) -> int:
        """Return the arithmetic of one local step, for a client with this many images."""
        batch = self.settings.batch_size
        if job.kind not in self._flops:
            costs, stages = self.costs_of(job), job.stages or [job]
            flops = (costs.flops(each.module, each.memory_plan, each.recipe) for each in stages)
            self._flops[job.kind] = sum(flops)
        return int(self._flops[job.kind] * self._fill) * min(batch, samples) // batch

    def evaluation_flops(self, attack_steps: int) -> float:
        """Return the most arithmetic that testing one sample takes.

        At a radius of 0 nothing is attacked.
        """
        return self._fill * self.costs.evaluation_flops(attack_steps if self.settings.radius else 0)

    def survey(self, tensors: Tensors) -> None:
        """Finish reading the data, some of which can be read only with the model's tensors.

        A sample's modelled arithmetic goes by the mean size of the server's test samples. Where
        only devices hold data it goes by the largest size, and so is too high for texts.
        """
        if self.data:
            self.data = self.data.for_model(tensors)
            self._fill = self.data.test.fill()  # That set is public under differential privacy too.
            for note in () if self.settings.is_private else self.data.train.notes():
                log.warning("%s", note)

    @property
    def whole_plan(self) -> Plan:
        return self._plan(Modules(1))

    def job(
        self,
        server_round: int,
        client: int,
        plan: Plan,
        module: Span,
        memory_plan: MemoryPlan | None = None,
        width: Width = WHOLE,
    ) -> Job:
        """Return the job in which a client trains this module.

        Without `memory_plan`, the module must be one of the plan's.
        """
        least_steps = self.least_attack_steps
        job = job_of(self.costs, plan, server_round, client, module, memory_plan, least_steps)
        if width == WHOLE:
            return job
        shape = self.costs_at(width).features[module.stop].shape
        return replace(job, width=width, output_shape=shape)

    def recipe(self, settings: Settings, server_round: int, module: Span) -> RoundRecipe:
        """Return a module's recipe with a head, by the schedule of these settings."""
        return module_recipe(self.costs, settings, server_round, module, self.least_attack_steps)

    @property
    def _cuts_with_heads(self) -> range:
        return range(1, len(self.architecture.layers) if may_use_heads(self.settings) else 1)

    def classifiers(self) -> set[str]:
        """Return the names of the weights that give logits, in the model and in each head."""
        features, architecture = self.costs.features, self.architecture
        heads = (architecture.head(stop, features[stop].shape) for stop in self._cuts_with_heads)
        return {name for part in (architecture.layers[-1], *heads) for name in part.classifier}

    def start_tensors(self) -> Tensors:
        """Return the backbone and a head at every cut, so that any partition finds its heads."""
        architecture, features = self.architecture, self.costs.features
        with seeded_torch(draw_seed(rng(self.settings.seed, "weights"))):
            tensors = dict(architecture.build().state_dict())
            for stop in self._cuts_with_heads:
                tensors |= architecture.build_head(stop, features[stop].shape).state_dict()
        return tensors
