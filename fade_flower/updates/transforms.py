"""What becomes of an update between a client's training and the server's rule.

Transforms stack. Their client halves run in order, and their server halves in reverse.
"""

from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from fade_flower.models.architecture import Architecture, Part, Tensors
from fade_flower.settings import Settings
from fade_flower.training.job import Job
from fade_flower.training.stored import Stored
from fade_flower.updates.sums import Sums, is_variance

# So that rounding to float32 cannot carry an update back over the norm.
JUST_UNDER = 1 - 1e-6
# Flower quantises and masks in 64 bits, and makes a new array at each step.
COPIES_IN_MASKING = 23
# An array ends soon after this size, since Flower holds three copies of one while it receives it.
ARRAY_BYTES = 8 * 2**20
CHANGING = "changing@"


@dataclass
class Upload:
    job: Job
    tensors: Tensors
    starts: Tensors
    """As they arrived: those that some transform `needs_start` of."""
    unclipped: bool = True


class Sizes(NamedTuple):
    """Of a job's tensors, in bytes."""

    received: int
    """Beside those that it uploads."""
    uploaded: int
    largest: int


class Transform:
    """Each method leaves things as they are, unless it is overridden."""

    def download(self, tensors: Tensors) -> Tensors:
        """On the server: the model's tensors, as they are sent."""
        return tensors

    def needs_start(self, blank: Tensor) -> bool:
        return False

    def receive(self, tensors: Tensors, parts: Iterable[Part]) -> None:
        """On the client, in place: make what arrived fit to train."""

    def encode(self, upload: Upload) -> None:
        """The client half, in place."""

    def enforce(self, upload: Upload) -> None:
        """On the server, in place: hold one device's update to what `encode` would have sent."""

    def decode(self, sums: Sums, starts: Mapping[str, Tensor]) -> None:
        """The server half, in place, on the sums of all clients' updates."""

    def wire_bytes(self, blank: Tensor, size: int, *, up: bool) -> int:
        """Of one tensor, which has this size after the transforms before."""
        return size

    def memory(self, peak: int, sizes: Sizes) -> int:
        """A client's peak bytes, if they are `peak` without this."""
        return peak


class Delta(Transform):
    """A tensor travels as how far it has moved, and the server adds that to its own."""

    def needs_start(self, blank: Tensor) -> bool:
        return True

    def encode(self, upload: Upload) -> None:
        for name in upload.tensors.keys() & upload.starts.keys():
            tensor, start = upload.tensors[name], upload.starts[name]
            if start.is_floating_point():
                upload.tensors[name] = tensor.sub_(start.to(tensor.device)).to(start.dtype)
            else:  # The change of a flag or of a byte does not fit its type.
                upload.tensors[name] = tensor.long() - start.to(tensor.device).long()

    def decode(self, sums: Sums, starts: Mapping[str, Tensor]) -> None:
        sums |= {n: sums[n].added_to(starts[n]) for n in sums if self.needs_start(starts[n])}
        for name in sums:
            if is_variance(name) and self.needs_start(
                starts[name]
            ):  # Rounding can take it below 0.
                sums[name].values.clamp_(min=0)

    def memory(self, peak: int, sizes: Sizes) -> int:
        """The start is kept, and a norm is taken in float64."""
        return max(peak, 2 * (sizes.uploaded + sizes.largest)) + sizes.uploaded


class Float16(Delta):
    """Weights go down in float16, and come back as their change, in float16.

    So a step smaller than float16's spacing is not lost. Biases and norms stay in float32: they
    are few, and a variance may not fit.
    """

    def needs_start(self, blank: Tensor) -> bool:
        return blank.ndim > 1 and blank.dtype == torch.float32

    def download(self, tensors: Tensors) -> Tensors:
        return {name: t.half() if self.needs_start(t) else t for name, t in tensors.items()}

    def receive(self, tensors: Tensors, parts: Iterable[Part]) -> None:
        # One at a time, so that a message's bytes are freed as it goes.
        for name, blank in (pair for part in parts for pair in part.blanks.items()):
            if not isinstance(tensors[name], Stored):
                tensors[name] = tensors[name].to(blank.dtype)

    def wire_bytes(self, blank: Tensor, size: int, *, up: bool) -> int:
        return size // 2 if self.needs_start(blank) else size

    def memory(self, peak: int, sizes: Sizes) -> int:
        """What arrived is widened, and the start is kept."""
        return max(peak, sizes.received * 3 // 2 + sizes.uploaded) + sizes.uploaded // 2


class Clip(Transform):
    """Shortens all changes together to the job's `clipping_norm`, in L2."""

    def encode(self, upload: Upload) -> None:
        changes, norm = upload.tensors, upload.job.clipping_norm
        floats = [name for name, change in changes.items() if change.is_floating_point()]
        lengths = [changes[name].flatten().double().norm() for name in floats]
        upload.unclipped = (length := float(torch.stack(lengths).norm())) <= norm
        for name in () if upload.unclipped else floats:
            changes[name] = changes[name].float() * (JUST_UNDER * norm / length)

    enforce = encode


class Masking(Transform):
    """What secure aggregation costs a client. Its collector does the masking."""

    def wire_bytes(self, blank: Tensor, size: int, *, up: bool) -> int:
        return 8 * blank.numel() if up else size

    def memory(self, peak: int, sizes: Sizes) -> int:
        return max(peak, COPIES_IN_MASKING * sizes.uploaded)


def transforms_for(settings: Settings) -> list[Transform]:
    """Differential privacy adds its noise to these, on the server."""
    wanted = {
        Float16: settings.half_transfer,
        Delta: settings.sends_changes,
        Clip: settings.is_private,
        Masking: settings.secure_aggregation,
    }
    return [kind() for kind, is_wanted in wanted.items() if is_wanted]


class Traffic(NamedTuple):
    """The bytes of tensors that a client would move as a device of its own."""

    down: int
    """In every round, and so without `frozen_bytes`."""
    up: int


def cached_parts(job: Job, architecture: Architecture) -> list[Part]:
    """Those whose frozen tensors a node keeps. They travel whole, and no transform touches them.

    A slice of the channels, or a client's own model, is made anew in each round.
    """
    return [] if job.sent_as("") else [part for part in job.parts(architecture) if part.frozen]


def cached_groups(
    parts: Iterable[Part], trainable: Set[str] = frozenset(), *, stored: bool
) -> dict[str, frozenset[str]]:
    """The names of the tensors that go through a node's cache, in the groups that share a hash.

    If they are `stored`, so do the matrices that other clients train.
    """
    groups = {}
    for part in parts:
        groups[part.name] = part.frozen
        if stored:
            groups[CHANGING + part.name] = part.matrices - part.frozen - trainable
    return {group: names for group, names in groups.items() if names}


def frozen_bytes(parts: Iterable[Part]) -> int:
    return sum(part.bytes - part.changing_bytes for part in parts)


def traffic(job: Job, architecture: Architecture, settings: Settings) -> Traffic:
    transforms = transforms_for(settings)

    def size_of(blank: Tensor, up: bool) -> int:
        return reduce(
            lambda size, each: each.wire_bytes(blank, size, up=up), transforms, blank.nbytes
        )

    cached = {name for part in cached_parts(job, architecture) for name in part.frozen}
    received = (b for p in job.parts(architecture) for n, b in p.blanks.items() if n not in cached)
    sent = job.uploads(architecture, settings.norm_sharing).values()
    return Traffic(sum(size_of(b, False) for b in received), sum(size_of(b, True) for b in sent))
