"""Devices that train every weight from their disks: pieces in and out, and the disk's limits.

Expected models come from the same devices with no budget, which get and send one message.
"""

import json
import logging
import stat
import time
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from disk import files_limited_to
from flwr.app import ConfigRecord, Error, Message
from helpers import all_in, metrics, summary, train, weights, write_tree
from safetensors.torch import load_file

from fade_flower import FadeError
from fade_flower.app.launch.local_grid import LocalGrid
from fade_flower.core.training.local import Trainer
from fade_flower.core.updates import aggregation
from fade_flower.federation.node import hosting, ledger, state_file
from fade_flower.federation.node.outbox import Outbox
from fade_flower.federation.server import exchange, roster, spool
from fade_flower.federation.server.status import STATUS_VARIABLE, Devices
from fade_flower.federation.wire.error_codes import ErrorCode
from fade_flower.federation.wire.frozen import FROZEN
from fade_flower.federation.wire.held_back import DAY
from fade_flower.federation.wire.outbox import FETCH, OUTBOX, fetch_request, piece_in, piece_reply

SOURCE = """
from torch import nn

def build(classes):
    widths = [48, *[300] * 16]
    layers = [nn.Linear(*pair) for pair in zip(widths, widths[1:])]
    body = [step for layer in layers for step in (layer, nn.LayerNorm(300), nn.Tanh())]
    return [nn.Flatten(), *body, nn.Linear(300, classes)]
"""
MODEL = 4 * (300 * 48 + 16 * 3 * 300 + 3 * 301 + 15 * 300 * 300)
BUDGET, ONCE = 8 * 2**20, {"num-server-rounds": 1}
GIVEN = {"model": "mine:build", "strategy": "fade-auto", "dataset": "folder", "budgets": "full"}
GIVEN |= {"attack-steps": 1, "evaluate-every": 0, "batch-size": 4, "local-steps": 1, "epsilon": 0}
GIVEN |= {"optimizer": "sgd", "server-optimizer": "sgd"}


@pytest.fixture(autouse=True)
def _model_and_images(monkeypatch):
    Path("mine.py").write_text(SOURCE)
    write_tree("images", shape=(4, 4, 3))
    monkeypatch.setattr(hosting, "is_memory", lambda folder: False)
    monkeypatch.setattr(ledger, "bytes_written", lambda: 0)  # It would count the server's too.


def run(out, changes=None, *, count=1, through=None, budget=BUDGET, grid=LocalGrid, **config):
    own = {key.replace("_", "-"): value for key, value in config.items()}
    own |= {"data-dir": "images"} | ({"memory-budget": f"{budget}B"} if budget else {})
    nodes = [own | {"partition-id": n, "state-dir": f"{out}-{n}"} for n in range(count)]
    given = all_in(count) | GIVEN | (changes or {})
    return train(out, given, nodes=nodes, through=through, grid=grid)


def size_of(content):
    return sum(len(a.data) for record in content.array_records.values() for a in record.values())


def watcher():
    def through(app, message, context):
        seen.down.append(size_of(message.content) * (message.metadata.message_type == "train"))
        reply = app(message, context)
        seen.up.append(size_of(reply.content))
        return reply

    seen = SimpleNamespace(down=[], up=[], through=through)
    return seen


def assert_alike(one, other, atol=2e-6):
    torch.testing.assert_close(weights(one), weights(other), rtol=0, atol=atol)


def stored_bytes(folder):
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())


def test_no_message_is_as_large_as_the_model_and_the_result_is_the_same():
    seen = watcher()
    streamed = run("a", {"local-steps": 2}, count=2, through=seen.through)
    assert_alike(streamed, run("b", {"local-steps": 2}, count=2, budget=0))
    assert max(seen.down) < 0.7 * MODEL
    assert max(seen.up) < 0.4 * MODEL
    assert 4 * MODEL < sum(seen.up) < 4.02 * MODEL
    for line in metrics(streamed):
        assert line["layer_clients"] == [2] * 17
        assert max(line["memory_bytes"]) <= BUDGET
        assert line["bytes_down"] == line["bytes_up"] == 2 * MODEL
    # Only the last round's download is left, and only its owner can read it.
    assert stored_bytes("a-0") < 1.01 * MODEL
    assert not any(Path("a-0", "outbox").iterdir())
    assert {stat.S_IMODE(p.stat().st_mode) for p in Path("a-0").rglob("*")} == {0o600, 0o700}


CHANGES = {
    # Where rounding differs, a value may take the next code.
    "float16": ({"compression": "float16"}, 1, 1e-4),
    "int8": ({"compression": "int8"}, 1, 2e-3),
    "int4": ({"compression": "int4"}, 1, 3e-2),
    "masked": ({"secure-aggregation": True}, 3, 2e-6),
    "median": ({"aggregation": "median"}, 3, 2e-6),
    "private": (
        {"dp-noise-multiplier": 1, "dp-clipping-norm": 0.01, "data-dir": "images"},
        2,
        2e-6,
    ),
}


@pytest.mark.parametrize("kind", CHANGES)
def test_an_encoded_update_goes_in_pieces_too(kind, monkeypatch):
    changes, count, atol = CHANGES[kind]
    if kind == "private":
        from fade_flower.methods.privacy import mechanism

        monkeypatch.setattr(mechanism, "gaussian", lambda shape, _: torch.zeros(*shape).double())
    seen = watcher()
    with monkeypatch.context() as patch:
        patch.setattr(aggregation, "SORTED_AT_ONCE", 100_000)
        run("a", changes | ONCE, count=count, through=seen.through)
    assert_alike("a", run("b", changes | ONCE, count=count, budget=0), atol)
    assert 0 < max(seen.up) < 0.4 * MODEL
    assert Path("a-0", "outbox").exists()


@pytest.mark.slow
@pytest.mark.lengthy
def test_scaffold_keeps_its_state_on_the_disk():
    given = {"objective": "scaffold", "num-server-rounds": 3}
    seen = watcher()
    streamed = run("a", given, count=2, through=seen.through, budget=10 * 2**20)
    assert_alike(streamed, run("b", given, count=2, budget=0), 2e-5)
    assert max(seen.down + seen.up) < MODEL
    kept = [load_file(next(Path(f"{out}-1").glob("*/1/round-3.*"))) for out in "ab"]
    torch.testing.assert_close(*kept, rtol=0, atol=2e-5)


def test_a_state_file_is_what_safetensors_reads():
    tensors = {"a": torch.rand(3, 5).t(), "b": torch.tensor(7), "c": torch.rand(3).half()}
    with Path("file").open("wb") as file:
        state_file.write_tensors(file, tensors | {"d": torch.zeros(0)})
    mapped = {name: each.clone() for name, each in state_file.mapped_tensors(Path("file")).items()}
    for read in (load_file("file"), mapped):
        torch.testing.assert_close(read, tensors | {"d": torch.zeros(0)}, rtol=0, atol=0)


def test_a_large_reply_that_comes_whole_waits_on_the_disk_too(monkeypatch):
    handed, hand_to = [], spool.Spool.hand_to
    monkeypatch.setattr(spool.Spool, "hand_to", lambda *call: handed.append(hand_to(*call)))
    run("a", ONCE, count=2, budget=0)
    monkeypatch.setattr(spool, "LEAST_SPOOLED", 2 * MODEL)
    assert_alike("a", run("b", ONCE, count=2, budget=0), 0)
    assert len(handed) == 2


def lost(message, reply):
    return Message(Error(ErrorCode.REPLY_MESSAGE_UNAVAILABLE, "lost"), reply_to=message)


def altered(message, reply):
    return Message(piece_reply(piece_in(reply.content)[::-1]), reply_to=message)


def harming(harm, times, is_meant):
    """It harms client 0's answers to the messages that are meant, so many times."""
    left = list(range(times))

    def through(app, message, context):
        is_harmed = left and not context.node_config["partition-id"] and is_meant(message.content)
        reply = app(message, context)
        if is_harmed:
            left.pop()
        return harm(message, reply) if is_harmed else reply

    return through


def is_later_piece(content):
    return FETCH in content and content[FETCH]["start"]


@pytest.mark.parametrize(
    ("harm", "times", "is_meant"),
    [(lost, 2, is_later_piece), (altered, 2, is_later_piece), (lost, 1, lambda c: FROZEN in c)],
)
def test_a_lost_piece_is_sent_again(harm, times, is_meant):
    assert_alike(run("a", ONCE, through=harming(harm, times, is_meant)), run("b", ONCE), 0)


def with_manifest(change):
    def harm(message, reply):
        if OUTBOX in reply.content:
            manifest = json.loads(reply.content[OUTBOX]["json"])
            reply.content[OUTBOX] = ConfigRecord({"json": json.dumps(manifest | change(manifest))})
        return reply

    return harming(harm, 99, lambda content: FROZEN in content)


FAULTS = {
    "its reply lacks piece 2 of": lambda: harming(altered, 99, is_later_piece),
    "over the limit": lambda: with_manifest(lambda m: {"sizes": {"a": 2**40}}),
    "do not add up": lambda: with_manifest(lambda m: {"pieces": m["pieces"][1:]}),
    "cannot be read": lambda: with_manifest(lambda m: {"pieces": []}),
    "do not match": lambda: with_manifest(
        lambda m: {"sizes": {f"other {key}": size for key, size in m["sizes"].items()}}
    ),
}


@pytest.mark.parametrize("words", FAULTS)
def test_a_reply_counts_whole_or_not_at_all(words, caplog):
    [line] = metrics(run("a", ONCE, count=2, through=FAULTS[words]()))
    assert (line["clients"], line["failed_clients"]) == ([1], [0])
    assert words in caplog.text
    assert not any(Path("a-0", "outbox").iterdir())


def test_an_update_in_pieces_is_bounded(monkeypatch):
    usual = Trainer.train

    def faulty(self, job, *more):
        trained = usual(self, job, *more)
        for tensor in trained.tensors.values() if job.client == 0 else ():
            tensor.mul_(1000)
        return trained

    monkeypatch.setattr(Trainer, "train", faulty)
    [line] = metrics(run("a", ONCE, count=3))
    assert line["bounded_clients"] == [0]
    assert_alike("a", run("b", ONCE, count=3, budget=0), 1e-5)


class SlowPieces(LocalGrid):
    """An answer to a fetch is there only at the second look, and never if it is `stuck`."""

    stuck, most = (), 0

    def push_messages(self, messages):
        looks = vars(self).setdefault("looks", Counter())
        messages = list(messages)
        fetches = [FETCH in m.content and m.content[FETCH]["size"] for m in messages]
        keys = super().push_messages(messages)
        for key, message, is_fetch in zip(keys, messages, fetches, strict=True):
            client = self.nodes[message.metadata.dst_node_id].node_config["partition-id"]
            looks[key] = bool(is_fetch) * (10**9 if client in self.stuck else 2)
        type(self).most = max(self.most, len(+looks))
        return keys

    def pull_messages(self, message_ids):
        self.looks.subtract(message_ids)
        return super().pull_messages([key for key in message_ids if self.looks[key] <= 0])


def test_few_pieces_are_on_their_way_at_once(monkeypatch):
    monkeypatch.setattr(exchange, "PIECES_AT_ONCE", 2)
    grid = type("Grid", (SlowPieces,), {})
    assert metrics(run("a", ONCE, count=4, grid=grid))[0]["clients"] == [0, 1, 2, 3]
    assert grid.most == 2


def test_the_deadline_drops_a_reply_that_is_half_way():
    given = ONCE | {"round-deadline": 0.1, "min-replies": 1}
    [line] = metrics(run("a", given, count=2, grid=type("Grid", (SlowPieces,), {"stuck": [0]})))
    assert (line["clients"], line["failed_clients"]) == ([1], [0])


def test_a_slow_disk_is_no_lost_device(monkeypatch):
    """Each message is in time, though all of them together take longer than the time-out."""

    class Late(SlowPieces):
        def pull_messages(self, message_ids):
            time.sleep(0.3 * any(self.looks[key] > 0 for key in message_ids))
            return super().pull_messages(message_ids)

    monkeypatch.setattr(roster.Roster, "timeout", 2)
    assert metrics(run("a", ONCE, grid=Late))[0]["clients"] == [0]


def test_a_reply_that_a_kill_has_left_is_gone_at_the_next_start():
    Outbox(left := Path("a-0", "outbox", "0")).put([("a", torch.ones(3))], 64)

    def through(app, message, context):
        reply = app(message, context)
        assert message.metadata.message_type != "query" or not left.exists()
        return reply

    assert summary(run("a", ONCE, through=through))["status"] == "finished"


@pytest.mark.parametrize("asked", [(-1, 8), (0, 2**30)])
def test_an_outbox_refuses_what_is_no_piece(asked):
    with pytest.raises(FadeError, match="a piece that no reply has"):
        Outbox(Path("outbox/0")).serve(fetch_request(*asked))


@pytest.mark.parametrize(
    ("share", "place"), [(0.03, "frozen"), (0.3, "scratch"), (0.995, "outbox")]
)
def test_a_full_disk_is_named_and_left_empty(share, place):
    def through(app, message, context):
        with files_limited_to(int(share * MODEL)):
            return app(message, context)

    with pytest.raises(FadeError, match=f"Cannot write .*a-0/{place}.*: File too large"):
        run("a", ONCE, through=through)
    assert stored_bytes("a-0") < 100


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"cache_size": "10MiB"}, "would need more of the disk than the 10MiB"),
        ({"daily_writes": "10MiB"}, "would write more to the disk in one round than daily-writes"),
    ],
)
def test_a_device_whose_disk_does_not_allow_streaming_gets_modules(config, words, caplog):
    with caplog.at_level(logging.WARNING):
        config = {"daily_writes": "unlimited"} | config
        run("a", ONCE | {"test-samples": 1}, budget=12 * 2**20, **config)
    assert 0 in metrics("a")[0]["layer_clients"]
    assert words in caplog.text


def test_a_disk_that_is_memory_counts_as_none(monkeypatch, caplog):
    monkeypatch.setattr(hosting, "is_memory", lambda folder: True)
    assert 0 in metrics(run("a", ONCE, budget=12 * 2**20))[0]["layer_clients"]
    assert "lies in memory" in caplog.text


@pytest.fixture
def clock(monkeypatch):
    """Waiting for devices that are held back takes an hour at a time, and no real time."""
    now = SimpleNamespace(skipped=0, time=lambda: time.time() + now.skipped)
    vars(now).update({key: vars(time)[key] for key in ("monotonic", "strftime", "localtime")})
    wait = roster.Roster.wait

    def skip(self):
        now.skipped += 3600
        self.inbox.arrival.set()
        wait(self)

    for module in (ledger, roster):
        monkeypatch.setattr(module, "time", now)
    monkeypatch.setattr(roster.Roster, "wait", skip)
    return now


def test_the_ledger_holds_a_day_of_writes_across_restarts(clock, monkeypatch):
    def opened():
        return ledger.Ledger(Path("writes/ledger.json"), limit=100)

    for size in (60, 30):
        with opened().counting() as book:
            book(size)
        clock.skipped += 7200
    assert opened().seconds_until(10) == 0
    assert opened().seconds_until(11) == pytest.approx(DAY - 14_400 + 300, abs=301)
    assert opened().seconds_until(71) == pytest.approx(DAY - 7200 + 300, abs=301)
    with pytest.raises(FadeError, match="daily-writes: this work would write"):
        opened().seconds_until(101)
    clock.skipped += DAY
    monkeypatch.setattr(ledger, "bytes_written", iter([5, 45]).__next__)
    with opened().counting() as book:
        book(99)
        assert opened().seconds_until(2)
    assert (opened().seconds_until(60), opened().seconds_until(61) > 0) == (0, True)


def test_a_run_waits_for_a_device_that_is_held_back(clock, caplog, monkeypatch):
    """A round writes three times the model, so the second has to wait for a day."""
    monkeypatch.setenv(STATUS_VARIABLE, ".")
    assert_alike(run("a", daily_writes=f"{int(3.5 * MODEL)}B"), run("b", budget=0))
    assert DAY <= clock.skipped < 1.1 * DAY
    assert caplog.text.count("Client 0 is held back by daily-writes until") == 1
    assert summary("a")["samples"] > 0


def test_a_run_goes_on_without_a_device_that_is_held_back(monkeypatch):
    monkeypatch.setenv(STATUS_VARIABLE, ".")
    with ledger.Ledger(Path("a-0/writes/ledger.json"), None).counting() as book:
        book(10**10)
    lines = metrics(run("a", count=2))
    assert [(line["clients"], line["failed_clients"]) for line in lines] == [([1], [0]), ([1], [])]
    known = Devices.read(Path()).by_client
    assert known[0].held_back_until == pytest.approx(time.time() + DAY, abs=700)
    assert known[1].held_back_until is None
    assert stored_bytes("a-0") < 100
