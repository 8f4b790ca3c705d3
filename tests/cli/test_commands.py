import io
import json
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
from helpers import TINY, as_pairs, summary

from fade_flower.app.cli.plan_view import show_plans
from fade_flower.app.launch.display import Display


@pytest.mark.slow
def test_a_log_gets_plain_lines(fade):
    status, printed = fade("run", "fade", *as_pairs(TINY), "--runtime", "local", "--out", "a b")
    lines, result = printed.splitlines(), summary("a b")
    assert status == 0
    assert "\x1b" not in printed
    assert lines[-8].startswith("round 1/2  loss ")
    assert "left  validation: clean" in lines[-7]
    assert lines[-4].startswith(f"  clean accuracy   {result['clean_accuracy']:.1%}  (95% interval")
    assert lines[-2].startswith(f"  under PGD-20     {result['pgd_accuracy']:.1%}")
    assert lines[-1] == f"Run folder: {Path('a b').resolve()}"
    assert (result["status"], result["rounds"], result["attack"]) == ("finished", 2, "cascade")


def test_a_terminal_gets_a_bar(monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setattr(sys, "stdout", io.StringIO())
    display = Display()
    display.show("round 3/40  loss 1.250  0:37 left")
    [task] = display.bar.tasks
    assert (task.completed, task.total, task.fields["details"]) == (3, 40, "loss 1.250  0:37 left")
    assert sys.stdout.getvalue() == ""


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["run", "--set", "modle=cnn7"], "Did you mean 'model'?"),
        (["run", "faed"], "Did you mean 'fade'?"),
        (["run", "seed=3"], "Did you mean --set seed=3?"),
        (["run", "--runtime", "rey"], "Did you mean 'ray'?"),
        (["run", "--nodes", "0"], "nodes: choose from 1"),
        (["run", "--set", "budgets=1MB"], "no cut of cnn7-small fits 1MB"),
        (["run", "--set", "dataset=folder"], "data-dir: dataset = 'folder' needs it"),
        (["run", "--set", "budgets=1g", "--set", "fast-path=false"], "cannot keep to the budget"),
        (["run", "--resume"], "there is no run under"),
        (["evaluate", "absent"], "is not a run folder"),
        (["evaluate", "absent", "--attack", "autoatack"], "Did you mean 'autoattack'?"),
        (["evaluate", "absent", "--attack", "autoattack", "--steps", "5"], "are PGD's"),
        (["report", "absent"], "is not a run folder"),
        (["export", "absent", "model.bin"], "end the name in .pt2"),
    ],
)
def test_bad_input_is_one_message_and_leaves_nothing(fade, words, said):
    status, _ = fade(*words)
    assert status.startswith("Error: ")
    assert said in status
    assert list(Path().iterdir()) == []


def test_a_new_app_folder_supplies_defaults_and_configs(fade, monkeypatch):
    assert fade("new", "mine")[0] == 0
    assert "never overwritten" in fade("new", "mine")[0]
    monkeypatch.chdir("mine")
    pyproject = Path("pyproject.toml")
    pyproject.write_text(pyproject.read_text().replace('model = "cnn7-small"', 'model = "cnn7"'))
    thirds = 'strategy = "fade"\nbudgets = "3-modules"\nbatch-size = 4'
    Path("strategies/thirds.toml").write_text(thirds)
    plans = json.loads(fade("plan", "thirds", "--set", "batch-size=6", "--json")[1])
    assert (plans["model"], plans["batch_size"], len(plans["budgets"][0]["modules"])) == (
        "cnn7",
        6,
        3,
    )


@pytest.mark.slow
def test_a_plan_needs_no_data(fade):
    given = [
        "fade",
        "--set",
        "dataset=cifar100",
        "--set",
        "data-dir=absent",
        "--set",
        "budgets=8MiB",
    ]
    plans = json.loads(fade("plan", *given, "--json")[1])
    [budget], whole = plans["budgets"], plans["whole_model"]
    assert budget["budget_bytes"] == 8 * 2**20
    assert [name for module in budget["modules"] for name in module["layers"]] == whole["layers"]
    assert sum(module["parameters"] for module in budget["modules"]) == whole["parameters"]
    assert all(0 < module["memory_bytes"] <= 8 * 2**20 for module in budget["modules"])
    assert "100% of clients on 8MiB" in fade("plan", *given)[1]
    assert list(Path().iterdir()) == []


@pytest.mark.slow
def test_a_narrow_terminal_loses_a_plans_bars_before_a_word_is_broken(fade, monkeypatch, capsys):
    given = "plan", "fade", "--set", "model=resnet18", "--set", "budgets=128MiB"
    plans = json.loads(fade(*given, "--json")[1])
    [budget] = plans["budgets"]
    names = [f"{module['layers'][0]}..{module['layers'][-1]}" for module in budget["modules"]]
    bars = []
    for width in range(70, 100):
        monkeypatch.setenv("COLUMNS", str(width))
        show_plans(plans)
        printed = capsys.readouterr().out
        assert set(names) <= set(printed.split())
        assert "…" not in printed
        bars.append("#" in printed)
    assert (bars[0], bars[-1]) == (False, True)


@pytest.mark.slow
def test_split_writes_a_folder_for_each_device(fade):
    given = ["--set", "num-clients=3", "--out", "devices"]
    assert "Wrote 3 folders to devices." in fade("split", *given)[1]
    assert sorted(path.name for path in Path("devices").iterdir()) == [
        f"client-{n}" for n in range(3)
    ]
    assert len(list(Path("devices").glob("*/train/T-shirt_top/*.png"))) == 540
    assert "never overwritten" in fade("split", *given)[0]


def test_the_version_is_the_installed_one(fade):
    status, printed = fade("--version")
    assert (status, printed.partition("+")[0]) == (0, f"fade-flower {version('fade-flower')}")


def test_the_last_word_of_a_setting_leads_to_its_whole_name(fade):
    assert "'num-server-rounds'" in fade("plan", "--set", "rounds=3")[0]
