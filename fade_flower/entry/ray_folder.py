"""Ray's temporary folder holds its sockets, whose whole paths may have only 107 bytes."""

import os
import re
import tempfile
from pathlib import Path

# Ray adds up to 68 bytes, and passes the path on in commands without quoting it.
SUITS_RAY = re.compile(r"[\w/.-]{1,39}", re.ASCII)
THIS_PROCESS = Path("/proc/self")


def shorten_ray_folder() -> None:
    """Give Ray's folder a short name while this process lives. Its files stay where they were."""
    folder = Path(os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()).absolute()
    if not SUITS_RAY.fullmatch(str(folder)) and THIS_PROCESS.exists():
        folder.mkdir(parents=True, exist_ok=True)
        folder = THIS_PROCESS.resolve() / "fd" / str(os.open(folder, os.O_RDONLY))
    os.environ["RAY_TMPDIR"] = str(folder)
