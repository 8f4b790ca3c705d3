"""Frozen weights travel once, whatever becomes of a device's cache, and are counted only then."""

import json
import os
import platform
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from flwr.app import ConfigRecord, Message, RecordDict
from helpers import ROOT, all_in, checkpoint, metrics, summary, tiny, train, write_tree

from fade_flower import FadeError
from fade_flower.app.cli.plan_data import describe_plans
from fade_flower.app.launch.local_grid import LocalGrid
from fade_flower.federation.node.frozen_cache import DiskCache, memory_cache
from fade_flower.federation.wire import frozen
from fade_flower.federation.wire.frozen import (
    CACHED,
    FROZEN,
    LACKING,
    MOST_CACHED,
    cached_in,
    name_of,
)
from fade_flower.federation.wire.messages import NodeInfo, pack

SOURCE = """
from torch import nn

def build(classes):
    first, second = nn.Linear(784, 16), nn.Linear(16, 100)
    first.weight.requires_grad_(False)
    second.weight.requires_grad_(False)
    return [nn.Flatten(), first, nn.ReLU(), second, nn.ReLU(), nn.Linear(100, classes)]
"""
FIRST, SECOND = 4 * 784 * 16, 4 * 16 * 100
BOTH, CHANGING = FIRST + SECOND, 4 * (16 + 100 + 1010)
GIVEN = all_in(1, model="mine:build", budgets="full", num_server_rounds=3, local_steps=1)
GIVEN |= {"attack-steps": 1, "evaluate-every": 0}
CACHE = Path("state-0/frozen")


@pytest.fixture(autouse=True)
def _model():
    Path("mine.py").write_text(SOURCE)


def devices(count=1, **config):
    return [{"partition-id": n, "state-dir": f"state-{n}"} | config for n in range(count)]


def watched(out, changes=None, *, nodes=None, before=lambda message: None, **more):
    """The bytes of frozen tensors in each message that needs any, by the message's type."""
    seen = {"train": [], "evaluate": []}

    def spy(app, message, context):
        if FROZEN in message.content:
            before(message)
            arrays = message.content[FROZEN].values()
            seen[message.metadata.message_type].append(sum(a.numpy().nbytes for a in arrays))
        return app(message, context)

    train(out, GIVEN | (changes or {}), nodes=nodes or devices(), through=spy, **more)
    return SimpleNamespace(**seen, down=[line["bytes_down"] for line in metrics(out)])


def energy(run):
    return [json.loads(line)["energy"] for line in Path(run, "metrics.jsonl").open()]


def test_a_device_is_sent_them_once_for_all_runs():
    first = watched("a")
    assert first.train == [BOTH, 0, 0]
    assert first.down == [BOTH + CHANGING, CHANGING, CHANGING]
    assert summary("a")["energy"]["bytes_down"] == BOTH + 3 * CHANGING
    assert watched("a", {"resume": True, "num-server-rounds": 4}).train == [0]
    second = watched("b", {"learning-rate": 0.5})
    assert (second.train, second.down) == ([0, 0, 0], [CHANGING] * 3)
    assert watched("c", {"seed": 7}).train == [BOTH, 0, 0]


def test_evaluation_and_float16_use_the_same_copy():
    given = {"compression": "float16", "dataset": "folder", "evaluate-every": 1}
    nodes = devices(**{"data-dir": write_tree("images", shape=(28, 28))})
    seen = watched("a", given, nodes=nodes)
    assert (seen.train, seen.evaluate) == ([BOTH, 0, 0], [0, 0, 0, 0])
    assert seen.down[1] == 4 * (16 + 100 + 3) + 2 * 300
    assert summary("a")["samples"] > 0


def flip_a_bit():
    file = min(CACHE.iterdir(), key=os.path.getsize)
    data = file.read_bytes()
    file.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


def cut_short():
    os.truncate(min(CACHE.iterdir(), key=os.path.getsize), 100)


@pytest.mark.parametrize(
    ("harm", "again"),
    [(lambda: shutil.rmtree(CACHE), BOTH), (flip_a_bit, SECOND), (cut_short, SECOND)],
)
def test_a_device_asks_again_for_what_it_has_lost(harm, again):
    harms = [harm]
    seen = watched("a", before=lambda m: m.metadata.group_id == "2" and harms and harms.pop()())
    assert seen.train == [BOTH, 0, again, 0]
    assert seen.down[1:] == [again + 2 * CHANGING, CHANGING]
    watched("b")
    assert checkpoint("a") == checkpoint("b")


@pytest.mark.parametrize(("size", "each"), [("10 KiB", FIRST), (0, BOTH)])
def test_a_small_cache_keeps_what_fits_and_needs_no_second_message(size, each):
    assert watched("a", nodes=devices(**{"cache-size": size})).train == [BOTH, each, each]
    assert sum(map(os.path.getsize, CACHE.iterdir())) <= 10 * 1024


def test_a_cache_that_cannot_be_written_costs_only_bytes(monkeypatch, log):
    CACHE.parent.mkdir()
    CACHE.touch()  # Unlike a folder's mode, this stops root too.
    assert watched("a").train == [BOTH] * 3
    assert "Frozen weights cannot be kept" in log.text
    CACHE.unlink()
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=2**20))
    assert watched("b").train == [BOTH] * 3
    assert not list(CACHE.iterdir())


def test_a_cache_size_that_is_none_is_refused():
    with pytest.raises(FadeError, match="cache-size: 'lots' is not a size"):
        watched("a", nodes=devices(**{"cache-size": "lots"}))


def test_the_least_recently_used_go_first_and_other_files_stay():
    cache, arrays = DiskCache(CACHE, 250), [bytes([n]) * 100 for n in range(3)]
    a, b, c = names = list(map(name_of, arrays))
    cache.keep(dict(zip(names[:2], arrays, strict=False)), known=set())
    os.utime(CACHE / a, (1, 1))
    os.utime(CACHE / b, (2, 2))
    (CACHE / "notes.txt").touch()
    (CACHE / f".{b}.draft").touch()
    cache.keep({a: cache.read(a)}, known={a})
    cache.keep({c: arrays[2]}, known=set())
    assert {path.name for path in CACHE.iterdir()} == {a, c, "notes.txt"}


def test_reading_the_cache_takes_the_memory_of_the_message():
    named = frozen.FrozenArrays().of({"layer": {"a", "b"}}, {n: torch.rand(2**21) for n in "ab"})
    cache, header = DiskCache(CACHE, 2**30), node_info()
    cache.serve(pack(header, named), lambda take: RecordDict())
    (content := pack(header, named))[FROZEN].clear()
    found = {}
    tracemalloc.start()
    cache.serve(content, lambda take: found.update(take()) or RecordDict())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert sum(t.nbytes for t in found.values()) == 2**24 < peak < 1.02 * 2**24


def node_info(**more):
    facts = {"simulated_nodes": None, "memory_budget": None, "holdings": None}
    return NodeInfo(partition_id=0, device="cpu", **facts, **more)


@pytest.mark.parametrize(
    "names", [["../../key"], "text", [7], [f"{0:064x}-{n}" for n in range(MOST_CACHED + 1)]]
)
def test_what_a_device_says_it_holds_is_checked_and_bounded(names):
    assert cached_in(RecordDict({CACHED: ConfigRecord({"names": names})})) == set()
    with pytest.raises(ValueError, match="cached"):
        node_info(cached=names)


def test_a_device_that_keeps_asking_is_left_out(log):
    asked = []

    def greedy(app, message, context):
        if FROZEN not in message.content or context.node_config["partition-id"]:
            return app(message, context)
        asked.append(message.metadata.group_id)
        return Message(RecordDict({LACKING: ConfigRecord()}), reply_to=message)

    run = train("a", GIVEN | all_in(2, num_server_rounds=1), nodes=devices(2), through=greedy)
    assert (asked, metrics(run)[0]["failed_clients"]) == (["1"] * 3, [0])
    assert "it asks again for frozen weights that it was sent" in log.text


def test_a_device_whose_reply_is_lost_is_not_sent_them_again():
    class Deaf(LocalGrid):
        def pull_messages(self, ids):
            replies = super().pull_messages(ids)
            if any(
                r.metadata.group_id == "1" and r.metadata.src_node_id == min(self.nodes)
                for r in replies
            ):
                raise ConnectionError
            return replies

    seen = watched("a", all_in(2, num_server_rounds=2), nodes=devices(2), grid=Deaf)
    assert seen.train == [BOTH, BOTH, 0, 0]
    assert len(metrics("a")[0]["failed_clients"]) == 1
    assert [entry["bytes_down"] for entry in energy("a")[0]["clients"]] == [BOTH + CHANGING] * 2


def test_under_secure_aggregation_too_a_device_gets_them_once_or_asks():
    def lose(message):
        if message.metadata.group_id == "3" and not lost:
            lost.append(shutil.rmtree(CACHE))

    lost = []
    seen = watched("a", all_in(3, secure_aggregation=True), nodes=devices(3), before=lose)
    assert seen.train == [BOTH] * 3 + [0] * 6 + [BOTH]
    assert [line["clients"] for line in metrics("a")] == [[0, 1, 2]] * 3


def test_simulated_nodes_get_them_once_and_again_if_their_process_lacks_them():
    given = all_in(2, test_samples=200)
    seen = watched("a", given, nodes=2)
    assert (seen.train, seen.evaluate) == ([BOTH, BOTH, 0, 0, 0, 0], [0, 0])
    forgetful = watched("b", given, nodes=2, before=lambda message: memory_cache.cache_clear())
    assert forgetful.train == [BOTH, BOTH, *[0, 0, BOTH, BOTH] * 2]
    assert (checkpoint("a"), seen.down) == (checkpoint("b"), forgetful.down)


def test_the_server_hashes_them_once(monkeypatch):
    hashed = []
    monkeypatch.setattr(frozen, "name_of", lambda data: hashed.append(data) or name_of(data))
    watched("a", all_in(2, test_samples=200), nodes=2)
    assert len(hashed) == 2


def test_weights_that_a_strategy_changes_are_named_anew():
    arrays, groups = frozen.FrozenArrays(), {"layer": {"w"}}
    names = [arrays.of(groups, {"w": torch.tensor([value])}).names for value in (1.0, 1.0, 2.0)]
    assert names[0] == names[1] != names[2]


def test_a_simulated_client_counts_each_layer_once_also_across_a_resume(script):
    script(lambda call, name, tensor: tensor)
    given = GIVEN | {"num-clients": 4, "clients-per-round": 2, "budgets": "3-modules"}
    whole = train("whole", given | {"num-server-rounds": 8})
    train("parts", given | {"schedule-rounds": 8})
    parts = train("parts", {"resume": True, "num-server-rounds": 8}, base={})
    assert [e["clients"] for e in energy(parts)] == [e["clients"] for e in energy(whole)]

    # The biases up to a module's end, and the head or the last layer.
    changing = {1: 4 * (16 + 170), 2: CHANGING, 3: CHANGING}
    held, upto = dict.fromkeys(range(4), 0), {1: FIRST, 2: BOTH, 3: BOTH}
    for line in metrics(whole):
        expected = 0
        for client, stop in zip(line["clients"], line["module_stops"], strict=True):
            expected += changing[stop] + max(0, upto[stop] - held[client])
            held[client] = max(held[client], upto[stop])
        assert line["bytes_down"] == expected


def test_a_private_run_counts_what_is_expected_and_names_nobody():
    given = GIVEN | {"num-clients": 4, "clients-per-round": 2, "dp-noise-multiplier": 1}
    run = train("a", given | {"norm": "group"})
    # Half of the clients that have never been sampled are new in each round.
    assert [line["bytes_down"] - 2 * CHANGING for line in metrics(run)] == [
        2 * BOTH,
        BOTH,
        BOTH / 2,
    ]
    assert "frozen" not in (run / "metrics.jsonl").read_text()


def test_the_plan_counts_them_apart():
    whole = describe_plans(tiny(GIVEN))["whole_model"]
    assert (whole["download_bytes"], whole["frozen_bytes"]) == (CHANGING, BOTH)


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="Only glibc's heap is trimmed.")
def test_the_spare_copies_of_a_large_message_leave_before_torch_comes():
    source = """
import sys, psutil
bytes(2**24)  # Once this is freed, glibc takes smaller blocks from its heap.
blocks = [b"x" * 2**22 for _ in range(80)]
del blocks[::2]
before = psutil.Process().memory_info().rss
import fade_flower.entry
print((before - psutil.Process().memory_info().rss) // 2**20, "torch" in sys.modules)
"""
    freed, has_torch = subprocess.check_output([sys.executable, "-c", source], cwd=ROOT).split()
    assert int(freed) > 40
    assert has_torch == b"False"
