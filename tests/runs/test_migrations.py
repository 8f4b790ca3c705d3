"""Folders of earlier formats, as they are read and as they take today's format."""

import re
import shutil
from pathlib import Path

import pytest
import tomli_w
import torch
from helpers import summary, tiny, train

import fade_flower
from fade_flower import FadeError
from fade_flower.app.launch.app_folder import merged
from fade_flower.app.runs import folder as folder_module
from fade_flower.app.runs.folder import RunFolder
from fade_flower.app.runs.migrations import FORMAT_VERSION, migrated_checkpoint, migrated_settings
from fade_flower.app.runs.resuming import new_settings
from fade_flower.app.runs.trained import read_trained
from fade_flower.core.options.choices import Choice
from fade_flower.core.options.sources import read_config
from fade_flower.core.training.objectives import objective_for
from fade_flower.methods.fedprophet import Stage

MODEL = """
from torch import nn

def build(classes):
    frozen = nn.Linear(8, 8).requires_grad_(False)
    return [nn.Flatten(), nn.Linear(784, 8), nn.ReLU(), frozen, nn.ReLU(), nn.Linear(8, classes)]
"""


@pytest.fixture(params=["format-1", "format-2"])
def old(request):
    return RunFolder(shutil.copytree(Path(__file__).with_name(request.param), "run"))


@pytest.mark.parametrize("writes", range(5))
def test_a_kill_at_any_write_of_a_migration_leaves_the_same_settings(old, monkeypatch, writes):
    # With this, the meaning of the stored budgets rests on the summary.
    old.config.write_text(
        re.sub("budgets = .*", 'budgets = "100%:2-modules"', old.config.read_text())
    )
    old.update_summary(partitions={"2-modules": ["conv1", "conv2", "conv3..fc2"]})
    settings, write, left = old.read_settings(), folder_module.write_whole, iter(range(writes))

    def write_until_killed(path, content):
        if next(left, None) is None:
            raise KeyboardInterrupt
        write(path, content)

    monkeypatch.setattr(folder_module, "write_whole", write_until_killed)
    if writes == 4:
        old.begin(settings, {})
    else:
        with pytest.raises(KeyboardInterrupt):
            old.begin(settings, {})
    assert old.read_settings() == settings
    assert (summary(old.path)["format_version"] == FORMAT_VERSION) == (writes >= 2)


def test_half_transfer_becomes_compression_also_when_the_config_is_run_again(old):
    text = old.config.read_text()
    old.config.write_text(text.replace("half-transfer = false", "half-transfer = true"))
    assert old.read_settings().compression == "float16"
    assert new_settings(merged(old.config)) == old.read_settings()


def test_a_config_that_was_copied_out_of_its_folder_still_runs(old):
    copy = shutil.copy(old.config, "config.toml")
    assert new_settings(merged(copy)).learning_rate == old.read_settings().learning_rate


def test_a_run_keeps_its_layers_where_a_frozen_one_was_merged(script, monkeypatch):
    calls = script(lambda call, name, tensor: tensor)
    Path("mine.py").write_text(MODEL)
    given = {"model": "mine:build", "budgets": "2-modules", "num-server-rounds": 1}
    with monkeypatch.context() as as_before:
        as_before.setattr(
            "fade_flower.app.run_model.experiment.resumed_blueprint", lambda _: '["1", "5"]'
        )
        run = RunFolder(train("run", given))
    run.update_summary(format_version=2)
    stored = read_config(run.config) | {"merge-frozen-layers": True}
    run.config.write_text(tomli_w.dumps(stored))
    with pytest.raises(FadeError, match="merge-frozen-layers: this setting was removed"):
        new_settings(merged(run.config))

    fade_flower.run(out=run.path, resume=True, runtime="local", num_server_rounds=3)
    first_modules = [
        call for (done, _), call in calls.items() if done > 1 and not call.job.module[0]
    ]
    assert first_modules
    assert all({"1.weight", "3.weight"} <= call.start.keys() for call in first_modules)
    assert [layer.name for layer in read_trained(run.path)[0].layers] == ["1", "5"]


@pytest.mark.parametrize(
    ("loss", "modules", "meant"),
    [
        ("best", ["a..c"], "memory-of-2-modules"),
        ("head", ["a", "b..c"], "2-modules"),
        ("head", ["a..b", "c", "d"], "cuts=b+c"),
    ],
)
def test_n_modules_keeps_the_meaning_that_it_had(loss, modules, meant):
    stored = {"module-loss": loss, "budgets": "20%:full, 80%:2-modules"}
    for _ in range(2):
        stored = migrated_settings(stored, 2, {"2-modules": modules})
        assert stored["budgets"] == f"20%:full, 80%:{meant}"


def test_a_stored_robust_accuracy_is_pgds(old):
    assert old.read_summary()["pgd_accuracy"] == summary(old.path)["robust_accuracy"]


@pytest.mark.parametrize(
    ("key", "advice"),
    [("half-transfer", "compression = 'float16'"), ("merge-frozen-layers", "Leave")],
)
def test_a_removed_setting_is_refused_unless_it_is_off(key, advice):
    assert tiny({key: False}) == tiny()
    with pytest.raises(FadeError, match=f"{key}: this setting was removed.* {advice}"):
        tiny({key: True})


def test_fedprophets_stage_loses_a_best_score_that_has_no_model():
    stored = {"server@stage": torch.tensor([1, 4, 0.5, 2, 1.5, 90, 3])}
    [stage] = migrated_checkpoint(stored, "fedprophet").values()
    assert Stage(*stage.tolist()) == Stage(1, 4, 0.5, 2, 1.5, best=0, stale_rounds=3)
    assert migrated_checkpoint(stored, "mine:Mine") is stored


def test_a_stored_calfat_run_finds_its_objective():
    stored = {"strategy": "calfat", "objective": "fade_flower.strategies.calfat:Calibrated"}
    name = migrated_settings(stored, 2)["objective"]
    assert type(objective_for(Choice(name))).__name__ == "Calibrated"
