"""A node's work: it trains one client on a device, or many in a simulation."""

from collections.abc import Callable, Iterable
from contextlib import closing
from functools import partial
from threading import Event

import torch
from flwr.app import RecordDict
from torch import nn

from fade_flower import memory
from fade_flower.evaluation.accuracy import evaluate, standard_attack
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
from fade_flower.federation.sums import BadUpdate, Sums, add_into, check_sums
from fade_flower.hardware import pick_device, threads_limited_to
from fade_flower.models.architecture import Architecture, Tensors, names_of
from fade_flower.training.local import Job, Trained, Trainer
from fade_flower.training.prefix import frozen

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

    def serve(job: Job, tensors: Tensors, stop: Event) -> Result:
        trained = trainer.train(job, data.shard(job.client), tensors, stop)
        update = contribute(trained)
        check_sums(update, trained.tensors)
        return Report(samples=trained.samples, loss=trained.loss), update

    # From here on only the jobs hold the message's bytes, and each lets go of them when it can.
    sent = take_tensors(content)
    tasks = [
        partial(serve, job, {name: sent[name] for name in names_of(job.parts(architecture))})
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
    """Score the whole model on a device's held-out images, reading it in place from the message."""
    memory.return_freed_memory()
    settings = exam.settings
    device, tensors = pick_device(settings.device), take_tensors(content)
    layers = Architecture(settings.model, exam.spec, settings.norm).layers
    model = nn.Sequential(*(frozen(layer, tensors, device, lean=exam.lean) for layer in layers))
    del tensors
    data = host.data(settings, exam.spec)
    images = (data.test if exam.part == "test" else data.validation).sample(exam.samples)
    score = evaluate(model, images, standard_attack(settings.radius), device, exam.batch)
    return pack(Marks(score=score))
