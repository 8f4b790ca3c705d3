"""Ways for a client to trade time for memory. `docs/memory.md` says which change the result.

A new way is a field of `MemoryPlan`. `local.py` applies it around the update, `passes.py` in
`core/partition` counts its bytes, and `Savings` there offers it to the planner.
"""

from dataclasses import dataclass
from typing import Literal

FrozenWeights = Literal["memory", "half", "disk", "rounded"]


@dataclass(frozen=True)
class Streaming:
    piece: int
    """In training, a layer takes so many samples at a time."""
    passing: int = 0
    """The bytes of memory for what one layer hands to the next. The rest goes through the disk."""
    resident: int = 0
    """The same for the layers' inputs, the gradients, and the weights that have moved."""


@dataclass(frozen=True)
class MemoryPlan:
    """Says how a job trades time for memory. The defaults trade none."""

    chunks: int = 1
    """The attack and the prefix take a batch in this many pieces."""
    sliced: bool = False
    """Convolutions run a few channels at a time, the attack has no folded copy of the weights,
    and the prefix is unpacked one layer at a time."""
    features_first: bool = False
    """Compute the features for all steps, then let go of the prefix before training."""
    bfloat16: bool = False
    """The attack runs in bfloat16. It is for a device whose GPU has that."""
    micro_batch: int = 0
    """A step adds up its gradient over pieces of at most so many samples. 0: in one piece."""
    recomputed: int = 0
    """So many of the model's first layers keep only their input for the backward pass."""
    recomputes_attack: bool = False
    """They do so in the attack too, and not only in training."""
    frozen_weights: FrozenWeights = "memory"
    """Where the matrices lie that the job does not train. `rounded` is a simulation's `half`."""
    norm_batch: int = 0
    """A simulation's `micro_batch`: only BatchNorm takes a batch in pieces."""
    streaming: Streaming | None = None
    """With this, the matrices that it trains lie on the disk too, and only the attack is
    `recomputed`."""

    @property
    def samples_at_once(self) -> int:
        """Return how many samples train at once, or 0 for the whole batch."""
        return self.streaming.piece if self.streaming else self.micro_batch

    @property
    def stores(self) -> bool:
        """Return whether frozen matrices come through a device's cache, and are loaded for each
        use.
        """
        return self.frozen_weights in ("half", "disk")

    @property
    def has_plain_steps(self) -> bool:
        """Return whether a step is one pass over a whole batch, through weights that are all at
        hand.
        """
        return not (self.micro_batch or self.recomputed or self.stores)

    @property
    def folds(self) -> bool:
        """Return whether the attack may keep a copy of the weights, with BatchNorm folded in."""
        return self.has_plain_steps and not self.sliced

    @property
    def arithmetic(self) -> "MemoryPlan":
        """Return a plan with only those parts of this one that make a step compute more."""
        return MemoryPlan(
            sliced=self.sliced,
            recomputed=self.recomputed,
            recomputes_attack=self.recomputes_attack,
            streaming=self.streaming and Streaming(self.streaming.piece),
        )

    def simulated(self, *, has_batch_norm: bool) -> "MemoryPlan":
        """Return the quickest plan with the same result.

        One difference remains: on a device, the attack on a micro-batch sees running statistics
        that earlier micro-batches have already moved.
        """
        return MemoryPlan(
            norm_batch=self.samples_at_once * has_batch_norm,
            frozen_weights="rounded" if self.frozen_weights == "half" else "memory",
        )


PLAIN = MemoryPlan()
