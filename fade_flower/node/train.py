"""A node's work: it trains one client on a device, or many in a simulation."""

from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace
from functools import lru_cache, partial
from threading import Event

from flwr.app import ConfigRecord, RecordDict

from fade_flower import memory
from fade_flower.data.images import ImageSpec
from fade_flower.hardware import threads_limited_to
from fade_flower.models.architecture import Architecture, Tensors, architecture_of, names_of
from fade_flower.node.client import Result, carry_out
from fade_flower.node.hosting import Host
from fade_flower.node.runtime import Workshop, workshop_for
from fade_flower.node.workers import side_by_side
from fade_flower.settings import Settings
from fade_flower.training.job import Job
from fade_flower.training.local import Trainer
from fade_flower.training.memory_plan import Tactics
from fade_flower.updates.sums import BadUpdate, Sums, add_into
from fade_flower.wire.arrays import flatten
from fade_flower.wire.layer_cache import Shelf
from fade_flower.wire.messages import (
    MAX_NOTES,
    RESEND,
    Order,
    Receipt,
    pack,
    take_tensors,
)

SHELF = Shelf()


def train(host: Host, order: Order, content: RecordDict) -> RecordDict:
    """Run the jobs and add up the updates, checking each, so that one NaN costs one client."""
    host.tune_memory()
    settings, workshop = order.settings, workshop_for(host, order)
    architecture = _architecture(host.run_id, settings, order.spec)
    trainer = settings.task.trainer()(
        settings, architecture, workshop.device, workshop.engine, workshop.prefix_values
    )
    store = host.store(order.store) if order.store else None

    def serve(job: Job, tensors: Tensors, stop: Event) -> Result:
        limit = memory.held_to(job.limit, workshop.device, message=job.bytes(architecture))
        with workshop.turn(), limit:
            shard = workshop.data.shard(job.client)
            return carry_out(job, shard, tensors, stop, trainer=trainer, store=store)

    # From here on only the jobs hold the message's bytes, and each lets go of them when it can.
    if (sent := _received(host, order, content, workshop)) is None:
        return RecordDict({RESEND: ConfigRecord()})
    skips = host.simulated_nodes and settings.skip_tactics
    jobs = workshop.in_order([replace(j, tactics=Tactics()) if skips else j for j in order.jobs])
    tasks = [
        partial(serve, job, {n: sent[job.sent_as(n)] for n in names_of(job.parts(architecture))})
        for job in jobs
    ]
    sent.clear()

    results = side_by_side(
        tasks,
        lanes=workshop.lanes,
        timeout=settings.client_timeout,
        keep_threads=bool(host.simulated_nodes),
    )
    with threads_limited_to(workshop.threads), closing(results):
        return _reply(jobs, results, trainer, workshop)


@lru_cache(maxsize=1)
def _architecture(run_id: int, settings: Settings, spec: ImageSpec) -> Architecture:
    """Kept between a run's messages."""
    return architecture_of(settings, spec)


def _received(host: Host, order: Order, content: RecordDict, workshop: Workshop) -> Tensors | None:
    sent = take_tensors(content)
    if not host.simulated_nodes:
        return sent
    # Once for all its clients.
    return SHELF.complete({n: t.to(workshop.device) for n, t in sent.items()}, order.shelved)


def _reply(
    jobs: list[Job],
    results: Iterable[Result | Exception],
    trainer: Trainer,
    workshop: Workshop,
) -> RecordDict:
    architecture, paths = trainer.architecture, set[str]()
    sums: Sums = {}
    reports, errors = {}, {}
    for job, result in zip(jobs, results, strict=True):
        if isinstance(result, Exception):
            errors[job] = result
        else:
            reports[job.client], update = result
            add_into(sums, update)
            paths |= workshop.path_names(job, trainer.settings)
    if workshop.device.type == "cuda":  # Half the bytes. A GPU's bits vary in any case.
        sums = {name: part.narrowed() for name, part in sums.items()}
    receipt = Receipt(
        server_round=jobs[0].server_round,
        trained=reports,
        failed={job.client: _explain(error, job, architecture) for job, error in errors.items()},
        out_of_memory={job.client for job, e in errors.items() if memory.is_out_of_memory(e)},
        factors={name: (part.scale, part.weight) for name, part in sums.items()},
        notes=sorted(workshop.notes)[:MAX_NOTES],
        paths=paths,
    )
    return pack(receipt, arrays=flatten({name: part.values for name, part in sums.items()}))


def _explain(error: Exception, job: Job, architecture: Architecture) -> str:
    if memory.is_out_of_memory(error):
        return (
            f"out of memory in module {architecture.label(job.module)}, on the budget "
            f"{job.budget}. Lower batch-size, or give this client a smaller budget"
        )
    if isinstance(error, BadUpdate):
        return f"its update was dropped: {error}"
    return f"{type(error).__name__}: {error}"
