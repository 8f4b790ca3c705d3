"""A device's memory-limit: where it comes from, what it leaves a job, and what enforces it."""

import json
import os
import resource
import subprocess
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import psutil
import pytest
from helpers import CPU, TINY, metrics, summary, train, write_tree

from fade_flower import FadeError
from fade_flower.core import footprint, limits, memory
from fade_flower.core.footprint import ALLOCATOR, Allowance
from fade_flower.core.runtime_cost import job_budget
from fade_flower.core.training import engines, update
from fade_flower.fleet import folders
from fade_flower.fleet.device import watchdog
from fade_flower.fleet.device.watchdog import Overrun, Watchdog

MIB = 2**20
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")


@pytest.mark.parametrize(
    ("limit", "budget", "hard", "expected"),
    [
        ("auto", "auto", None, 750),
        ("auto", "auto", 900, 900),
        ("600MiB", "auto", 900, 600),
        ("2GiB", "auto", 900, 900),
        ("auto", "64MiB", 900, 900),
        ("auto", "64MiB", None, 0),
    ],
)
def test_the_limit_is_the_owners_or_the_containers_or_a_share(
    monkeypatch, limit, budget, hard, expected
):
    for module in (limits, folders):
        monkeypatch.setattr(module, "hard_limit", lambda: hard and hard * MIB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=1000 * MIB))
    assert folders.limit_for(limit, budget) == expected * MIB


def test_a_services_limit_is_the_lowest_above_it(tmp_path):
    for group, limit in {"slice": 700 * MIB, "slice/fade": "max"}.items():
        (tmp_path / group).mkdir()
        (tmp_path / group / "memory.max").write_text(f"{limit}\n")
        (tmp_path / group / "memory.stat").write_text("anon 1\n")
    (member := tmp_path / "cgroup").write_text("0::/slice/fade\n")
    assert limits.hard_limit(tmp_path, member) == 700 * MIB
    (tmp_path / "slice/memory.max").write_text(f"{2**62}\n")  # As version 1 says "none".
    assert limits.hard_limit(tmp_path, member) is None


@pytest.mark.parametrize(("asked", "expected"), [("auto", 128), ("64MiB", 64), ("1GiB", 128)])
def test_a_job_gets_what_the_runtime_leaves_of_the_limit(asked, expected):
    assert job_budget(asked, 550 * MIB, 419 * MIB, CPU) == expected * MIB
    with pytest.raises(FadeError, match="take 419MiB on this device, so 400MiB leaves nothing"):
        job_budget(asked, 400 * MIB, 419 * MIB, CPU)


FORKING = """
import os, sys
print(flush=True), input()
shared = b"x" * 2**26
if os.fork():
    os.wait()
else:
    own = b"y" * 2**25
    print(flush=True), input()
"""


@pytest.mark.parametrize("measure", [footprint.taken_by, footprint.least_taken_by])
def test_memory_that_a_fork_shares_counts_once(measure):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([sys.executable, "-I", "-c", FORKING], **pipes) as process:
        sizes = []
        for _ in range(2):
            process.stdout.readline()
            sizes.append(measure(Allowance(0, process.pid).family()))
            process.stdin.write(b"\n")
    assert (sizes[1] - sizes[0]) / MIB == pytest.approx(64 + 32, abs=3)


def watched(monkeypatch, *, taken=lambda look: 500, rough=None, room=500, faults_a_second=0):
    """Return the number of the look at which a job is stopped, and why."""
    look, rough = 0, rough or (lambda look: taken(look) + 100)
    monkeypatch.setattr(watchdog, "time", SimpleNamespace(monotonic=lambda: look / 4))
    monkeypatch.setattr(footprint, "least_taken_by", lambda _: taken(look) * MIB)
    monkeypatch.setattr(footprint, "roughly_taken_by", lambda _: rough(look) * MIB)
    monkeypatch.setattr(footprint, "major_faults", lambda _: look * faults_a_second / 4)
    monkeypatch.setattr(limits, "left_in_cgroups", lambda: [room * MIB])
    dog = Watchdog(Allowance(550 * MIB, os.getpid()))
    for look in range(40):
        try:
            dog.look()
        except Overrun as reason:
            return look, str(reason)
    return None


def test_a_job_is_stopped_if_it_stays_over_the_limit(monkeypatch):
    assert not watched(monkeypatch, taken=lambda look: 560 if look % 2 else 540)
    stopped = watched(monkeypatch, taken=lambda look: 560 if look > 4 else 540)
    assert stopped == (6, "it took 560MiB of its memory-limit, 550MiB")


def test_shared_pages_that_a_job_copies_are_noticed_within_two_seconds(monkeypatch):
    copying = {"taken": lambda look: 560 if look else 500, "rough": lambda look: 600}
    assert watched(monkeypatch, **copying) == (9, "it took 560MiB of its memory-limit, 550MiB")


def test_a_job_thrashes_only_if_it_waits_for_pages_and_has_no_room(monkeypatch):
    assert not watched(monkeypatch, faults_a_second=2000)  # As one that streams from a slow disk.
    assert not watched(monkeypatch, room=20, faults_a_second=4)
    look, reason = watched(monkeypatch, room=20, faults_a_second=2000)
    assert (look, "thrashed, reading 2000 pages a second" in reason) == (12, True)


def test_major_faults_are_the_kernels_count():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_majflt
    counted = footprint.major_faults([psutil.Process()])
    assert before <= counted <= resource.getrusage(resource.RUSAGE_SELF).ru_majflt


REUSING = """
import json, resource, time
from fade_flower.core import memory
from fade_flower.core.reuse import own_bytes, reusing_memory

def faults():
    before = resource.getrusage(0).ru_minflt
    for _ in range(20):
        b"x" * 2**23  # More than any gap that the imports have left in the heap.
    return resource.getrusage(0).ru_minflt - before

memory.return_freed_memory()
start, found = own_bytes(), {"faults without": faults()}
with reusing_memory(32 * 2**20):
    found["faults with"] = min(faults(), faults())
    b"x" * 2**24
    found["kept"] = own_bytes() - start
    b"x" * 2**26
    deadline = time.monotonic() + 30
    while own_bytes() - start > 32 * 2**20 and time.monotonic() < deadline:
        time.sleep(0.01)
    found["after too much"] = own_bytes() - start
    b"x" * 2**24
print(json.dumps(found | {"at the end": own_bytes() - start}))
"""


@pytest.mark.slow
def test_freed_memory_is_reused_within_the_room_and_goes_back_beyond_it():
    command = [sys.executable, "-c", REUSING]
    found = json.loads(subprocess.check_output(command, env=os.environ | ALLOCATOR))
    assert found["faults with"] < found["faults without"] / 10
    assert found["kept"] > 14 * MIB
    assert found["after too much"] <= 32 * MIB
    assert found["at the end"] < 4 * MIB


@pytest.mark.slow
@pytest.mark.parametrize(("budget", "path"), [("64MiB", "eager+bfloat16"), ("1.6MiB", "eager")])
def test_a_device_takes_the_fast_paths_that_it_has_room_for(monkeypatch, budget, path):
    for module in (engines.__name__, "fade_flower.federation.node.runtime"):
        monkeypatch.setattr(f"{module}.has_bfloat16", lambda device: True)
    node = {"partition-id": 0, "data-dir": write_tree("images"), "memory-budget": budget}
    given = {"dataset": "folder", "num-clients": 1, "clients-per-round": 1, "budgets": "full"}
    run = train("run", TINY | given | {"bfloat16-attack": True}, nodes=[node])
    assert summary(run)["training_paths"] == [path]


@pytest.mark.slow
@pytest.mark.parametrize(("budget", "threads"), [("1GiB", 6), ("130MiB", 2)])
def test_the_backward_pass_takes_all_cores_that_the_budget_has_room_for(
    monkeypatch, budget, threads
):
    """VGG-11's largest kernel takes 9 MiB, and its plan over 112 of the 130 MiB."""
    used = []
    monkeypatch.setattr(update, "threads_limited_to", lambda n: nullcontext(used.append(n)))
    node = {"partition-id": 0, "memory-budget": budget}
    node["data-dir"] = write_tree("images", shape=(32, 32, 3))
    given = {"dataset": "folder", "num-clients": 1, "clients-per-round": 1, "budgets": "full"}
    given |= {"model": "vgg11", "num-server-rounds": 1, "local-steps": 1, "epsilon": 0}
    monkeypatch.setattr(memory.torch, "get_num_threads", lambda: 6)
    monkeypatch.setattr(memory.torch, "set_num_threads", lambda count: None)
    run = train("run", TINY | given, nodes=[node])
    assert metrics(run)[0]["memory_bytes"][0] > 112 * MIB
    assert used[-1] == threads
