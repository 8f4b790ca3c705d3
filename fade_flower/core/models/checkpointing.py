"""Letting a user's model train although it calls torch's `checkpoint` in the reentrant form.

That form refuses `autograd.grad`, which attacks use. It also gives its weights no gradient if its
input needs none, as at the start of a module. The other form computes the same without either
fault, but only the caller can choose it, so the function behind the reentrant form is replaced.
"""

from collections.abc import Callable
from typing import Any


def avoid_reentrant_checkpoints() -> None:
    """Have every later checkpoint in this process take the form that is not reentrant."""
    from torch.utils import checkpoint  # In torch 2.7, this imports SymPy.

    checkpoint.CheckpointFunction.apply = staticmethod(_not_reentrant)


def _not_reentrant(function: Callable[..., Any], preserve_rng_state: bool, *inputs: Any) -> Any:
    from torch.utils import checkpoint

    return checkpoint.checkpoint(
        function, *inputs, use_reentrant=False, preserve_rng_state=preserve_rng_state
    )
