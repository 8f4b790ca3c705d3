"""FedMKD (NeurIPS 2024): one large encoder, from clients without labels.

Each client trains the widest encoder that its budget holds, with BYOL. On public images, the server
distils those into its own, and aligns each with that, to be the client's next target.

The paper gives clients different architectures, where ours differ in width. Our alignment uses the
same contrastive loss as the distillation, and our views have no blur.
"""

import copy
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cache
from itertools import islice
from typing import Annotated, Literal

from flwr.app import Array, ArrayRecord
from pydantic import Field
from pydantic.dataclasses import dataclass
from torch import nn

from fade_flower.core.hardware import Gpu
from fade_flower.core.models.architecture import Span, Tensors, under
from fade_flower.core.models.narrowing import SHARES, WHOLE, Width
from fade_flower.core.options.budgets import Bytes, size_text
from fade_flower.core.partition.plans import Plan
from fade_flower.core.seeds import draw_seed, seeded_torch
from fade_flower.core.training.job import Job
from fade_flower.core.training.memory_plan import MemoryPlan
from fade_flower.core.updates.aggregation import Updates
from fade_flower.errors import FadeError
from fade_flower.federation.experiment import Experiment
from fade_flower.federation.settings.presets import PLAIN_SERVER
from fade_flower.federation.strategies.modular import RELEASED, ModularStrategy
from fade_flower.federation.wire.arrays import decode, encode
from fade_flower.methods.mkd import byol, distillation
from fade_flower.methods.mkd.encoders import projector_for
from fade_flower.methods.mkd.probe import ProbeEvaluator
from fade_flower.methods.mkd.rescaling import rescale
from fade_flower.methods.mkd.views import view_pairs

ALIGNED, TARGET = "aligned/", "target/"
MOST_STATE_BYTES = 4 * 2**30


@dataclass(config={"extra": "forbid"})
class FedMKD(ModularStrategy):
    """Clients train encoders without labels, and the server distils them into its own."""

    server_epochs: Annotated[int, Field(ge=1, le=1000)] = 1
    teachers: Literal["attention", "mean"] = "attention"

    norm_sharings = ("mean",)
    needs_single_updates = True
    evaluator = ProbeEvaluator

    def attach(self, experiment: Experiment) -> None:
        super().attach(experiment)
        self.encoder = Span(0, len(experiment.architecture.layers) - 1)  # All but the classifier.
        self._widest = cache(self._widest_within)
        if not self.encoder.stop:
            raise FadeError("model: it is one layer, so nothing is left for an encoder.")

    def prepare(self, experiment: Experiment) -> None:
        super().prepare(experiment)
        unused = {"aggregation": "mean", **PLAIN_SERVER, "proximal-mu": 0}
        for key, value in (unused | {"compression": "none"}).items():
            self.require(key, value, because="it averages no weights")
        if self._weighs:
            raise FadeError("strategy: fedmkd averages no weights, so choose_weight has no effect.")
        assert experiment.data
        assert experiment.data.public is not None
        self.public = experiment.data.public
        if len(self.public) < 2:
            raise FadeError("public-share: it leaves the server under 2 images. Raise it.")
        self._check_state()

    def _check_state(self) -> None:
        experiment, size = self.experiment, 0
        for client, count in experiment.typical_clients.items():
            job = self._job(1, client, self.own_plan(experiment.plan_of(client)))
            size += count * job.message_bytes(experiment.architecture)
        if size > MOST_STATE_BYTES:
            raise FadeError(
                f"num-clients: fedmkd's server keeps an encoder for each client: {size_text(size)} "
                f"in all, over the limit of {size_text(MOST_STATE_BYTES)}. Use fewer clients."
            )

    def _memory(self, width: Width, gpu: Gpu | None = None) -> int:
        return self.experiment.job_costs_at(width).on(gpu).memory(self.encoder, MemoryPlan())

    def own_plan(self, dealt: Plan) -> Plan:
        """Return the plan with an encoder's budget.

        `full` holds the whole encoder, and `2-modules` the same share of that as under FADE.
        """
        if isinstance(dealt.budget, Bytes):
            return dealt
        whole = self.experiment.whole_plan.budget_bytes
        return replace(dealt, budget_bytes=self._memory(WHOLE) * dealt.budget_bytes // whole)

    def _widest_within(self, size: int, gpu: Gpu | None) -> Width:
        if width := next((w for w in map(Width, SHARES) if self._memory(w, gpu) <= size), None):
            return width
        least = size_text(self._memory(Width(SHARES[-1]), gpu))
        raise FadeError(
            f"budgets: the narrowest encoder needs {least}, more than {size_text(size)}. "
            "Raise that, or lower batch-size."
        )

    def _job(self, server_round: int, client: int, plan: Plan) -> Job:
        width = self._widest(plan.budget_bytes, plan.sized_for)
        job = self.experiment.job(server_round, client, plan, self.encoder, MemoryPlan(), width)
        return replace(job, has_own_model=True)

    def assign(self, server_round: int, client: int) -> Job:
        return self._job(server_round, client, self.plan_of(client))

    def possible_jobs(self, server_round: int, client: int, plan: Plan) -> list[Job]:
        return [self._job(server_round, client, plan)]

    def last_round_for(self, job: Job) -> int:
        """Return the round whose state the client is to load.

        At another width a client starts anew, since its budget may not hold its old encoder.
        """
        return super().last_round_for(job) if under(_place_of(job), self.state) else 0

    def _own(self, current: Tensors) -> Tensors:
        """Return the server's encoder, with its projector."""
        with seeded_torch(draw_seed(self.random("projector"))):
            fresh = projector_for(self.experiment.costs.features[self.encoder.stop].shape)
        return byol.tensors_of(fresh) | current | self.state

    def outgoing(self, arrays: ArrayRecord, jobs: list[Job]) -> Mapping[str, Array]:
        """Return each client's target network.

        A client's first target is a slice of the server's encoder.
        """
        own, sent = self._own(decode(arrays)), {}
        for job in jobs:
            aligned = under(_place_of(job), self.state)
            for part in job.parts(self.experiment.architecture):
                for name, blank in part.blanks.items():
                    first = own[name][tuple(map(slice, blank.shape))]
                    sent[job.sent_as(name)] = aligned.get(name, first)
        return encode(sent)

    def combine(self, server_round: int, current: Tensors, updates: Updates) -> Tensors:
        experiment, own = self.experiment, self._own(current)
        architecture, device = experiment.architecture, experiment.device
        teachers = {}
        for job, _ in self.outcome.done:
            sent = {
                name: each.mean(own[name].dtype) for name, each in updates.groups[job.group].items()
            }
            frozen = decode(under(job.sent_as(""), self.collector.arrays))
            teachers[_place_of(job)] = byol.network(job.parts(architecture), frozen | sent, device)
        whole = self._job(server_round, 0, self.own_plan(experiment.whole_plan))
        student = byol.network(whole.parts(architecture), own, device)

        self._distil(student, list(teachers.values()), whole)

        self.state = _without_clients(self.state, self.outcome.trained)  # At any width.
        for place, teacher in teachers.items():
            self.state |= byol.tensors_of(teacher, place)
        self.state |= byol.tensors_of(student[-1:])
        released = copy.deepcopy(encoder := student[:-1])
        rescale(released)
        self.state |= byol.tensors_of(released, RELEASED)
        return byol.tensors_of(encoder)

    def _distil(self, student: nn.Sequential, teachers: list[nn.Sequential], job: Job) -> None:
        """Train the student on the public images, and then align the teachers with it."""
        device, draws = self.experiment.device, self.random("public", job.server_round)
        saved = under(TARGET, self.state) or student.state_dict()
        target = byol.network(job.parts(self.experiment.architecture), saved, device)
        predictor = byol.predictor_from(self.state, seed := draw_seed(draws), device)
        pairs = view_pairs(self.public, self.settings.batch_size, draws, device)
        epoch = max(1, len(self.public) // self.settings.batch_size)

        loss_of = distillation.distillation_loss(teachers, attention=self.teachers == "attention")
        passes = islice(pairs, self.server_epochs * epoch)
        self.loss = byol.train(student, predictor, target, passes, job.recipe, seed, loss_of)
        self.state |= byol.tensors_of(target, TARGET) | byol.tensors_of(predictor, byol.PREDICTOR)
        with seeded_torch(seed, device):
            views = (view for view, _ in islice(pairs, epoch))
            distillation.align(teachers, student.eval(), views, job.recipe)

    def conclude(self, server_round: int, tensors: Tensors) -> Mapping[str, float]:
        return {"server_loss": self.loss}

    def saved_state(self) -> Tensors:
        return _without_clients(super().saved_state(), self.settings.withdrawn_clients)

    def describe(self, plan: Plan) -> str:
        return (
            f"an encoder with {self._widest(plan.budget_bytes, plan.sized_for).share:.0%} "
            "of each layer's channels"
        )


def _place_of(job: Job) -> str:
    return f"{ALIGNED}{job.client}/{job.width.share}/"


def _without_clients(state: Tensors, clients: Iterable[int]) -> Tensors:
    places = tuple(f"{ALIGNED}{client}/" for client in clients)
    return {name: tensor for name, tensor in state.items() if not name.startswith(places)}
