"""A recorded step that goes wrong costs speed and nothing else. A sound one is left alone."""

import copy
import gc
import math
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from torch import nn

from fade_flower.core.data.batches import Batch
from fade_flower.core.models.architecture import Span
from fade_flower.core.training.attacks import AttackSpec
from fade_flower.core.training.fast import cuda, graph_engine
from fade_flower.core.training.fast.graph_engine import GraphEngine
from fade_flower.core.training.job import Job
from fade_flower.core.training.local import eager
from fade_flower.core.training.memory_plan import MemoryPlan
from fade_flower.core.training.recipe import RoundRecipe
from fade_flower.core.training.update import Update

RECIPE = RoundRecipe(AttackSpec(0.1, 0.06, 2), 0.05, 0.9, 0.01, None)
JOB = Job(0, 1, Span(0, 1), (3,), RECIPE, MemoryPlan(), "full")
OTHER = replace(JOB, module=Span(1, 2))


@pytest.fixture
def record():
    turns = cuda.Turns()
    with turns.taken():
        yield lambda step: cuda.record_graph(step, turns)


def engine_of(record, **changes):
    options = {"most": 4, "bfloat16": False, "compiler": None, "batch_size": 8}
    return GraphEngine(record, **options | changes)


def client(*more):
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), *more, nn.Flatten()
    module = nn.Sequential(*layers, nn.Linear(128, 3)).to("cuda")
    inputs, labels = torch.rand(3, 8, 3, 6, 6).to("cuda"), torch.randint(3, (3, 8)).to("cuda")
    return module, list(map(Batch, inputs, labels, range(3)))


def assert_as_eager(engine, job=JOB, *more):
    module, batches = client(*more)
    expected = copy.deepcopy(module)
    assert engine(module, iter(batches), job) == pytest.approx(eager(expected, batches, job))
    got, right = ([t.cpu() for t in m.state_dict().values()] for m in (module, expected))
    torch.testing.assert_close(got, right)


def raising(error):
    def fail(*arguments):
        raise copy.copy(error)

    return fail


def recorded_with(name, stand_in):
    def fault(record, step):
        with patch.object(Update, name, stand_in):
            return record(step)

    return fault


def giving_nan(record, step):
    replay, weights = record(step), next(step.__self__.module.parameters())
    return lambda: (replay(), weights.data.fill_(math.nan))


def random_start(self, inputs, targets, loss, noise, rates, pause, attack=Update.attack):
    return attack(self, inputs, targets, loss, noise, rates._replace(step_size=0), pause)


def learning_at(share, step=Update.step):
    def scaled(self, inputs, labels, noise, rates, seed):
        rates = rates._replace(learning_rate=share * rates.learning_rate)
        return step(self, inputs, labels, noise, rates, seed)

    return scaled


FAULTS = {
    "does nothing": lambda record, step: lambda: None,
    "lacks the attack": recorded_with("attack", lambda self, features, *rest: features),
    "gives NaN": giving_nan,
    "raises": lambda record, step: raising(RuntimeError("CUDA error: invalid argument")),
}
SUBTLE_FAULTS = {
    "has only the random start": recorded_with("attack", random_start),
    "learns nothing": recorded_with("step", learning_at(0)),
    "learns too slowly": recorded_with("step", learning_at(0.7)),
    "learns backwards": recorded_with("step", learning_at(-1)),
}


@pytest.mark.usefixtures("float64", "any_gpu")
@pytest.mark.parametrize("fault", FAULTS | SUBTLE_FAULTS)
def test_a_faulty_replay_is_never_used(record, fault):
    engine = engine_of(lambda step: (FAULTS | SUBTLE_FAULTS)[fault](record, step))
    for _ in range(2):
        assert_as_eager(engine)
    [note] = engine.notes
    assert "without a CUDA graph" in note
    assert (engine.paths[JOB.kind], engine.pool.idle) == ({"eager"}, [])


def going_wrong(record, fault, *, after):
    def record_both(step):
        replays = iter([record(step)] * after + [fault(record, step)] * 99)
        return lambda: next(replays)()

    return record_both


@pytest.mark.usefixtures("float64", "pretend")
@pytest.mark.parametrize("fault", FAULTS)
def test_a_replay_that_goes_wrong_in_a_later_clients_last_step_costs_nothing(record, fault):
    """The check takes one replay, and each client three."""
    engine = engine_of(going_wrong(record, FAULTS[fault], after=6))
    assert_as_eager(engine)
    assert not engine.notes
    assert_as_eager(engine)
    assert (engine.paths[JOB.kind], len(engine.notes), engine.pool.idle) == (
        {"cuda-graph", "eager"},
        1,
        [],
    )


@pytest.mark.usefixtures("float64", "pretend")
def test_the_whole_check_is_repeated(record, monkeypatch):
    monkeypatch.setattr(graph_engine, "CLIENTS_BETWEEN_CHECKS", 2)
    engine = engine_of(going_wrong(record, SUBTLE_FAULTS["learns nothing"], after=7))
    for _ in range(3):
        assert_as_eager(engine)
    assert engine.paths[JOB.kind] == {"cuda-graph", "eager"}


@pytest.mark.parametrize("bfloat16", [False, True])
@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("gpu", ["pretend", pytest.param("real", marks=pytest.mark.gpu)])
def test_rounding_that_differs_from_call_to_call_passes(request, record, gpu, norm, bfloat16):
    if gpu == "pretend":
        request.getfixturevalue("pretend").rounding = 2**-8  # Eight times TF32's.
    torch.manual_seed(0)
    engine = engine_of(record, bfloat16=bfloat16)
    engine(
        *client(), replace(JOB, recipe=replace(RECIPE, attack=AttackSpec(0.1, 0.03, 10, norm=norm)))
    )
    assert (list(engine.paths.values()), engine.notes) == ([{"cuda-graph"}], set())


@pytest.mark.usefixtures("float64", "any_gpu")
def test_a_client_that_diverges_is_not_held_against_the_graph(record):
    engine = engine_of(record)
    loss = engine(*client(), replace(JOB, recipe=replace(RECIPE, learning_rate=1e300)))
    assert not math.isfinite(loss)
    assert_as_eager(engine)
    assert (len(engine.pool.idle), engine.notes) == (1, set())


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, inputs):
        self.calls = self.calls + self.training
        return inputs


@pytest.mark.usefixtures("float64", "any_gpu")
def test_a_buffer_that_is_replaced_is_not_lost(record):
    assert_as_eager(engine := engine_of(record), JOB, Counting())
    assert "replaces a buffer" in engine.notes.pop()


@pytest.mark.usefixtures("float64")
def test_after_a_broken_capture_the_process_records_no_more(record, pretend):
    assert_as_eager(engine := engine_of(record))
    engine.record = raising(RuntimeError("CUDA error: operation failed during capture"))
    assert_as_eager(engine, OTHER)
    engine.record = record
    assert_as_eager(engine, replace(JOB, module=Span(2, 3)))
    assert_as_eager(next_run := engine_of(record))
    assert pretend.captures == 1
    assert len(engine.notes) == 1
    assert next_run.notes == engine.notes


@pytest.mark.usefixtures("float64", "pretend")
@pytest.mark.parametrize("failing", ["record", "compile"])
def test_running_out_of_memory_costs_the_pool_and_the_compiler_nothing_for_good(record, failing):
    engine = engine_of(record, compiler="eager")
    with patch.object(graph_engine.RecordedStep, failing, raising(torch.OutOfMemoryError())):
        assert_as_eager(engine)
    for job in (JOB, OTHER):
        assert_as_eager(engine, replace(job, server_round=2))
    assert [entry.graph.update.compiler for entry in engine.pool.idle] == ["eager"] * 2


@pytest.mark.parametrize("fault", [None, "raises"])
def test_a_graph_that_is_dropped_is_freed_without_the_garbage_collector(record, pretend, fault):
    engine = engine_of(record, most=1)
    gc.disable()
    try:
        engine(*client(), JOB)
        one_graph = pretend.allocated()
        if fault:
            engine.record = going_wrong(record, FAULTS[fault], after=2)
        engine(*client(), OTHER)
        assert pretend.allocated() == (0 if fault else one_graph)
    finally:
        gc.enable()
