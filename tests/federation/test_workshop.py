"""How a node shares out its hardware. Without a GPU, a pretend one stands in."""

import sys
import threading
import time
from types import SimpleNamespace

import pytest
from helpers import checkpoint, summary, tiny, train

from fade_flower.app.run_model.experiment import RunExperiment
from fade_flower.core.hardware import threads_limited_to
from fade_flower.core.training.fast import cuda, stopwatch
from fade_flower.core.training.fast.graph_engine import GraphEngine
from fade_flower.federation.node import runtime
from fade_flower.federation.node.workers import run_parallel
from fade_flower.federation.wire.messages import TrainRequest

GIB = 2**30


ON_GPU = {"device": "cuda", "attack-steps": 1}


def last_runtime():
    [only] = runtime._on_gpu.values()
    return only


def test_threads_are_kept_and_a_stuck_one_is_replaced():
    released = threading.Event()
    tasks = [lambda stop: released.wait(60)] + [lambda stop: threading.current_thread()] * 200
    stuck, *threads = run_parallel(tasks, workers=1, timeout=1, keep_threads=True)
    released.set()
    assert isinstance(stuck, TimeoutError)
    assert all(thread.is_alive() for thread in threads)
    assert len(set(threads)) < 20


def test_waiting_for_a_turn_does_not_count_towards_the_timeout(monkeypatch):
    """By a clock that only they move, each of eight takes 0.6 of the timeout."""
    turns, now, waits = cuda.Turns(), [0], []
    switch = stopwatch.Stopwatch.switch
    monkeypatch.setattr(stopwatch, "time", SimpleNamespace(monotonic=lambda: now[0]))
    monkeypatch.setattr(stopwatch.Stopwatch, "last_turn", 0)
    monkeypatch.setattr(
        stopwatch.Stopwatch, "switch", lambda self, on: (switch(self, on=on), waits.append(not on))
    )

    def client(stop):
        with turns.taken():
            while sum(waits) < 8:
                time.sleep(0.001)
            now[0] += 600
            return "trained"

    results = run_parallel([client] * 8, workers=8, timeout=1000, keep_threads=False)
    assert list(results) == ["trained"] * 8


def test_a_client_that_hangs_in_its_turn_does_not_hang_the_round():
    turns, released = cuda.Turns(), threading.Event()

    def client(stop):
        with turns.taken():
            released.wait(60)

    results = list(run_parallel([client] * 3, workers=3, timeout=0.05, keep_threads=False))
    released.set()
    assert [type(result) for result in results] == [TimeoutError] * 3


@pytest.mark.gpu
def test_the_defaults_learn_on_a_gpu_also_when_compiled(log):
    given = {"device": "cuda", "compile": True, "num-server-rounds": 30, "report": False}
    result = summary(train("a", given, base={}, nodes=1))
    assert "without" not in log.text
    assert result["clean_accuracy"] > 0.5
    assert result["robust_accuracy"] > 0.3


@pytest.mark.slow
@pytest.mark.usefixtures("pretend")
def test_lanes_overlap_only_while_they_replay(monkeypatch):
    """The barrier opens only if three clients wait for the card at once."""
    together, recording, seen = threading.Barrier(3), threading.Lock(), []
    record_graph = cuda.record_graph

    def record(step, turns):
        seen.append(recording.acquire(blocking=False))
        replay = record_graph(step, turns)
        recording.release()

        def wait_for_card():
            with turns.given_up():
                together.wait(60)
            replay()

        return wait_for_card

    monkeypatch.setattr(cuda, "record_graph", record)
    given = {"clients-per-round": 6, "budgets": "full", "clients-at-once": 3}
    train("a", given | ON_GPU, nodes=1)
    assert seen == [True] * 3
    assert not together.broken


@pytest.mark.usefixtures("pretend")
@pytest.mark.parametrize(("free", "workers"), [(GIB // 1000, 1), (GIB, 3), (80 * GIB, 8)])
def test_lanes_follow_free_memory(monkeypatch, free, workers):
    """Half of what is free, in graphs of 128 MiB and three times a job's 2 MiB or so."""
    monkeypatch.setattr(cuda, "free_bytes", lambda device: free)
    train("a", ON_GPU | {"num-server-rounds": 1, "clients-per-round": 1})
    assert last_runtime().workers == workers
    assert (last_runtime().data.train.resident is None) == (workers == 1)


def test_nodes_on_one_gpu_each_count_on_their_share(pretend, monkeypatch):
    """A quarter of 4 GiB holds the three workers that 1 GiB does."""
    context = SimpleNamespace(
        worker=SimpleNamespace(mode=1), get_assigned_resources=lambda: {"CPU": 2, "GPU": 0.25}
    )
    ray = SimpleNamespace(
        is_initialized=lambda: True, get_runtime_context=lambda: context, WORKER_MODE=1
    )
    monkeypatch.setitem(sys.modules, "ray", ray)
    pretend.free = 4 * GIB
    train("a", ON_GPU | {"num-server-rounds": 1, "clients-per-round": 1})
    assert last_runtime().workers == 3


@pytest.mark.usefixtures("pretend")
def test_the_server_says_once_that_a_model_cannot_be_recorded(tmp_path, log):
    (tmp_path / "mine.py").write_text(
        "from torch import nn\ndef build(): return [nn.Flatten(), nn.Dropout(), nn.Linear(784, 10)]"
    )
    train("a", ON_GPU | {"model": "mine:build", "budgets": "full"})
    assert log.text.count("without a CUDA graph, and so more slowly: it draws random") == 1


@pytest.mark.slow
def test_devices_and_the_switch_keep_to_the_eager_path(monkeypatch):
    monkeypatch.setattr(cuda, "has_graphs", lambda device: True)
    monkeypatch.setattr(GraphEngine, "__call__", None)
    monkeypatch.setattr(runtime, "has_bfloat16", lambda device: True)
    two = {"num-clients": 2, "clients-per-round": 2, "cuda-graphs": False}
    devices = [{"partition-id": client} for client in range(2)]
    with threads_limited_to(1):
        exact = checkpoint(train("a", two))
        assert checkpoint(train("b", two | {"bfloat16-attack": True})) != exact
        on_devices = train("c", two | {"bfloat16-attack": True, "cuda-graphs": True}, nodes=devices)
    assert checkpoint(on_devices) == exact


@pytest.mark.slow
def test_in_bfloat16_too_the_nodes_and_lanes_do_not_show(monkeypatch):
    monkeypatch.setattr(runtime, "has_bfloat16", lambda device: True)
    with threads_limited_to(1):
        alone = train("a", {"bfloat16-attack": True}, nodes=1)
        spread = train("b", {"bfloat16-attack": True, "clients-at-once": 2}, nodes=2)
    assert checkpoint(alone) == checkpoint(spread)


@pytest.mark.parametrize(
    ("rounds", "setting", "expected"),
    [(2499, "auto", False), (2500, "auto", True), (2500, False, False), (1, True, True)],
)
def test_compiling_waits_for_a_run_that_repays_it(rounds, setting, expected):
    """Three clients of two steps make 15,000 steps in 2,500 rounds."""
    settings = tiny({"num-server-rounds": rounds, "compile": setting, "budgets": "full"})
    experiment = RunExperiment(settings)
    [plan] = experiment.plans
    jobs = [experiment.job(1, client, plan, plan.modules[0]) for client in range(3)]
    request = TrainRequest(settings=settings, spec=experiment.architecture.spec, jobs=jobs)
    assert runtime.compiles(request, experiment.data) == expected
