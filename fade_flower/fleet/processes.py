"""Child processes that do not outlive their parent."""

import ctypes
import signal
import sys
from collections.abc import Callable
from functools import partial

PR_SET_PDEATHSIG = 1


def ending_with_parent() -> Callable[[], object] | None:
    """Return a `preexec_fn` that ends the child when its parent dies, even by a kill."""
    if sys.platform != "linux":
        return None
    return partial(ctypes.CDLL(None).prctl, PR_SET_PDEATHSIG, int(signal.SIGTERM))
