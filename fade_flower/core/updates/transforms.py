"""What becomes of an update between a client's training and the server's rule.

Transforms stack. Their client halves run in order, and their server halves in reverse.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from fade_flower.core.models.architecture import SERVER_STATE, Part, Tensors
from fade_flower.core.options.client import Sharing
from fade_flower.core.training.job import Job
from fade_flower.core.training.stored import Stored
from fade_flower.core.updates.lazy import applied, loaded
from fade_flower.core.updates.quantising import packed_shape, quantised, restored
from fade_flower.core.updates.sums import BadUpdate, Sums, is_variance

# So that rounding to float32 cannot carry an update back over the norm.
JUST_UNDER = 1 - 1e-6
# An array ends soon after this size, since Flower holds three copies of one while it receives it.
ARRAY_BYTES = 8 * 2**20
SMALL_TENSOR = 4096
BASE, BASE_BITS = f"{SERVER_STATE}base/", 8
"""A weight's base is its value at the start of the run. It travels once, under this prefix."""


@dataclass
class Upload:
    job: Job
    tensors: Tensors
    starts: Tensors
    """These are the tensors as they arrived, where some transform `needs_start`."""
    unclipped: bool = True


class Sizes(NamedTuple):
    """Holds the sizes of a job's tensors, in bytes."""

    received: int
    """This counts what it receives beside the tensors that it uploads."""
    uploaded: int
    largest: int


class Transform:
    """A transform changes tensors on their way to a client and back.

    Each method leaves things as they are, unless it is overridden.

    `decode` is given weighted sums, so it must be linear. Anything that is not, such as quantising,
    is undone for each update in `unpack`. `wire_bytes` and `memory` tell the planner the cost.
    Extend `Delta` to work on changes rather than weights.
    """

    loading: float = 1
    """The memory that a stored weight takes while it is read, in its own size."""

    def download(self, tensors: Tensors, bases: Tensors) -> Tensors:
        """Return the model's tensors as the server sends them."""
        return tensors

    def unpack(self, tensors: Tensors, blanks: Tensors) -> None:
        """Give what arrived the shape of its blank, in place and on either side."""

    def needs_start(self, blank: Tensor) -> bool:
        return False

    def receive(self, tensors: Tensors, parts: Iterable[Part]) -> None:
        """Make what arrived on the client fit to train, in place."""

    def encode(self, upload: Upload) -> None:
        """Apply the client half to an update, in place."""

    def enforce(self, upload: Upload) -> None:
        """Hold one device's update to what `encode` would have sent, in place on the server."""

    def decode(self, sums: Sums, starts: Mapping[str, Tensor]) -> None:
        """Apply the server half to the sums of all clients' updates, in place."""

    def wire_bytes(self, blank: Tensor, size: int, *, up: bool) -> int:
        """Return the bytes in which a tensor travels, given its size after earlier transforms."""
        return size

    def memory(self, peak: int, sizes: Sizes) -> int:
        """Return a client's peak bytes, if they are `peak` without this transform."""
        return peak

    def streamed_memory(self, peak: int, sizes: Sizes) -> int:
        """Return the peak of a streamed job, whose `peak` has room to encode a single matrix."""
        return peak


class Delta(Transform):
    """A tensor travels as how far it has moved, and the server adds that to its own."""

    def needs_start(self, blank: Tensor) -> bool:
        return True

    def encode(self, upload: Upload) -> None:
        for name in upload.tensors.keys() & upload.starts.keys():
            tensor, start = upload.tensors[name], upload.starts[name]
            if start.is_floating_point():
                upload.tensors[name] = applied(partial(_change_from, start), tensor, start.dtype)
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
        """Return the peak, given that the start is kept and that a norm is taken in float64."""
        return max(peak, 2 * (sizes.uploaded + sizes.largest)) + sizes.uploaded


class Float16(Delta):
    """Weights go down in float16, and come back as their change, in float16.

    So a step smaller than float16's spacing is not lost. Biases and norms stay in float32: they
    are few, and a variance may not fit.
    """

    loading = 1.5

    def needs_start(self, blank: Tensor) -> bool:
        return _is_matrix(blank)

    def download(self, tensors: Tensors, bases: Tensors) -> Tensors:
        return {name: t.half() if self.needs_start(t) else t for name, t in tensors.items()}

    def receive(self, tensors: Tensors, parts: Iterable[Part]) -> None:
        # One at a time, so that a message's bytes are freed as it goes.
        for name, blank in (pair for part in parts for pair in part.blanks.items()):
            if not isinstance(tensors[name], Stored):
                tensors[name] = tensors[name].to(blank.dtype)

    def wire_bytes(self, blank: Tensor, size: int, *, up: bool) -> int:
        return size // 2 if self.needs_start(blank) else size

    def memory(self, peak: int, sizes: Sizes) -> int:
        """Return the peak, given that what arrived is widened and that the start is kept."""
        return max(peak, sizes.received * 3 // 2 + sizes.uploaded) + sizes.uploaded // 2


@dataclass
class Quantised(Delta):
    """Weights go down as their change from a base, and come back as their change in the round.

    The server keeps the exact weights, so what a download rounds off is in the next one again.
    Rounding has no bias in either direction, so neither side has a residual to keep.

    Biases and norms stay in float32. Trainable weights that start from pretrained ones travel once
    in 8 bits, as their base, and after that only their change does.
    """

    bits: int
    has_bases: bool
    loading = 3

    def needs_start(self, blank: Tensor) -> bool:
        return _is_matrix(blank)

    def download(self, tensors: Tensors, bases: Tensors) -> Tensors:
        def packed(name: str, tensor: Tensor) -> Tensor:
            change = tensor - restored(bases[name], tensor) if name in bases else tensor
            return quantised(change, self._bits_for(tensor))

        return {n: packed(n, t) if _is_matrix(t) else t for n, t in tensors.items()}

    def unpack(self, tensors: Tensors, blanks: Tensors) -> None:
        for name in blanks.keys() & tensors.keys():
            blank, packed = blanks[name], tensors[name]
            if not (_is_matrix(blank) and packed.dtype == torch.uint8):
                continue
            if packed.shape != packed_shape(blank, bits := self._bits_for(blank)):
                raise BadUpdate(f"{name} has not the size that {bits} bits a value take")
            terms = [packed, *([tensors.pop(BASE + name)] if BASE + name in tensors else [])]
            load = partial(_restored_sum, terms, blank)
            tensors[name] = Stored.made_by(load, blank) if isinstance(packed, Stored) else load()

    def encode(self, upload: Upload) -> None:
        for name in sorted(upload.starts.keys() & upload.tensors.keys()):
            tensor = upload.tensors[name]
            self.unpack(upload.starts, {name: tensor})
            bits = self._bits_for(tensor)
            pack = partial(_packed_change, upload.starts.pop(name), bits)
            upload.tensors[name] = applied(pack, tensor, torch.uint8, packed_shape(tensor, bits))

    def wire_bytes(self, blank: Tensor, size: int, *, up: bool) -> int:
        return math.prod(packed_shape(blank, self._bits_for(blank))) if _is_matrix(blank) else size

    def _bits_for(self, blank: Tensor) -> int:
        """Return the bits for each of this tensor's values.

        A small tensor, such as the first layer's, has few values to average its errors over.
        """
        return self.bits if blank.numel() >= SMALL_TENSOR else 8

    def memory(self, peak: int, sizes: Sizes) -> int:
        """Return the peak bytes with quantising.

        What arrived is restored beside its codes and bases, and those of the start are kept.
        """
        packed = (self.bits + BASE_BITS * self.has_bases) / 31  # With the blocks' steps.
        ends = (1 + packed) * (sizes.received + sizes.uploaded) + 3 * sizes.largest
        return math.ceil(max(peak + packed * sizes.uploaded, ends))


def _is_matrix(blank: Tensor) -> bool:
    return blank.ndim > 1 and blank.dtype == torch.float32


def _change_from(start: Tensor, tensor: Tensor) -> Tensor:
    return tensor.sub_(loaded(start).to(tensor.device)).to(start.dtype)


def _packed_change(start: Tensor, bits: int, tensor: Tensor) -> Tensor:
    return quantised(_change_from(start, tensor), bits)


def _restored_sum(terms: list[Tensor], blank: Tensor) -> Tensor:
    first, *others = (restored(t.clone() if isinstance(t, Stored) else t, blank) for t in terms)
    return first.add_(others[0]) if others else first


def based(part: Part, sharing: Sharing) -> frozenset[str]:
    """Return the names of the weights that have a base."""
    if part.is_head or not sharing.has_bases:
        return frozenset()
    return frozenset(name for name in part.trainable if _is_matrix(part.blanks[name]))


def lacking_bases(parts: Iterable[Part], sharing: Sharing, tensors: Tensors) -> Tensors:
    """Return the bases that the server's tensors do not hold yet."""
    names = (name for part in parts for name in sorted(based(part, sharing)))
    return {BASE + n: quantised(tensors[n], BASE_BITS) for n in names if BASE + n not in tensors}


@dataclass
class Clip(Transform):
    """Shortens all changes together to the job's `clipping_norm`, in L2."""

    is_in_group: bool = False

    def encode(self, upload: Upload) -> None:
        changes, norm = upload.tensors, upload.job.clipping_norm
        floats = [name for name, change in changes.items() if change.is_floating_point()]
        lengths = [changes[name].flatten().double().norm().cpu() for name in floats]
        upload.unclipped = (length := float(torch.stack(lengths).norm())) <= norm

        def shortened(change: Tensor) -> Tensor:
            change = change.float() * (JUST_UNDER * norm / length)
            # As a dropout it could end its whole group, which moves the sum by more than the norm.
            return change.zero_() if self.is_in_group and not math.isfinite(length) else change

        for name in () if upload.unclipped else floats:
            changes[name] = applied(shortened, changes[name], torch.float32)

    enforce = encode


@dataclass
class Hidden(Transform):
    """Says what masking or encryption costs a client. Its collector does the work."""

    bytes_a_value: int
    copies: int
    """The most memory that it takes, in the size of the update."""
    is_piecewise: bool = False
    """A streamed job does it a tensor at a time."""

    def wire_bytes(self, blank: Tensor, size: int, *, up: bool) -> int:
        return self.bytes_a_value * blank.numel() if up else size

    def memory(self, peak: int, sizes: Sizes) -> int:
        return max(peak, self.copies * sizes.uploaded)

    def streamed_memory(self, peak: int, sizes: Sizes) -> int:
        return peak if self.is_piecewise else self.memory(peak, sizes)


# Flower holds a second copy of a reply while it sends it.
MASKED, ENCRYPTED = Hidden(4, copies=3, is_piecewise=True), Hidden(32, copies=18)


def transforms_for(sharing: Sharing) -> list[Transform]:
    """Return the transforms that the settings ask for, in the client's order.

    Differential privacy adds its noise to these, on the server.
    """
    bits = sharing.quantised_bits
    wanted = (
        (Float16(), sharing.compression == "float16"),
        (Quantised(bits, sharing.has_bases), bits),
        (Delta(), sharing.sends_changes),
        (Clip(bool(sharing.hidden_by)), sharing.is_private),
        (MASKED, sharing.hidden_by == "secure-aggregation"),
        (ENCRYPTED, sharing.hidden_by == "encryption"),
    )
    return [transform for transform, is_wanted in wanted if is_wanted]
