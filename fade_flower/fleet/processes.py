"""Child processes that do not outlive their parent."""

import ctypes
import signal
import sys
from collections.abc import Callable
from functools import partial

PR_SET_PDEATHSIG = 1


def ending_with_parent() -> Callable[[], object] | None:
    """For `preexec_fn`. Otherwise a killed parent would leave a child that holds the port."""
    if sys.platform != "linux":
        return None
    return partial(ctypes.CDLL(None).prctl, PR_SET_PDEATHSIG, int(signal.SIGTERM))
