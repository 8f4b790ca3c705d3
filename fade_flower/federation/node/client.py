"""One client's job: from the tensors that it was sent, and its state, to its terms of the sums."""

import time
from threading import Event

from fade_flower.core.data.samples import Samples
from fade_flower.core.memory import peak_bytes
from fade_flower.core.models.architecture import Tensors, blanks_of
from fade_flower.core.training.job import Job
from fade_flower.core.training.local import Trained, Trainer
from fade_flower.core.updates.aggregation import rule_for
from fade_flower.core.updates.lazy import loaded
from fade_flower.core.updates.sums import Sum, Sums, check_sums
from fade_flower.core.updates.transforms import BASE, Upload, transforms_for
from fade_flower.federation.node.client_store import ClientStore
from fade_flower.federation.personal import own_norms
from fade_flower.federation.wire.messages import Report

Result = tuple[Report, Sums]


def run_job(
    job: Job,
    shard: Samples,
    tensors: Tensors,
    stop: Event,
    *,
    trainer: Trainer,
    store: ClientStore | None,
    is_alone: bool,
) -> Result:
    """Train one client, and return its report and its terms of the sums.

    This empties `tensors`, and raises BadUpdate before anything unsound is stored or sent.

    An update that `is_alone` in its reply stays packed. Any other has to be added up.
    """
    began, sharing = time.monotonic(), trainer.options.sharing
    shard = shard.for_model(tensors)
    load = store and (store.mapped if job.memory_plan.streaming else store.load)
    kept = load(job.client, job.last_round) if load else {}
    tensors |= kept
    transforms, architecture = transforms_for(sharing), trainer.architecture
    uploads = job.uploads(architecture, sharing.norms) if transforms else {}
    moving = {n for n, blank in uploads.items() if any(t.needs_start(blank) for t in transforms)}
    starts = {name: t for name, t in tensors.items() if name.removeprefix(BASE) in moving}
    for transform in transforms:
        transform.unpack(tensors, blanks_of(job.received_parts(architecture)))
        transform.receive(tensors, job.received_parts(architecture))

    if job.calibrates:
        norms = own_norms(trainer, job.client, shard, tensors, job.memory_plan)
        trained = Trained(norms, len(shard), loss=0)
    else:
        trained = trainer.train(job, shard, tensors, stop)

    if job.memory_plan.streaming and not is_alone:
        trained.tensors.update(
            {n: loaded(t).to(trainer.device) for n, t in trained.tensors.items()}
        )
    upload = Upload(job, trained.tensors, starts)
    for transform in transforms:
        transform.encode(upload)
        if not is_alone:
            transform.unpack(upload.tensors, uploads)
    update = rule_for(sharing).contribute(trained)
    check_sums(update, trained.tensors, of_changes=bool(starts))
    if store and not job.calibrates:  # Also after a module without BatchNorm: jobs name the round.
        check_sums({name: Sum.of(t, 1) for name, t in trained.kept.items()}, trained.kept)
        store.save(job.client, job.server_round, kept | trained.kept, spare=job.last_round)

    report = Report(
        samples=trained.samples,
        loss=0 if sharing.is_private else trained.loss,
        seconds=round(time.monotonic() - began, 3),
        peak_bytes=peak_bytes(trainer.device) if is_alone else 0,
        unclipped=upload.unclipped,
    )
    return report, {job.returned_as(name): part for name, part in update.items()}
