import gc
import itertools
import threading
import tracemalloc

import numpy as np
import pytest
import torch
from flwr.app import Array, ArrayRecord, Message, RecordDict
from helpers import checkpoint, metrics, summary, train

from fade_flower import FadeError
from fade_flower.app.launch.app_folder import load_apps
from fade_flower.app.launch.local_grid import LocalGrid, simulated_nodes
from fade_flower.app.runs.folder import RunFolder
from fade_flower.core.hardware import threads_limited_to
from fade_flower.core.options.budgets import Budgets
from fade_flower.core.training.local import Trainer
from fade_flower.federation.server.collector import Collector
from fade_flower.federation.server.roster import Roster
from fade_flower.federation.settings import Settings
from fade_flower.federation.wire.arrays import Flat, flatten
from fade_flower.federation.wire.messages import TrainReply, pack, read_header, read_tensors
from fade_flower.strategies import Fade

THREE = {"num-clients": 3, "clients-per-round": 3, "budgets": "cuts=conv2", "num-server-rounds": 1}
DEVICES = [{"partition-id": client} for client in range(3)]


@pytest.fixture(scope="module")
def without_client_1(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Fade, "cohort", lambda self, server_round: [0, 2])
        return checkpoint(train(tmp_path_factory.mktemp("two"), THREE))


def spoil_client_1(monkeypatch, spoil):
    original = Trainer.train

    def train_or_spoil(self, job, *rest):
        trained = original(self, job, *rest)
        if job.client == 1:
            spoil(trained)
        return trained

    monkeypatch.setattr(Trainer, "train", train_or_spoil)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (lambda trained: 1 / 0, "ZeroDivisionError"),
        (lambda trained: next(iter(trained.tensors.values())).fill_(np.nan), "is not finite"),
        (lambda trained: torch.empty(2**60, dtype=torch.uint8), "out of memory in module conv"),
    ],
    ids=["raises", "nan", "out-of-memory"],
)
@pytest.mark.usefixtures("two_workers")
def test_a_failing_client_costs_only_its_update(monkeypatch, log, without_client_1, spoil, said):
    spoil_client_1(monkeypatch, spoil)
    run = train("a", THREE, nodes=1)
    assert checkpoint(run) == without_client_1
    assert metrics(run)[0]["failed_clients"] == [1]
    assert said in log.text
    if "memory" in said:
        assert "on the budget cuts=conv2. Lower batch-size" in log.text


@pytest.mark.slow
@pytest.mark.usefixtures("two_workers")
def test_a_silent_client_costs_only_its_update(monkeypatch, log, without_client_1):
    released = threading.Event()
    spoil_client_1(monkeypatch, lambda trained: released.wait(60))
    run = train("a", THREE | {"client-timeout": 3}, nodes=1)
    released.set()
    assert checkpoint(run) == without_client_1
    assert "without client 1: TimeoutError: no update within client-timeout (3 s)" in log.text


def with_array(make):
    def spoil(train_reply, arrays):
        name = next(name for name in arrays if name.endswith("running_var"))
        return pack(train_reply, arrays=flatten(arrays | {name: make(arrays[name])}))

    return spoil


def with_flat(array=None, layout=None):
    def spoil(train_reply, arrays):
        flat = flatten(arrays)
        changed = flat.arrays | ({"float32-0": array} if array else {})
        return pack(train_reply, arrays=Flat(changed, layout or flat.layout))

    return spoil


def with_train_reply(change):
    return lambda train_reply, arrays: pack(
        train_reply.model_copy(update=change(train_reply)), arrays=flatten(arrays)
    )


def with_weight(weight):
    return with_train_reply(
        lambda train_reply: {"factors": dict.fromkeys(train_reply.factors, (weight, weight))}
    )


BAD_REPLIES = {
    "is not finite": with_array(lambda values: values * np.nan),
    "not finite": with_array(lambda values: values.double() * 1e300),
    "is negative": with_array(lambda values: -values),
    "has shape": with_array(lambda values: values[:1]),
    "not a plain array": with_flat(Array("float32", (1,), "numpy.ndarray", b"junk")),
    "type <U": with_flat(Array(np.array(["text"]))),
    "do not match their layout": with_flat(Array(np.ones(3, np.float32))),
    "match their layout": with_flat(layout='{"float32-0": {"x": [1099511627775, 1099511627775]}}'),
    "their layout": with_flat(layout="["),
    "was not assigned": lambda r, arrays: pack(r, arrays=flatten(arrays | {"x": torch.ones(1)})),
    "it lacks": lambda r, arrays: pack(r, arrays=flatten(dict(list(arrays.items())[1:]))),
    "not a positive count": with_weight(0.0),
    "a positive count": with_weight(-5.0),
    "is for round 0": with_train_reply(lambda train_reply: {"server_round": 0}),
    "other clients": with_train_reply(lambda train_reply: {"trained": {2: train_reply.trained[1]}}),
    "header is wrong": lambda train_reply, arrays: RecordDict({"fade": ArrayRecord()}),
}


@pytest.mark.parametrize("said", BAD_REPLIES)
def test_a_bad_reply_is_dropped_and_logged(log, without_client_1, said):
    def tamper(app, message, context):
        reply = app(message, context)
        if context.node_config["partition-id"] != 1 or message.metadata.message_type != "train":
            return reply
        train_reply, arrays = (
            read_header(reply.content, TrainReply),
            read_tensors(reply.content, "arrays"),
        )
        return Message(BAD_REPLIES[said](train_reply, arrays), reply_to=message)

    with threads_limited_to(1):  # As a simulated client has, so that devices round alike.
        run = train("a", THREE, nodes=DEVICES, through=tamper)
    assert checkpoint(run) == without_client_1
    assert "without client 1: " in log.text
    assert said in log.text


@pytest.mark.slow
def test_the_clients_of_a_silent_simulated_node_run_elsewhere(monkeypatch):
    expected = checkpoint(train("a"))
    pull = LocalGrid.pull_messages

    def lossy(self, ids):
        silent = next(iter(self.nodes))
        replies = pull(self, ids)
        return [
            r
            for r in replies
            if (r.metadata.src_node_id, r.metadata.message_type) != (silent, "train")
        ]

    monkeypatch.setattr(LocalGrid, "pull_messages", lossy)
    assert checkpoint(train("b")) == expected


def test_a_dying_simulation_saves_no_half_round():
    served = []

    def dying(app, message, context):
        served.append(message.metadata.message_type)
        if served.count("train") > 3:
            raise RuntimeError("actor died")
        return app(message, context)

    with pytest.raises(FadeError, match="nodes keep failing: actor died"):
        train("a", through=dying)
    assert RunFolder("a").rounds_done() == 1


def test_a_round_in_which_all_fail_ends_the_run(monkeypatch):
    def broken(*arguments):
        raise ValueError("the \x1b[31mcamera\nis off")

    monkeypatch.setattr(Trainer, "train", broken)
    said = r"Every client failed in round 1: ValueError: the \[31mcamera is off"
    with pytest.raises(FadeError, match=said):
        train("a")
    assert (summary("a")["status"], summary("a")["rounds"]) == ("failed", 0)


def test_nodes_without_the_machines_gpu_get_a_warning(monkeypatch, log):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    roster = Roster(LocalGrid(load_apps()[1], simulated_nodes(2), {}), Settings())
    roster.gather()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    roster.admit_only(lambda node_info: None)
    assert "--federation-config 'client-resources-num-gpus=1'" in log.text


@pytest.mark.slow
@pytest.mark.lengthy
def test_memory_is_flat_over_200_rounds(monkeypatch):
    held, messages = {}, Collector.messages

    def measuring(self):
        if (number := self.jobs[0].server_round) == 140:
            tracemalloc.start()  # Not sooner, since it slows everything down.
        if number in (150, 200):
            gc.collect()
            tensors = sum(issubclass(type(thing), torch.Tensor) for thing in gc.get_objects())
            held[number] = tracemalloc.get_traced_memory()[0], tensors, threading.active_count()
        return messages(self)

    monkeypatch.setattr(Collector, "messages", measuring)
    try:
        train(
            "a",
            {
                "num-server-rounds": 200,
                "clients-per-round": 2,
                "local-steps": 1,
                "evaluate-every": 0,
            },
        )
    finally:
        tracemalloc.stop()
    # One leaked model a round would be 13 MB and 2,000 tensors.
    assert held[200][0] - held[150][0] < 500_000
    assert held[200][1] - held[150][1] < 50
    assert held[200][2] <= held[150][2] + 1


def test_ctrl_c_while_settings_are_written_ends_the_run_and_fails_no_client(monkeypatch):
    written, left = Budgets.__str__, 0

    def interrupted(budgets):
        nonlocal left
        if (left := left - 1) == 0:
            raise KeyboardInterrupt
        return written(budgets)

    monkeypatch.setattr(Budgets, "__str__", interrupted)
    for call in itertools.count(1):
        left = call
        try:
            train(f"run-{call}", THREE)
        except KeyboardInterrupt:
            continue
        break
    assert call > 2
    assert left > 0, "The run went on after the interruption."
