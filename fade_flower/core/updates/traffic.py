"""Which of a job's tensors travel in every round, which a node keeps, and the bytes of both."""

import math
from collections.abc import Iterable, Set
from functools import partial, reduce
from typing import NamedTuple

from torch import Tensor

from fade_flower.core.disks import DiskUse
from fade_flower.core.models.architecture import Architecture, Part, blanks_of
from fade_flower.core.options.client import Sharing
from fade_flower.core.training.job import Job
from fade_flower.core.updates.quantising import packed_shape
from fade_flower.core.updates.transforms import BASE, BASE_BITS, Transform, based, transforms_for

CHANGING = "changing@"


class Traffic(NamedTuple):
    """Holds the bytes of tensors that a client would move as a device of its own."""

    down: int
    """These bytes are sent in every round, so they leave out `cached_bytes`."""
    up: int


def cached_parts(job: Job, architecture: Architecture, sharing: Sharing) -> list[Part]:
    """Return the parts of which a node keeps frozen tensors or bases.

    No transform touches what it keeps.

    A slice of the channels, or a client's own model, is made anew in each round.
    """
    parts = () if job.sent_as("") else job.parts(architecture)
    return [part for part in parts if part.frozen or based(part, sharing)]


def cached_bytes(parts: Iterable[Part], sharing: Sharing) -> int:
    def of(part: Part) -> int:
        bases = (packed_shape(part.blanks[name], BASE_BITS) for name in based(part, sharing))
        return part.bytes - part.changing_bytes + sum(map(math.prod, bases))

    return sum(map(of, parts))


def cached_groups(parts: Iterable[Part], stored: Set[str]) -> dict[str, frozenset[str]]:
    """Return the names of the tensors that a node caches, in the groups that share a hash.

    Those are the frozen ones, and any others that are `stored`.
    """
    groups = {}
    for part in parts:
        groups[part.name] = part.frozen
        groups[CHANGING + part.name] = frozenset(part.blanks.keys() & stored) - part.frozen
    return {group: names for group, names in groups.items() if names}


def matrices_of(parts: Iterable[Part]) -> frozenset[str]:
    return frozenset[str]().union(*(part.matrices for part in parts))


def base_groups(parts: Iterable[Part], sharing: Sharing) -> dict[str, frozenset[str]]:
    named = ((part, based(part, sharing)) for part in parts)
    return {BASE + part.name: frozenset(BASE + n for n in own) for part, own in named if own}


def traffic(job: Job, architecture: Architecture, sharing: Sharing) -> Traffic:
    size_of = partial(_wire_bytes, transforms_for(sharing))
    cached = {name for part in cached_parts(job, architecture, sharing) for name in part.frozen}
    received = (
        b for p in job.received_parts(architecture) for n, b in p.blanks.items() if n not in cached
    )
    sent = job.uploads(architecture, sharing.norms).values()
    return Traffic(sum(size_of(b, False) for b in received), sum(size_of(b, True) for b in sent))


def _wire_bytes(transforms: list[Transform], blank: Tensor, up: bool) -> int:
    return reduce(lambda size, each: each.wire_bytes(blank, size, up=up), transforms, blank.nbytes)


def messages_on_disk(job: Job, architecture: Architecture, sharing: Sharing) -> DiskUse:
    """Return what a device must put on its disk of a job's download, upload and kept state."""
    if not job.memory_plan.stores:
        return DiskUse()
    parts, transforms = job.received_parts(architecture), transforms_for(sharing)
    frozen, blanks = frozenset[str]().union(*(part.frozen for part in parts)), blanks_of(parts)
    changing = job.stored(architecture) - frozen
    written = sum(_wire_bytes(transforms, blanks[name], False) for name in changing)
    kept = 0
    if job.memory_plan.streaming:
        kinds = len(job.needs.kept) if job.needs else 0
        kept = kinds * sum(blanks[name].nbytes for name in job.trainable(architecture))
        written += traffic(job, architecture, sharing).up + kept
    cached = cached_bytes(cached_parts(job, architecture, sharing), sharing)
    # The state of two earlier rounds is still there while the new one is written.
    return DiskUse(written + cached + 2 * kept, written)
