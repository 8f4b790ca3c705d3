"""Ways for a client to trade time for memory. None changes the result, beyond rounding."""

from dataclasses import dataclass


@dataclass(frozen=True)
class MemoryPlan:
    chunks: int = 1
    """The attack and the prefix take a batch in this many pieces."""
    sliced: bool = False
    """Convolutions run a few channels at a time, the attack has no folded copy of the weights,
    and the prefix is unpacked one layer at a time."""
    features_first: bool = False
    """Compute the features for all steps, then let go of the prefix before training."""
    bfloat16: bool = False
    """The attack runs in bfloat16. It is for a device whose GPU has that."""
