"""The limits that a container, a batch job or `ulimit` puts on this process's memory."""

import resource
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

CGROUP, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# For versions 2 and 1: the controller, the limit's file, and the memory that cannot be reclaimed.
CGROUP_VERSIONS = (
    ("", "memory.max", ("anon", "shmem")),
    ("memory", "memory.limit_in_bytes", ("total_rss", "total_shmem")),
)


def left_in_cgroups(root: Path = CGROUP, membership: Path = MEMBERSHIP) -> Iterator[int]:
    """Bytes under the limits of this process's group and those above. Past one, it is killed."""
    lines = membership.read_text().splitlines() if membership.exists() else []
    groups = {
        controller: path
        for _, controllers, path in (line.split(":", 2) for line in lines)
        for controller in controllers.split(",")
    }
    for controller, limit_file, held in CGROUP_VERSIONS:
        own = PurePosixPath(groups.get(controller, "/")).relative_to("/")
        for folder in (root / controller / group for group in (own, *own.parents)):
            if (limit := folder / limit_file).exists() and limit.read_text().strip().isdigit():
                used = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                yield max(0, int(limit.read_text()) - sum(int(used.get(key, 0)) for key in held))


def left_by_rlimits() -> int:
    """Bytes under `ulimit -d` and `ulimit -v`. Past them, an allocation fails with an error."""
    used, left = psutil.Process().memory_info(), sys.maxsize
    for kind, field in ((resource.RLIMIT_DATA, "data"), (resource.RLIMIT_AS, "vms")):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            left = min(left, max(0, limit - getattr(used, field, 0)))
    return left
