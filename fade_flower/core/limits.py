"""The limits that a container, a batch job or `ulimit` puts on this process's memory."""

import resource
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

# Of what is free, the share that `auto` takes. The rest is for other programs.
AUTO_SHARE = 0.75
CGROUP, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# For versions 2 and 1: the controller, the limit's file, and the memory that cannot be reclaimed.
CGROUP_VERSIONS = (
    ("", "memory.max", ("anon", "shmem")),
    ("memory", "memory.limit_in_bytes", ("total_rss", "total_shmem")),
)


def hard_limit(root: Path = CGROUP, membership: Path = MEMBERSHIP) -> int | None:
    """Return the limit of this process's container or service, if that is below the machine's."""
    total = psutil.virtual_memory().total
    return min((limit for limit, _ in _cgroups(root, membership) if limit < total), default=None)


def device_limit(asked: int | None) -> int:
    """Return a device's memory limit, which is never above that of its container or service.

    If neither they nor its owner set one, it is a share of the memory that is free now.
    """
    share = int(AUTO_SHARE * psutil.virtual_memory().available) // 2**20 * 2**20
    return min(filter(None, [asked, hard_limit()]), default=share)


def left_in_cgroups(root: Path = CGROUP, membership: Path = MEMBERSHIP) -> Iterator[int]:
    """Yield the bytes left in this process's group and each above. Past one, it is killed."""
    return (max(0, limit - held) for limit, held in _cgroups(root, membership))


def _cgroups(root: Path, membership: Path) -> Iterator[tuple[int, int]]:
    """Yield the limit of this process's group and of each above, and the bytes that it holds."""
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
                yield int(limit.read_text()), sum(int(used.get(key, 0)) for key in held)


def left_by_rlimits() -> int:
    """Return the bytes left by `ulimit -d` and `ulimit -v`. Past them, an allocation fails."""
    used, left = psutil.Process().memory_info(), sys.maxsize
    for kind, field in ((resource.RLIMIT_DATA, "data"), (resource.RLIMIT_AS, "vms")):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            left = min(left, max(0, limit - getattr(used, field, 0)))
    return left
