"""What a folder holds, and a disk that is full."""

import resource
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch


def files_in(folder):
    """All that a folder holds, to show that nothing has changed."""
    paths = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


@contextmanager
def files_limited_to(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        with patch.object(sys, "dont_write_bytecode", True):  # It would leave a cut .pyc.
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
