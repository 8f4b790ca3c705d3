"""Opening a node's reply to an order. Nothing in it is believed before it is checked."""

from collections import defaultdict
from statistics import median_low
from typing import NamedTuple

from flwr.app import Message

from fade_flower.core.models.architecture import Architecture, Tensors
from fade_flower.core.training.job import Job
from fade_flower.core.training.local import Trained
from fade_flower.core.updates.aggregation import rule_for
from fade_flower.core.updates.sums import BadUpdate, Sum, Sums, check_sums
from fade_flower.core.updates.traffic import traffic
from fade_flower.core.updates.transforms import Upload, transforms_for
from fade_flower.federation.settings import Settings
from fade_flower.federation.wire.messages import ARRAYS, TrainReply, read_reply, read_tensors

# Sums travel in float64, and each array has a short header.
BYTES_A_VALUE, SPARE_BYTES = 8, 2**16
SPARE_A_TENSOR, SPARE_IN_OUTBOX = 256, 2**20
LEAST_CAP, MOST_CAP = 2, 10


class Opened(NamedTuple):
    train_reply: TrainReply
    sums: dict[str, Sums]
    """The key is the jobs' group."""


def has_update(reply: Message) -> bool:
    try:
        return bool(read_reply(reply, TrainReply).trained)
    except BadUpdate:
        return False


def train_reply_for(jobs: list[Job], reply: Message | None) -> TrainReply:
    train_reply = read_reply(reply, TrainReply)
    if train_reply.server_round != jobs[0].server_round:
        raise BadUpdate(f"its reply is for round {train_reply.server_round}")
    if sorted([*train_reply.trained, *train_reply.failed]) != sorted(job.client for job in jobs):
        raise BadUpdate("its reply is for other clients than it was given")
    return train_reply


def open_reply(
    reply: Message | None, jobs: list[Job], architecture: Architecture, settings: Settings
) -> Opened:
    """Return a reply's sums.

    Raise BadUpdate unless it holds what these jobs were to send, and no more.
    """
    train_reply = train_reply_for(jobs, reply)
    assert reply is not None
    expected = {
        job.returned_as(name): (job.group, name, blank)
        for job in jobs
        if job.client in train_reply.trained
        for name, blank in job.uploads(architecture, settings.norm_sharing).items()
    }
    blanks = {sent: blank for sent, (*_, blank) in expected.items()}
    limit = _plain_limit(blanks)
    records = reply.content.array_records.values()
    if (size := sum(len(array.data) for record in records for array in record.values())) > limit:
        raise BadUpdate(f"its reply has {size:,} bytes, over the limit of {limit:,} for its job")
    values = read_tensors(reply.content, ARRAYS)
    for transform in transforms_for(settings.sharing):
        transform.unpack(values, blanks)
    sums = {name: Sum(v, *train_reply.factors.get(name, (0, 0))) for name, v in values.items()}
    check_sums(sums, blanks)
    by_group = defaultdict[str, Sums](dict)
    for sent, (group, name, _) in expected.items():
        by_group[group][name] = sums[sent]
    return Opened(train_reply, by_group)


def _plain_limit(blanks: Tensors) -> int:
    return SPARE_BYTES + sum(BYTES_A_VALUE * b.numel() + SPARE_A_TENSOR for b in blanks.values())


def most_bytes(job: Job, architecture: Architecture, settings: Settings) -> int:
    """Return how large a device's outbox may be for this job, with headers and padding."""
    plain = _plain_limit(job.uploads(architecture, settings.norm_sharing))
    return max(plain, 2 * traffic(job, architecture, settings.sharing).up) + SPARE_IN_OUTBOX


def samples_cap(claims: list[int]) -> int:
    """Return the most examples that one device counts for, unless `max-samples` is set.

    That is the round's median times the number of other devices, between `LEAST_CAP` and `MOST_CAP`
    medians.
    """
    return median_low(claims) * min(MOST_CAP, max(LEAST_CAP, len(claims) - 1))


def reweighed(
    opened: Opened, job: Job, samples: int, architecture: Architecture, settings: Settings
) -> Opened:
    """Return one client's reply, held to its transforms, and weighted as if it had this many
    images.
    """
    report = opened.train_reply.trained[job.client].model_copy(update={"samples": samples})
    steps = job.local_steps(settings, samples)
    blanks = job.uploads(architecture, settings.norm_sharing)
    tensors = {
        name: part.values if part.scale == part.weight else part.mean(blanks[name].dtype)
        for name, part in opened.sums[job.group].items()
    }
    for transform in transforms_for(settings.sharing):
        transform.enforce(Upload(job, tensors, starts={}))
    trainable = job.trainable(architecture)
    trained = Trained(tensors, samples, report.loss, job.recipe.effective_steps(steps), trainable)
    train_reply = opened.train_reply.model_copy(update={"trained": {job.client: report}})
    return Opened(train_reply, {job.group: rule_for(settings.sharing).contribute(trained)})
