"""A node's work: it trains one client on a device, or many in a simulation."""

import hashlib
import logging
import time
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import replace
from functools import partial
from threading import Event

import torch
from flwr.app import ConfigRecord, RecordDict
from torch import Tensor

from fade_flower.core import memory
from fade_flower.core.files import WriteFailed
from fade_flower.core.footprint import Allowance
from fade_flower.core.hardware import threads_limited_to
from fade_flower.core.models.architecture import Architecture, Tensors, names_of
from fade_flower.core.options.fields import interruptible
from fade_flower.core.training.engines import budget_of
from fade_flower.core.training.job import Job
from fade_flower.core.training.local import Trainer
from fade_flower.core.training.memory_plan import PLAIN
from fade_flower.core.updates.lazy import loaded
from fade_flower.core.updates.sums import BadUpdate, Sums, add_into
from fade_flower.core.updates.transforms import BASE
from fade_flower.federation.node.client import Result, run_job
from fade_flower.federation.node.frozen_cache import Take
from fade_flower.federation.node.hosting import Host
from fade_flower.federation.node.runtime import NodeRuntime, runtime_for
from fade_flower.federation.node.workers import run_parallel
from fade_flower.federation.wire.arrays import Flat, flatten
from fade_flower.federation.wire.layer_cache import LayerCache
from fade_flower.federation.wire.messages import MAX_NOTES, RESEND, TrainReply, TrainRequest, pack
from fade_flower.federation.wire.outbox import OUTBOX, Terms

log = logging.getLogger(__name__)

LAYER_CACHE = LayerCache()

Upload = tuple[TrainReply, Iterable[tuple[str, Tensor]]]
Hide = Callable[[TrainReply, Tensors], Upload]
"""Turns a reply into the one that is sent. Its tensors may raise BadUpdate as they are drawn."""


def _in_the_clear(reply: TrainReply, tensors: Tensors) -> Upload:
    return reply, tensors.items()


def train(
    host: Host, request: TrainRequest, content: RecordDict, hide: Hide | None = None
) -> RecordDict:
    """Run the jobs of a train message, and return the reply's content.

    Masking and encryption give `hide`, through which the reply then passes.
    """
    if not hide:
        host.refuse_plain_updates()
    host.approved.check(request.settings, request.jobs)
    host.tune_memory()
    send = partial(_send, host, hide or _in_the_clear, Terms.of(content))
    # No plan counts the state of a job that does not stream, so that is counted afterwards.
    planned = request.disk._replace(written=max(request.disk.written, bool(request.store)))
    return host.serve(content, partial(_train, host, request, send), planned)


def _train(
    host: Host, request: TrainRequest, send: Callable[[TrainReply, Tensors], RecordDict], take: Take
) -> RecordDict:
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
        host.scratch,
    )
    streams = any(job.memory_plan.streaming for job in request.jobs)
    store = host.store(request.store, streams=streams) if request.store else None

    def serve(job: Job, tensors: Tensors, stop: Event) -> Result:
        limit = memory.held_to(job.limit, runtime.device, message=job.message_bytes(architecture))
        with runtime.turn(), limit:
            shard = runtime.data.shard(job.client)
            if (is_alone := not host.simulated_nodes) and not settings.is_private:
                runtime.notes.update(shard.for_model(tensors).notes())
            try:
                return run_job(
                    job, shard, tensors, stop, trainer=trainer, store=store, is_alone=is_alone
                )
            except WriteFailed:
                _free_disk(host)
                raise

    # From here on only the jobs hold the message's bytes, and each lets go of them when it can.
    if (sent := _received(host, request, take(), runtime)) is None:
        return RecordDict({RESEND: ConfigRecord()})
    is_hiding = settings.hidden_by and not host.simulated_nodes
    work = digest_of_work(request, sent) if is_hiding else ""
    skips = host.simulated_nodes and settings.skip_tactics
    jobs = runtime.in_order([job.simulated(architecture) if skips else job for job in request.jobs])
    tasks = [partial(serve, job, _share_of(job, architecture, sent)) for job in jobs]
    sent.clear()
    room = max(budget_of(jobs[0]), request.job_bytes) - jobs[0].message_bytes(architecture)

    results = run_parallel(
        tasks,
        workers=runtime.workers,
        timeout=settings.client_timeout,
        keep_threads=bool(host.simulated_nodes),
    )
    with host.reusing(room), threads_limited_to(runtime.threads), closing(results):
        reply, tensors = _reply(jobs, results, trainer, runtime, work)
        if Allowance.given():
            _log(reply, architecture.label(jobs[0].module))
        return send(reply, tensors)


def _log(reply: TrainReply, module: str) -> None:
    """Write a round's line into a device's own log."""
    for report in reply.trained.values():
        log.info("Round %d: trained %s in %.1f s", reply.server_round, module, report.seconds)
    for reason in reply.failed.values():
        log.warning("Round %d failed: %s", reply.server_round, reason)


def _send(
    host: Host, hide: Hide, terms: Terms | None, reply: TrainReply, tensors: Tensors
) -> RecordDict:
    """Return the reply with its tensors, or with the manifest of the outbox that has them."""
    began, (reply, upload) = time.monotonic(), hide(reply, tensors)
    try:
        if not (terms and reply.trained):
            return pack(reply, arrays=flatten(dict(upload)))
        layout, manifest = host.outbox().put(upload, terms.piece_bytes)
    except (BadUpdate, WriteFailed) as error:
        if isinstance(error, WriteFailed):
            _free_disk(host)
        failed = dict.fromkeys(reply.trained, str(error))
        return pack(reply.model_copy(update={"trained": {}, "failed": failed}))
    # A streamed job's last step is computed only now.
    [(client, report)] = reply.trained.items()
    seconds = round(report.seconds + time.monotonic() - began, 3)
    peak = max(report.peak_bytes, memory.peak_bytes(torch.device("cpu")))
    report = report.model_copy(update={"seconds": seconds, "peak_bytes": peak})
    content = pack(reply.model_copy(update={"trained": {client: report}}), arrays=Flat({}, layout))
    content[OUTBOX] = ConfigRecord({"json": manifest.model_dump_json()})
    return content


def _free_disk(host: Host) -> None:
    if not host.simulated_nodes:
        host.cache().replace_changing(set())


def _received(
    host: Host, request: TrainRequest, sent: Tensors, runtime: NodeRuntime
) -> Tensors | None:
    if not host.simulated_nodes:
        return sent
    # Once for all its clients.
    return LAYER_CACHE.complete({n: t.to(runtime.device) for n, t in sent.items()}, request.cached)


@interruptible()
def digest_of_work(request: TrainRequest, sent: Tensors) -> str:
    """Return a digest of all that the members of a group are given alike."""
    [job] = request.jobs
    job = replace(job, client=0, memory_plan=PLAIN, budget="", gpu=None, limit=0, steps=0)
    common = request.model_dump_json(include={"settings", "spec", "blueprint"})
    digest = hashlib.sha256(f"{common} {job!r}".encode())
    for name, tensor in sorted(sent.items()):
        digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        digest.update(loaded(tensor).numpy().data)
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
) -> tuple[TrainReply, Tensors]:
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
    return train_reply, {name: part.values for name, part in sums.items()}


def _explain(error: Exception, job: Job, architecture: Architecture) -> str:
    if memory.is_out_of_memory(error):
        return (
            f"out of memory in module {architecture.label(job.module)}, on the budget "
            f"{job.budget}. Lower batch-size, or give this client a smaller budget"
        )
    if isinstance(error, BadUpdate):
        return f"its update was dropped: {error}"
    return f"{type(error).__name__}: {error}"
