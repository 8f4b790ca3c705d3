"""What must happen before Flower starts a run, where `fade` is not there to see to it.

pyproject.toml names a module of this package as the ClientApp. To check that name, `flwr run`
imports the package, and only then bundles the app and starts its SuperLink, which inherits the
environment.
"""

import ctypes
import os
import platform
import sys
from pathlib import Path

from fade_flower.app.launch.app_files import check_imports
from fade_flower.errors import FadeError
from fade_flower.fleet.proxies import exempt_loopback

exempt_loopback()
# Flower has freed its spare copies of a message by now, but glibc holds on to them. They go back to
# the system before torch is imported, which would add its own memory to theirs.
if platform.libc_ver()[0] == "glibc":
    ctypes.CDLL(None).malloc_trim(0)
if Path(sys.argv[0]).name == "flwr":  # Its ServerApp would fail with a bare ImportError.
    try:
        named = (Path(word) for word in sys.argv[2:] if os.path.isfile(f"{word}/pyproject.toml"))  # noqa: PTH113 - A word may be too long for Path.
        check_imports(next(named, Path.cwd()))
    except FadeError as error:
        sys.exit(str(error))
