"""A node's work: it trains one client on a device, or many in a simulation."""

import math
from collections.abc import Callable, Iterable
from contextlib import closing
from functools import partial
from threading import Event

import numpy as np
import torch
from flwr.app import RecordDict

from fade_flower import memory
from fade_flower.evaluation.accuracy import Pgd, Score, Subject, standard_attack
from fade_flower.evaluation.bench import Bench, Subjects, one_model
from fade_flower.evaluation.personal import own_norms, personal_subjects
from fade_flower.federation.hosting import Host
from fade_flower.federation.lanes import side_by_side
from fade_flower.federation.messages import (
    Exam,
    Marks,
    Order,
    Receipt,
    Report,
    encode,
    pack,
    take_tensors,
)
from fade_flower.federation.sums import BadUpdate, Sum, Sums, add_into, check_sums
from fade_flower.hardware import pick_device, threads_limited_to
from fade_flower.models.architecture import Architecture, Tensors, names_of
from fade_flower.training.job import Job
from fade_flower.training.local import Trained, Trainer
from fade_flower.training.prefix import frozen_model
from fade_flower.training.tactics import Tactics

Contribute = Callable[[Trained], Sums]
"""A strategy's client half."""
Result = tuple[Report, Sums]


def train(host: Host, order: Order, content: RecordDict, contribute: Contribute) -> RecordDict:
    """Run the jobs and add up the updates, checking each, so that one NaN costs one client."""
    (memory.keep_freed_memory if host.simulated_nodes else memory.return_freed_memory)()
    settings = order.settings
    architecture = Architecture(settings.model, order.spec, settings.norm)
    trainer = Trainer(settings, architecture, pick_device(settings.device))
    data = host.data(settings, order.spec)
    store = host.store(order.store) if order.store else None

    def serve(job: Job, tensors: Tensors, stop: Event) -> Result:
        shard = data.shard(job.client)
        kept = store.load(job.client, job.last_round) if store else {}
        tensors |= {name: tensor for name, tensor in kept.items() if name in tensors}
        if job.census:
            norms = own_norms(trainer, job.client, shard, tensors, job.tactics)
            trained = Trained(norms, len(shard), loss=0)
        else:
            trained = trainer.train(job, shard, tensors, stop)
        update = contribute(trained)
        check_sums(update, trained.tensors)
        if store and trained.kept:
            check_sums({name: Sum.of(t, 1) for name, t in trained.kept.items()}, trained.kept)
            store.save(job.client, job.server_round, kept | trained.kept, spare=job.last_round)
        named = {job.returned_as(name): part for name, part in update.items()}
        return Report(samples=trained.samples, loss=trained.loss), named

    # From here on only the jobs hold the message's bytes, and each lets go of them when it can.
    sent = take_tensors(content)
    tasks = [
        partial(serve, job, {n: sent[job.sent_as(n)] for n in names_of(job.parts(architecture))})
        for job in order.jobs
    ]
    sent.clear()

    # One thread for each simulated client is the quickest, and rounds alike on any node.
    cores = torch.get_num_threads()
    threads = 1 if host.simulated_nodes else cores
    lanes = 1 if trainer.device.type == "cuda" else cores // threads
    results = side_by_side(tasks, lanes=lanes, timeout=settings.client_timeout)
    with threads_limited_to(threads), closing(results):
        return _reply(order.jobs, results, architecture)


def _reply(
    jobs: list[Job], results: Iterable[Result | Exception], architecture: Architecture
) -> RecordDict:
    sums: Sums = {}
    reports, failures = {}, {}
    for job, result in zip(jobs, results, strict=True):
        if isinstance(result, Exception):
            failures[job.client] = _explain(result, job, architecture)
        else:
            reports[job.client], update = result
            add_into(sums, update)
    receipt = Receipt(
        server_round=jobs[0].server_round,
        trained=reports,
        failed=failures,
        factors={name: (part.scale, part.weight) for name, part in sums.items()},
    )
    return pack(receipt, arrays=encode({name: part.values for name, part in sums.items()}))


def _explain(error: Exception, job: Job, architecture: Architecture) -> str:
    if memory.is_out_of_memory(error):
        return (
            f"out of memory in module {architecture.label(job.module)}, on the budget "
            f"{job.budget}. Lower batch-size, or give this client a smaller budget"
        )
    if isinstance(error, BadUpdate):
        return f"its update was dropped: {error}"
    return f"{type(error).__name__}: {error}"


def examine(host: Host, exam: Exam, content: RecordDict) -> RecordDict:
    """Score the whole model on held-out images, reading it in place from the message."""
    (memory.keep_freed_memory if host.simulated_nodes else memory.return_freed_memory)()
    settings = exam.settings
    device, tensors = pick_device(settings.device), take_tensors(content)
    architecture = Architecture(settings.model, exam.spec, settings.norm)
    data = host.data(settings, exam.spec)
    images = (data.test if exam.part == "test" else data.validation).sample(exam.samples)
    subjects: Subjects
    if settings.is_personal:
        store = host.store(exam.store) if exam.store else None
        tactics = Tactics(math.ceil(settings.batch_size / exam.batch), exam.lean)
        subjects = partial(
            personal_subjects,
            Trainer(settings, architecture, device),
            data,
            shared=tensors,
            kept=lambda client: store.load(client, exam.clients[client]) if store else {},
            clients=exam.clients,
            tactics=tactics,
        )
    else:
        model = frozen_model(architecture.layers, tensors, device, lean=exam.lean)
        subjects = one_model(Subject(model))
    del tensors
    verdicts = Bench(subjects, images, device).judge(
        Pgd(standard_attack(settings.radius)), exam.batch
    )
    if settings.is_personal:
        verdicts = verdicts[np.isin(data.owners_of(images), list(exam.clients))]
    return pack(Marks(score=Score.of(verdicts)))
