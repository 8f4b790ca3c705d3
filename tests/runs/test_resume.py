import json
import os
import shutil
from pathlib import Path

import pytest
from helpers import TINY, checkpoint, metrics, random_images, save_image, summary, train, write_tree

import fade_flower
from fade_flower import FadeError
from fade_flower.app.runs import folder as folder_module
from fade_flower.app.runs.folder import RunFolder

RESUME = {"resume": True}


class Killed(BaseException):
    """Like a kill, this gives the code no chance to record anything."""


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return train(tmp_path_factory.mktemp("unbroken"), {"evaluate-every": 1})


def files(run):
    return {path.name: path.read_bytes() for path in Path(run).iterdir()}


# Two files to begin, four in each of two rounds, and the final summary.
@pytest.mark.slow
@pytest.mark.parametrize("write", range(11))
def test_a_kill_during_any_write_loses_nothing(monkeypatch, unbroken, write):
    writes, fsync = [], os.fsync

    def die_in_time(descriptor):
        if len(writes) == write:
            os.ftruncate(descriptor, os.fstat(descriptor).st_size - 5)
            # A real kill leaves its drafts behind.
            shutil.copytree("dying", "a")
            raise Killed
        writes.append(fsync(descriptor))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", die_in_time)
        with pytest.raises(Killed):
            train("dying", {"evaluate-every": 1})
    run = train("a", {"evaluate-every": 1} | RESUME, nodes=3)
    assert metrics(run) == metrics(unbroken)
    assert summary(run) == summary(unbroken)
    compared = dict.fromkeys(("metrics.jsonl", "summary.json"))
    assert files(run) | compared == files(unbroken) | compared


@pytest.mark.slow
def test_a_model_ahead_of_its_checkpoint_is_put_back(unbroken):
    run = train("a", {"num-server-rounds": 1})
    expected = (run / "model.safetensors").read_bytes()
    shutil.copyfile(unbroken / "model.safetensors", run / "model.safetensors")
    train(run, RESUME, base={})
    assert (run / "model.safetensors").read_bytes() == expected


@pytest.mark.slow
def test_extending_keeps_the_schedules():
    train("a")
    extended = train("a", RESUME | {"num-server-rounds": 4}, base={})
    at_once = train("b", {"num-server-rounds": 4, "schedule-rounds": 2})
    assert checkpoint(extended) == checkpoint(at_once)
    assert checkpoint(extended) != checkpoint(train("c", {"num-server-rounds": 4}))
    assert [line["round"] for line in metrics(extended)] == [1, 2, 3, 4]
    # It has validated once more, at its first end.
    assert summary(extended) | {"energy": None} == summary(at_once) | {"energy": None}


def test_the_stored_config_reruns_the_run(unbroken):
    again = fade_flower.run(unbroken / "config.toml", runtime="local")
    assert again.parent == Path("runs").resolve()
    assert checkpoint(again) == checkpoint(unbroken)


@pytest.mark.slow
def test_resume_alone_takes_the_latest_run():
    first, second = (fade_flower.run(TINY, runtime="local", seed=seed) for seed in (0, 1))
    assert fade_flower.run(resume=True, runtime="local", num_server_rounds=3) == second
    assert (summary(first)["rounds"], summary(second)["rounds"]) == (2, 3)


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({}, "is not empty, and is never overwritten"),
        (RESUME | {"seed": 3, "norm": "none"}, "(?s)seed is 0 in the run, not 3.*norm is 'batch'"),
        (RESUME | {"num-server-rounds": 1}, "num-server-rounds is 1, but 2 are done"),
    ],
)
def test_a_refused_run_leaves_the_folder_untouched(unbroken, changes, said):
    before = files(unbroken)
    with pytest.raises(FadeError, match=said):
        train(unbroken, changes)
    assert files(unbroken) == before


def test_the_same_settings_in_other_words_do_not_contradict(unbroken):
    run = shutil.copytree(unbroken, "a")
    train(run, RESUME | {"epsilon": "15/100", "schedule-rounds": 0, "model": "CNN7-small"})
    assert checkpoint(run) == checkpoint(unbroken)


def test_somebody_elses_folder_is_not_resumed():
    Path("a").mkdir()
    Path("a/config.toml").write_text("seed = 1")
    with pytest.raises(FadeError, match="is not a run folder"):
        train("a", RESUME)
    assert files("a") == {"config.toml": b"seed = 1"}


def test_two_runs_cannot_share_a_folder(monkeypatch, unbroken):
    monkeypatch.setattr(folder_module, "SECONDS_FOR_LOCK", 0)
    with RunFolder(unbroken).held(), pytest.raises(FadeError, match="Another run is writing"):
        train(unbroken, RESUME)


def test_images_may_move_but_not_change():
    own = {"dataset": "folder", "num-clients": 4, "data-dir": write_tree("images")}
    train("a", own)
    shutil.copytree("images", "moved")
    assert summary(train("a", own | RESUME | {"data-dir": "moved"}))["status"] == "finished"
    save_image(random_images(1, seed=9)[0], "moved/ant/0.png")
    with pytest.raises(FadeError, match="the images have changed"):
        train("a", own | RESUME | {"data-dir": "moved"})


def test_damaged_and_later_folders_are_named(unbroken):
    run = Path(shutil.copytree(unbroken, "a"))
    os.truncate(run / "model.safetensors", 100)
    with pytest.raises(FadeError, match=r"model\.safetensors is damaged"):
        fade_flower.load_model(run)
    (run / "summary.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(FadeError, match="written by a later version"):
        fade_flower.load_model(run)


@pytest.mark.slow
def test_a_run_cannot_end_before_its_batchnorm_is_measured(monkeypatch):
    save = RunFolder.save_round

    def save_and_die(*given):
        save(*given)
        raise Killed

    monkeypatch.setattr(RunFolder, "save_round", save_and_die)
    with pytest.raises(Killed):
        train("a", {"norm-sharing": "measured"})
    with pytest.raises(FadeError, match="num-server-rounds must be over 1"):
        train("a", RESUME | {"num-server-rounds": 1}, base={})
