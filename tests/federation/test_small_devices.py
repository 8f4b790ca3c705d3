"""A device whose budget is less than the model's weights."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from flwr.app import ConfigRecord, Message, RecordDict
from helpers import ROOT, all_in, metrics, summary, tiny, train, weights, write_tree

from fade_flower import FadeError
from fade_flower.app.run_model.experiment import RunExperiment
from fade_flower.core.training.update import Update
from fade_flower.federation.node import frozen_cache
from fade_flower.federation.wire.frozen import FROZEN, LACKING

SOURCE = """
from torch import nn

def build(classes):
    widths = [48, *[400] * 12]
    layers = [nn.Linear(*pair) for pair in zip(widths, widths[1:])]
    body = [step for layer in layers for step in (layer, nn.LayerNorm(400), nn.Tanh())]
    return [nn.Flatten(), *body, nn.Linear(400, classes)]
"""
BUDGET, MATRIX = 13 * 2**19, 4 * 400 * 400
MODEL = 4 * (400 * 48 + 12 * 3 * 400 + 3 * 401) + 11 * MATRIX
GIVEN = all_in(1, model="mine:build", strategy="fade-exact", budgets=f"{BUDGET}B", local_steps=1)
GIVEN |= {"dataset": "folder", "attack-steps": 1, "evaluate-every": 0, "batch-size": 4}
CACHE = Path("state/frozen")


@pytest.fixture(autouse=True)
def _model_and_images():
    Path("mine.py").write_text(SOURCE)
    write_tree("images", shape=(4, 4, 3))


def watched(out, changes=None, *, before=lambda message: None, **config):
    """The bytes of the arrays in each message that needs the cache, by the message's type."""
    seen = {"train": [], "evaluate": []}

    def spy(app, message, context):
        if FROZEN in message.content:
            before(message)
            arrays = (
                a for record in message.content.array_records.values() for a in record.values()
            )
            seen[message.metadata.message_type].append(sum(a.numpy().nbytes for a in arrays))
        return app(message, context)

    node = {"partition-id": 0, "state-dir": "state", "data-dir": "images"} | config
    train(out, GIVEN | (changes or {}), nodes=[node], through=spy)
    return SimpleNamespace(**seen)


def test_the_model_comes_in_pieces_and_trains_as_it_would_in_memory():
    seen = watched("a", {"num-server-rounds": 1})
    assert len(seen.train) > 2
    assert max(seen.train + seen.evaluate) < 0.85 * BUDGET < MODEL == sum(seen.train)
    [line] = metrics("a")
    assert (line["bytes_down"], summary("a")["samples"] > 0) == (MODEL, True)
    assert line["memory_bytes"][0] <= BUDGET

    cut = [module.rpartition("..")[2] for module in summary("a")["partitions"]["6.5MiB"][:-1]]
    watched("b", {"num-server-rounds": 1, "budgets": "cuts=" + "+".join(cut)})
    torch.testing.assert_close(weights("a"), weights("b"), rtol=1e-4, atol=1e-6)
    assert summary("a")["robust_accuracy"] == summary("b")["robust_accuracy"]


def test_with_adapters_it_trains_them_all_and_is_sent_the_rest_once():
    seen = watched("a", {"trainable": "lora", "lora-rank": 2})
    first, second = metrics("a")
    assert first["layer_clients"] == [1] * 13
    assert seen.train[-1] == second["bytes_down"] < MATRIX
    assert first["bytes_down"] == sum(seen.train[:-1]) > MODEL


def test_float16_halves_the_pieces():
    seen = watched("a", {"compression": "float16", "num-server-rounds": 1, "budgets": "7MiB"})
    assert sum(seen.train) == metrics("a")[0]["bytes_down"] < 0.52 * MODEL
    assert len(seen.train) > 1


def test_nothing_is_written_during_a_step(monkeypatch):
    events, run, write = [], Update.run, frozen_cache.write_whole

    def noted(*arguments):
        events.append("begin")
        files = {path: path.stat().st_mtime_ns for path in Path().rglob("*") if path.is_file()}
        loss = run(*arguments)
        assert files == {p: p.stat().st_mtime_ns for p in Path().rglob("*") if p.is_file()}
        return loss

    monkeypatch.setattr(Update, "run", noted)
    monkeypatch.setattr(
        frozen_cache, "write_whole", lambda *a, **k: events.append("write") or write(*a, **k)
    )
    watched("a", {"num-server-rounds": 1})
    assert (events.count("begin"), events[0], metrics("a")[0]["clients"]) == (1, "write", [0])


def flip_a_bit():
    file = max(CACHE.iterdir(), key=os.path.getsize)
    file.write_bytes(file.read_bytes()[:-1] + b"?")


@pytest.mark.parametrize("harm", [flip_a_bit, lambda: shutil.rmtree(CACHE)])
def test_a_piece_that_is_harmed_on_the_way_is_sent_again(harm):
    given, harms = {"num-server-rounds": 1}, [harm, lambda: None]
    harmed = watched("a", given, before=lambda message: harms and harms.pop()())
    shutil.rmtree(CACHE)
    assert sum(harmed.train) > sum(watched("b", given).train)
    torch.testing.assert_close(weights("a"), weights("b"), rtol=0, atol=0)


def test_a_cache_without_room_is_refused_before_training():
    with pytest.raises(FadeError, match=r"from its disk, but its cache has room for 1MiB\. Raise"):
        watched("a", **{"cache-size": "1MiB"})
    assert not Path("a/metrics.jsonl").exists()


def test_a_device_that_never_has_enough_is_given_up():
    asked = []

    def greedy(app, message, context):
        if FROZEN not in message.content:
            return app(message, context)
        asked.append(1)
        return Message(RecordDict({LACKING: ConfigRecord()}), reply_to=message)

    with pytest.raises(FadeError, match="it asks again for frozen weights"):
        train("a", GIVEN, nodes=[{"partition-id": 0, "data-dir": "images"}], through=greedy)
    assert 3 < len(asked) <= 12


def test_what_is_hidden_from_a_library_can_be_imported_afterwards():
    source = """
import importlib.util, sys
from fade_flower.fleet.device.imports import without_extras
with without_extras("hf:any"):
    print(importlib.util.find_spec("scipy"))
print(importlib.util.find_spec("scipy").name)
"""
    printed = subprocess.check_output([sys.executable, "-c", source], cwd=ROOT, text=True)
    assert printed.split() == ["None", "scipy"]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.lengthy
def test_the_resident_memory_of_its_process_grows_by_less_than_the_weights():
    Path("wide.py").write_text(SOURCE.replace("400", "1200"))
    command = [
        sys.executable,
        ROOT / "benchmarks/memory.py",
        "rows.jsonl",
        "--models",
        "wide:build",
    ]
    command += ["--shape", "3", "4", "4", "--budgets", "32MiB", "--only", "^7", "--set"]
    subprocess.run([*command, "strategy=fade-exact", "batch-size=4"], check=True)
    row = json.loads(Path("rows.jsonl").read_text().splitlines()[0])
    assert 3 * 9 * MATRIX < row["measured"] <= row["planned"] <= 32 * 2**20 < 11 * 9 * MATRIX


@pytest.mark.slow
@pytest.mark.parametrize("has_base", [False, True])
def test_quantised_pieces_are_read_from_the_disk_as_they_would_be_from_memory(has_base):
    given = {"compression": "int4", "data-dir": "images", "budgets": "9MiB"}
    given["hold-out"] = "position"  # By content, a server fits the sets to its small classes.
    watched("start", {"num-server-rounds": 1})
    given |= {"start-weights": "start" * has_base}
    plan = RunExperiment(tiny(GIVEN | given)).plan_of(0)
    assert all(each.stores for each in plan.memory_plan.values())
    assert sum(watched("run", given).train) < MODEL * (0.27 + 0.26 * has_base)
    simulated = train("simulated", GIVEN | given | {"data-dir": "images"}, nodes=1)
    torch.testing.assert_close(weights("run"), weights(simulated), atol=1e-3, rtol=0)
