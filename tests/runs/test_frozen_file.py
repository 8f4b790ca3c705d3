"""A run folder holds its frozen weights once, and every command finds them."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from disk import files_in
from helpers import all_in, checkpoint, metrics, start_of, summary, train, weights
from safetensors.torch import load_file, save_file

import fade_flower
from fade_flower import FadeError, load_model
from fade_flower.app.run_model import frozen_file
from fade_flower.app.runs.folder import RunFolder
from fade_flower.strategies import Fade

SOURCE = """
from torch import nn

def build(classes):
    return [nn.Flatten(), nn.Linear(784, 16).requires_grad_(False), nn.Linear(16, classes)]
"""
FROZEN = {"1.weight", "1.bias"}
GIVEN = all_in(3, model="mine:build", budgets="full", num_server_rounds=3, keep_every=1)
GIVEN |= {"clients-per-round": 1, "local-steps": 1, "attack-steps": 1, "evaluate-every": 0}


class Killed(BaseException):
    pass


@pytest.fixture(autouse=True)
def _model():
    Path("mine.py").write_text(SOURCE)


def stopped(out, monkeypatch, how=Killed):
    """After the second round's save."""
    save = RunFolder.save_round

    def save_and_stop(folder, line, *rest):
        save(folder, line, *rest)
        if line["round"] == 2:
            raise how

    with monkeypatch.context() as patch:
        patch.setattr(RunFolder, "save_round", save_and_stop)
        with pytest.raises(how):
            train(out, GIVEN)
    return Path(out).resolve()


def resume(out, **more):
    return fade_flower.run(out=out, resume=True, runtime="local", **more)


def tensor_files(run):
    return {name: data for name, data in files_in(run).items() if name.endswith(".safetensors")}


def flip_a_bit(path):
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


damages = pytest.mark.parametrize(
    "damage", [Path.unlink, lambda path: os.truncate(path, 100), flip_a_bit]
)


def test_they_are_written_at_the_start_and_in_the_final_model_alone(monkeypatch):
    written, replace = [], Path.replace

    def spy(draft, path):
        written.extend([path.name] * (draft.stat().st_size > 4 * 784 * 16))
        return replace(draft, path)

    monkeypatch.setattr(Path, "replace", spy)
    monkeypatch.setattr(torch.Tensor, "equal", None)  # Nor are they compared in each round.
    train("a", GIVEN)
    assert written == ["frozen.safetensors", "model.safetensors"]


def test_a_finished_run_has_a_whole_model_and_the_second_format():
    run = train("a", GIVEN)
    model, start = load_file(run / "model.safetensors"), start_of(GIVEN)
    assert model.keys() == FROZEN | {"2.weight", "2.bias"}
    assert [name for name in sorted(model) if model[name].equal(start[name])] == sorted(FROZEN)
    assert load_file(run / "frozen.safetensors").keys() == FROZEN
    assert summary(run)["format_version"] == 3


@pytest.mark.parametrize("how", [KeyboardInterrupt, RuntimeError])
def test_a_stopped_run_has_a_whole_model(monkeypatch, how):
    model = load_file((run := stopped("a", monkeypatch, how)) / "model.safetensors")
    assert len(model) == 4
    assert all(tensor.equal(weights(run)[name]) for name, tensor in model.items())


@pytest.mark.slow
def test_every_command_works_on_a_killed_run(monkeypatch, fade):
    run = stopped("a", monkeypatch)
    loaded = load_model(run).state_dict()
    assert loaded["1.weight"].equal(start_of(GIVEN)["1.weight"])
    assert loaded["2.weight"].equal(load_file(run / "checkpoint.safetensors")["2.weight"])
    assert not fade("evaluate", run, "--no-checks")[0]
    assert not fade("export", run, "model.pt2")[0]
    assert not fade("report", run)[0]
    for source in (run, run / "kept/round-1"):
        begun = start_of(GIVEN | {"start-weights": str(source), "seed": 9})
        assert begun["1.weight"].equal(loaded["1.weight"])
    assert not (run / "model.safetensors").exists()  # A run that is going would leave it stale.


@pytest.mark.slow
def test_a_kill_at_any_write_is_resumed_exactly(monkeypatch):
    whole, fsync, left = train("whole", GIVEN | {"keep-every": 0}), os.fsync, [0]

    def die_in_time(file):
        left[0] -= 1
        if left[0] == 0:
            raise Killed
        fsync(file)

    monkeypatch.setattr(os, "fsync", die_in_time)
    for writes in range(1, 30):
        left[0] = writes
        try:
            train("a", GIVEN | {"keep-every": 0, "resume": True})
            break
        except Killed:
            continue
    assert writes > 6
    assert (tensor_files(Path("a")), metrics("a")) == (tensor_files(whole), metrics(whole))


@damages
def test_a_lost_file_is_rebuilt_from_the_model(damage):
    before = tensor_files(run := train("a", GIVEN))
    damage(run / "frozen.safetensors")
    assert start_of(GIVEN | {"start-weights": "a", "seed": 9})["1.bias"].equal(
        weights(run)["1.bias"]
    )
    assert tensor_files(resume(run)) == before


@damages
def test_without_the_model_it_is_named_and_nothing_changes(monkeypatch, damage):
    damage((run := stopped("a", monkeypatch)) / "frozen.safetensors")
    before = files_in(run)
    for use in (resume, load_model, lambda run: start_of(GIVEN | {"start-weights": str(run)})):
        with pytest.raises(FadeError, match=r"frozen\.safetensors is lost or damaged"):
            use(run)
    assert files_in(run) == before


@pytest.mark.slow
def test_withdrawing_from_a_killed_run_goes_on_from_a_kept_round(monkeypatch, fade):
    run = stopped("a", monkeypatch)
    client = min({0, 1, 2}.difference(metrics(run)[0]["clients"]))
    status, printed = fade("withdraw", run, client, "--out", "new", "--runtime", "local")
    assert not status
    assert "Training 2 of 3 rounds again" in printed
    fresh = train("fresh", GIVEN | {"withdrawn": str(client)})
    assert tensor_files(Path("new")) == tensor_files(fresh)


def test_a_frozen_tensor_that_a_strategy_changes_is_saved(monkeypatch):
    def combine(self, server_round, current, updates):
        return self.rule.combine(current, updates) | {"1.bias": current["1.bias"] + 1}

    monkeypatch.setattr(Fade, "combine", combine)
    stopped("a", monkeypatch)
    run = train("a", {"resume": True}, base={})
    torch.testing.assert_close(weights(run)["1.bias"], start_of(GIVEN)["1.bias"] + 3)
    assert checkpoint(run) == checkpoint(train("whole", GIVEN))


def test_a_first_format_folder_with_frozen_tensors_opens_and_resumes(monkeypatch):
    run = stopped("a", monkeypatch, RuntimeError)
    save_file(weights(run), run / "checkpoint.safetensors", {"round": "2"})
    (run / "frozen.safetensors").unlink()
    shutil.rmtree(run / "kept")
    (run / "summary.json").write_text(json.dumps(summary(run) | {"format_version": 1}))
    assert frozen_file.DIGEST not in load_file(run / "checkpoint.safetensors")
    assert load_model(run).state_dict().keys() > FROZEN
    assert checkpoint(resume(run)) == checkpoint(train("whole", GIVEN))
    assert summary(run)["format_version"] == 3
