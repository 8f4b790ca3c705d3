"""The real libraries, offline, with their own reports turned off."""

import json
import sys
from pathlib import Path

import pytest
from helpers import TINY, metrics, summary, train
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import fade_flower
from fade_flower import FadeError

OWN = """
from fade_flower.parts import Logger
CALLS = []
class Noted(Logger):
    def start(self, folder, settings, rounds_done):
        CALLS.append(("start", folder.name, settings["strategy"], rounds_done))
    def log(self, figures, server_round):
        CALLS.append((server_round, figures))
    def finish(self, has_succeeded):
        CALLS.append(("finish", has_succeeded))
class Down(Logger):
    def log(self, figures, server_round):
        raise OSError("down")
class Locked(Logger):
    def start(self, folder, settings, rounds_done):
        raise OSError("no login")
"""


def resumed(changes):
    train("a", changes)
    return train("a", {"resume": True, "num-server-rounds": 3}, base={})


def losses_of(run):
    return pytest.approx({line["round"]: line["loss"] for line in metrics(run)})


@pytest.mark.parametrize("changes", [{"tensorboard": True}, {"loggers": "TensorBoard"}])
def test_tensorboard_has_each_round_once_across_a_resume(changes):
    board = EventAccumulator(str((run := resumed(changes)) / "tensorboard")).Reload()
    assert {event.step: event.value for event in board.Scalars("loss")} == losses_of(run)
    assert [event.step for event in board.Scalars("validation/robust_accuracy")] == [2, 3]
    last = board.Scalars("test/clean_accuracy")[-1]
    assert (last.step, last.value) == (3, pytest.approx(summary(run)["clean_accuracy"]))


@pytest.mark.slow
def test_mlflow_has_one_run_across_a_resume(monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{Path('mlflow.db').resolve()}")
    run = resumed({"loggers": "mlflow"})
    from mlflow import MlflowClient

    client = MlflowClient()
    [logged] = client.search_runs([client.get_experiment_by_name("fade-flower").experiment_id])
    history = client.get_metric_history(logged.info.run_id, "loss")
    assert {each.step: each.value for each in history} == losses_of(run)
    assert logged.data.metrics["test/robust_accuracy"] == summary(run)["robust_accuracy"]
    assert (logged.info.status, logged.data.params["strategy"]) == ("FINISHED", "fade")


@pytest.mark.slow
def test_weights_and_biases_has_one_run_across_a_resume(monkeypatch):
    for name, value in {
        "MODE": "offline",
        "ERROR_REPORTING": "false",
        "CACHE_DIR": "c",
        "CONFIG_DIR": "c",
        "DATA_DIR": "c",
    }.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    import wandb
    from wandb.proto.wandb_internal_pb2 import Record

    try:
        run = resumed({"loggers": "wandb"})
    finally:
        wandb.teardown()
    files, rows = sorted(run.glob("wandb/offline-run-*/*.wandb")), []
    assert {file.name for file in files} == {f"run-{(run / 'wandb-id').read_text()}.wandb"}
    for content in map(Path.read_bytes, files):
        assert (
            len(content) < 2**15
        )  # One block, so each record has one header: checksum, size, kind.
        at = 7
        while at < len(content):
            size = int.from_bytes(content[at + 4 : at + 6], "little")
            items = Record.FromString(content[at + 7 : (at := at + 7 + size)]).history.item
            rows.append({i.key or i.nested_key[0]: json.loads(i.value_json) for i in items})
    assert {row["round"]: row["loss"] for row in rows if "loss" in row} == losses_of(run)
    tests = [row["test/clean_accuracy"] for row in rows if "test/clean_accuracy" in row]
    assert tests[1:] == [summary(run)["clean_accuracy"]]


def test_own_loggers_hear_all_of_any_strategy_and_one_that_fails_costs_nothing(log):
    Path("mine.py").write_text(OWN)
    flowers = "flwr.serverapp.strategy:FedAvg"
    run = train("a", {"loggers": "mine:Down, mine:Noted", "strategy": flowers, "budgets": "full"})
    start, *rounds, (last, test), end = sys.modules["mine"].CALLS
    assert (start, end) == (("start", "a", flowers, 0), ("finish", True))
    assert {number: figures["loss"] for number, figures in rounds} == losses_of(run)
    kinds = "clean", "robust", "pgd"
    assert (last, test) == (2, {f"test/{k}_accuracy": summary(run)[f"{k}_accuracy"] for k in kinds})
    assert log.text.count("The logger mine:Down has failed") == 1


@pytest.mark.parametrize(
    ("loggers", "message"),
    [
        ("mine:Locked", "mine:Locked cannot start: no login"),
        ("wand", "Did you mean 'wandb'"),
        ("mine:Absent", "has no class"),
    ],
)
def test_a_logger_that_cannot_work_stops_the_run_before_it_trains(loggers, message):
    Path("mine.py").write_text(OWN)
    with pytest.raises(FadeError, match=message):
        fade_flower.run(TINY, out="a", loggers=loggers)
    assert not Path("a/checkpoint.safetensors").exists()
