"""A node's work: it trains one client on a device, or many in a simulation."""

import hashlib
from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace
from functools import partial
from threading import Event

from flwr.app import ConfigRecord, RecordDict

from fade_flower.core import memory
from fade_flower.core.hardware import threads_limited_to
from fade_flower.core.models.architecture import Architecture, Tensors, names_of
from fade_flower.core.training.job import Job
from fade_flower.core.training.local import Trainer
from fade_flower.core.training.memory_plan import PLAIN
from fade_flower.core.training.stored import Stored
from fade_flower.core.updates.sums import BadUpdate, Sums, add_into
from fade_flower.core.updates.transforms import BASE
from fade_flower.federation.node.client import Result, run_job
from fade_flower.federation.node.frozen_cache import Take
from fade_flower.federation.node.hosting import Host
from fade_flower.federation.node.runtime import NodeRuntime, runtime_for
from fade_flower.federation.node.workers import run_parallel
from fade_flower.federation.wire.arrays import flatten
from fade_flower.federation.wire.layer_cache import LayerCache
from fade_flower.federation.wire.messages import MAX_NOTES, RESEND, TrainReply, TrainRequest, pack

LAYER_CACHE = LayerCache()


def train(host: Host, request: TrainRequest, content: RecordDict) -> RecordDict:
    host.refuse_plain_updates()
    host.approved.check(request.settings, request.jobs)
    host.tune_memory()
    return host.cache().serve(content, partial(_train, host, request))


def _train(host: Host, request: TrainRequest, take: Take) -> RecordDict:
    """Run the jobs and add up the updates, checking each, so that one NaN costs one client."""
    settings, runtime = request.settings, runtime_for(host, request)
    architecture = host.architecture(settings, request.spec, request.blueprint)
    trainer = settings.task.trainer()(
        settings,
        architecture,
        runtime.device,
        runtime.engine,
        runtime.prefix_values,
        runtime.spares,
    )
    store = host.store(request.store) if request.store else None

    def serve(job: Job, tensors: Tensors, stop: Event) -> Result:
        limit = memory.held_to(job.limit, runtime.device, message=job.message_bytes(architecture))
        with runtime.turn(), limit:
            shard = runtime.data.shard(job.client)
            if (is_alone := not host.simulated_nodes) and not settings.is_private:
                runtime.notes.update(shard.for_model(tensors).notes())
            return run_job(
                job, shard, tensors, stop, trainer=trainer, store=store, is_alone=is_alone
            )

    # From here on only the jobs hold the message's bytes, and each lets go of them when it can.
    if (sent := _received(host, request, take(), runtime)) is None:
        return RecordDict({RESEND: ConfigRecord()})
    is_hiding = settings.hidden_by and not host.simulated_nodes
    work = digest_of_work(request, sent) if is_hiding else ""
    skips = host.simulated_nodes and settings.skip_tactics
    jobs = runtime.in_order([job.simulated(architecture) if skips else job for job in request.jobs])
    tasks = [partial(serve, job, _share_of(job, architecture, sent)) for job in jobs]
    sent.clear()

    results = run_parallel(
        tasks,
        workers=runtime.workers,
        timeout=settings.client_timeout,
        keep_threads=bool(host.simulated_nodes),
    )
    with threads_limited_to(runtime.threads), closing(results):
        return _reply(jobs, results, trainer, runtime, work)


def _received(
    host: Host, request: TrainRequest, sent: Tensors, runtime: NodeRuntime
) -> Tensors | None:
    if not host.simulated_nodes:
        return sent
    # Once for all its clients.
    return LAYER_CACHE.complete({n: t.to(runtime.device) for n, t in sent.items()}, request.cached)


def digest_of_work(request: TrainRequest, sent: Tensors) -> str:
    """Of all that the members of a group are given alike."""
    [job] = request.jobs
    job = replace(job, client=0, memory_plan=PLAIN, budget="", gpu=None, limit=0, steps=0)
    common = request.model_dump_json(include={"settings", "spec", "blueprint"})
    digest = hashlib.sha256(f"{common} {job!r}".encode())
    for name, tensor in sorted(sent.items()):
        digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        digest.update((tensor.clone() if isinstance(tensor, Stored) else tensor).numpy().data)
    return digest.hexdigest()


def _share_of(job: Job, architecture: Architecture, sent: Tensors) -> Tensors:
    names = names_of(job.received_parts(architecture))
    bases = [BASE + name for name in names if job.sent_as(BASE + name) in sent]
    return {name: sent[job.sent_as(name)] for name in (*names, *bases)}


def _reply(
    jobs: list[Job],
    results: Iterable[Result | Exception],
    trainer: Trainer,
    runtime: NodeRuntime,
    work: str,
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
            paths |= runtime.path_names(job, trainer.options)
    if runtime.device.type == "cuda":  # Half the bytes. A GPU's bits vary in any case.
        sums = {name: part.narrowed() for name, part in sums.items()}
    train_reply = TrainReply(
        server_round=jobs[0].server_round,
        trained=reports,
        failed={job.client: _explain(error, job, architecture) for job, error in errors.items()},
        out_of_memory={job.client for job, e in errors.items() if memory.is_out_of_memory(e)},
        factors={name: (part.scale, part.weight) for name, part in sums.items()},
        notes=sorted(runtime.notes)[:MAX_NOTES],
        paths=paths,
        work=work,
    )
    return pack(train_reply, arrays=flatten({name: part.values for name, part in sums.items()}))


def _explain(error: Exception, job: Job, architecture: Architecture) -> str:
    if memory.is_out_of_memory(error):
        return (
            f"out of memory in module {architecture.label(job.module)}, on the budget "
            f"{job.budget}. Lower batch-size, or give this client a smaller budget"
        )
    if isinstance(error, BadUpdate):
        return f"its update was dropped: {error}"
    return f"{type(error).__name__}: {error}"
