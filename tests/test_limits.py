import resource
from types import SimpleNamespace

import psutil
import pytest
from helpers import CPU

from fade_flower.core import memory
from fade_flower.core.limits import left_in_cgroups

V1 = "memory.limit_in_bytes", "total_rss 300\ntotal_shmem 100\ntotal_cache 500\n"
V2 = "memory.max", "anon 300\nshmem 100\nfile 500\n"


@pytest.mark.parametrize(
    ("member", "limited", "version"),
    [
        ("0::/\n", "", V2),
        ("0::/slurm/job/step\n", "slurm/job", V2),
        ("4:memory:/slurm/job/step\n1:cpu,cpuacct:/\n0::/\n", "memory/slurm/job", V1),
        ("4:memory:/docker/as-the-host-names-it\n", "memory", V1),
    ],
)
def test_a_cgroups_limit_is_found_wherever_it_is_set(tmp_path, member, limited, version):
    (folder := tmp_path / limited).mkdir(parents=True, exist_ok=True)
    (folder / version[0]).write_text("1000\n")
    (folder / "memory.stat").write_text(version[1])
    (tmp_path / "member").write_text(member)
    assert list(left_in_cgroups(tmp_path, tmp_path / "member")) == [600]


@pytest.mark.parametrize(("kind", "left"), [(resource.RLIMIT_DATA, 700), (resource.RLIMIT_AS, 100)])
def test_free_memory_respects_ulimit(monkeypatch, kind, left):
    used, none = SimpleNamespace(data=300, vms=900), resource.RLIM_INFINITY
    monkeypatch.setattr(psutil.Process, "memory_info", lambda process: used)
    monkeypatch.setattr(
        resource, "getrlimit", lambda asked: (1000 if asked == kind else none, none)
    )
    assert memory.free_bytes(CPU) == left
