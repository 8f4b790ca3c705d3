"""A folder with a file missing, empty or cut short is rebuilt, or refused and left as it is."""

import json
import os
import shutil
from pathlib import Path

import pytest
from disk import files_in, files_limited_to
from helpers import TINY, as_pairs, checkpoint, metrics, train

import fade_flower
from fade_flower import FadeError, load_model
from fade_flower.app.runs.folder import RunFolder
from fade_flower.app.runs.withdrawal import last_clean_round

GIVEN = {"num-clients": 4, "norm-sharing": "local", "keep-every": 1, "budgets": "full"}
GIVEN |= {"local-steps": 1, "attack-steps": 1, "num-server-rounds": 3}


def cut_at_a_line(path):
    path.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[:-1]))


def halve(path):
    os.truncate(path, path.stat().st_size // 2)


def empty(path):
    os.truncate(path, 0)


damages = pytest.mark.parametrize("damage", [Path.unlink, empty, halve, cut_at_a_line])


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return train(tmp_path_factory.mktemp("whole"), GIVEN)


@pytest.fixture
def run(whole):
    return Path(shutil.copytree(whole, "run")).resolve()


def resume(**more):
    return fade_flower.run(out="run", resume=True, runtime="local", **more)


@damages
@pytest.mark.parametrize(
    "name",
    [
        "summary.json",
        "config.toml",
        "metrics.jsonl",
        "checkpoint.safetensors",
        "clients/2/round-3.safetensors",
    ],
)
def test_resuming_names_what_is_lost_and_changes_nothing(run, name, damage):
    damage(run / name)
    before = files_in(run)
    with pytest.raises(FadeError, match=f"{Path(name).parts[0]} is lost or damaged.*Restore it"):
        resume(num_server_rounds=4)
    assert files_in(run) == before


def test_an_older_checkpoint_does_not_undo_later_rounds(run):
    shutil.copyfile(run / "kept/round-1/checkpoint.safetensors", run / "checkpoint.safetensors")
    with pytest.raises(FadeError, match="is of round 1, but 3 were done"):
        resume()


@pytest.mark.parametrize("damage", [Path.unlink, halve])
def test_resuming_rebuilds_the_model_and_a_simulations_id(run, whole, damage):
    damage(run / "model.safetensors")
    damage(run / "clients/run-id")
    resume()
    assert files_in(run)["model.safetensors"] == files_in(whole)["model.safetensors"]
    assert len((run / "clients/run-id").read_text()) == 32


def test_loading_rebuilds_a_missing_model(run, whole):
    (run / "model.safetensors").unlink()
    load_model(run)
    assert files_in(run) == files_in(whole)


def test_devices_are_not_given_another_id(run):
    lines = (json.dumps(line | {"devices": [0]}) + "\n" for line in metrics(run))
    (run / "metrics.jsonl").write_text("".join(lines))
    (run / "clients/run-id").unlink()
    with pytest.raises(FadeError, match="the devices cannot find their state"):
        resume()


def test_a_later_setting_and_the_last_newline_may_be_absent(run, script):
    script(lambda call, name, tensor: tensor)
    config = (run / "config.toml").read_text()
    (run / "config.toml").write_text(config.replace('compression = "none"\n', ""))
    (run / "metrics.jsonl").write_text((run / "metrics.jsonl").read_text().rstrip())
    assert [line["round"] for line in metrics(resume(num_server_rounds=4))] == [1, 2, 3, 4]


def test_evaluating_does_not_pass_over_a_clients_lost_state(run, fade):
    shutil.rmtree(run / "clients/1")
    assert "these clients lack their state: 1." in fade("evaluate", run)[0]


def test_the_metrics_can_be_read_without_the_checkpoint(run):
    (run / "checkpoint.safetensors").unlink()
    assert len(RunFolder(run).read_metrics()) == 3


def test_withdrawing_without_the_metrics_changes_nothing(run, fade):
    cut_at_a_line(run / "metrics.jsonl")
    before = files_in(run)
    assert "only 2 of 3 rounds" in fade("withdraw", run, 1, "--out", "new")[0]
    assert (files_in(run), Path("new").exists()) == (before, False)


@damages
@pytest.mark.parametrize("name", ["checkpoint.safetensors", "clients/0/round-2.safetensors"])
def test_withdrawal_goes_back_past_a_damaged_kept_round(run, name, damage):
    assert last_clean_round(RunFolder(run), first=3) == 2
    damage(run / "kept/round-2" / name)
    assert last_clean_round(RunFolder(run), first=3) == 1


def test_start_weights_say_what_their_folder_lacks(run, script, log):
    script(lambda call, name, tensor: tensor)
    halve(run / "checkpoint.safetensors")
    halve(run / "summary.json")
    train("new", {"start-weights": str(run), "num-server-rounds": 1})
    assert "no readable checkpoint, so the heads start fresh" in log.text
    assert "no readable summary.json" in log.text


def test_a_lost_privacy_record_leaves_the_result_standing(script):
    script(lambda call, name, tensor: tensor)
    run = train("run", {"dp-noise-multiplier": 1, "norm": "group", "num-server-rounds": 1})
    halve(run / "privacy.json")
    before = files_in(run)
    with pytest.raises(FadeError, match="the privacy spent is unknown"):
        resume(num_server_rounds=2)
    assert files_in(run) == before


@pytest.mark.slow
def test_a_comparison_rebuilds_its_own_files_without_training(fade, script, monkeypatch):
    calls = script(lambda call, name, tensor: tensor)
    monkeypatch.setattr("fade_flower.app.report.comparison.write_comparison_report", str)
    words = "compare", "fade", *as_pairs(TINY | {"epsilon": 0}), "--out", "c"
    assert not fade(*words)[0]
    before, run = files_in("c"), Path("c/runs/fade/seed-0")
    calls.clear()
    for damage in (Path.unlink, halve):
        for path in ("c/comparison.json", "c/table.csv", run / "evaluation-cascade.json"):
            damage(Path(path))
        assert not fade(*words)[0]
        assert (files_in("c"), calls) == (before, {})
    (run / "checkpoint.safetensors").unlink()
    assert "To train that run anew, move" in fade(*words)[0]


def test_a_failed_write_names_its_file_and_the_run_goes_on(run, whole, script):
    script(lambda call, name, tensor: tensor)
    said = r"Cannot write .*model\.safetensors: File too large"
    with files_limited_to(100_000), pytest.raises(FadeError, match=said):
        resume(num_server_rounds=4)
    assert checkpoint(run) == checkpoint(whole)
    assert len(metrics(resume())) == 4
