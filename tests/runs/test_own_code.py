"""A run notices when the user's own code is not what it was trained with."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from disk import files_in
from helpers import ROOT, TINY, as_pairs, summary

import fade_flower
from fade_flower import FadeError, load_model
from fade_flower.app.code_digests import digests_of_file, digests_of_named
from fade_flower.app.launch.app_folder import lay_out
from fade_flower.app.runs import provenance
from fade_flower.federation.settings.own_names import own_settings

SOURCES = {
    "mine.py": """\
from torch import nn
from parts.base import Scaled

def build(classes):
    from parts import activation
    return [nn.Flatten(), nn.Linear(784, 8), activation.make(), nn.Dropout(0.1), Scaled(),
            nn.Linear(8, classes)]
""",
    "parts/__init__.py": "",
    "parts/activation.py": "from torch import nn\ndef make():\n    return nn.ReLU()\n",
    "parts/constants.py": "SCALE = 2\n",
    "parts/base.py": """\
from torch import nn
from .constants import SCALE
class Base(nn.Module):
    def forward(self, x):
        return x * SCALE
class Scaled(Base):
    pass
""",
    "ours.py": "from fade_flower.strategies import Fade\nclass Ours(Fade):\n    luck = 1\n",
}
OWN = TINY | {"model": "mine:build", "strategy": "ours:Ours", "budgets": "full"}
OWN |= {"num-server-rounds": 1, "local-steps": 1, "attack-steps": 1}


def edit(name, old, new):
    text = Path(name).read_text()
    assert old in text
    Path(name).write_text(text.replace(old, new))


def resume():
    return fade_flower.run(out="run", resume=True, runtime="local", num_server_rounds=2)


@pytest.fixture(autouse=True)
def _sources(_own_directory, monkeypatch):
    # Python would trust a .pyc of the same second and size.
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("parts").mkdir()
    for name, text in SOURCES.items():
        Path(name).write_text(text)


@pytest.fixture
def run(script):
    script(lambda call, name, tensor: tensor)
    return fade_flower.run(OWN, out="run", runtime="local")


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("parts/activation.py", "ReLU()", "LeakyReLU()"),
        ("parts/constants.py", "2", "2.1"),
        ("parts/base.py", "x * SCALE", "x + SCALE"),
    ],
)
def test_a_model_that_computes_something_else_is_refused_until_restored(run, fade, name, old, new):
    before, module = files_in(run), name.removesuffix(".py").replace("/", ".")
    edit(name, old, new)
    for words in (["evaluate", run], ["export", run, "m.pt2"]):
        assert f"run in {run}: {module} has changed" in fade(*words)[0]
    with pytest.raises(FadeError, match=f"model: mine:build has changed, in {module}\n"):
        resume()
    assert files_in(run) == before
    Path(name).write_text(SOURCES[name])
    load_model(run)


@pytest.mark.parametrize(
    ("name", "old", "new", "said"),
    [
        ("mine.py", "Dropout(0.1)", "Dropout(0.5)", "model: mine:build has changed, in mine"),
        ("ours.py", "luck = 1", "luck = 2", "strategy: ours:Ours has changed, in ours"),
    ],
)
def test_a_change_to_training_alone_stops_only_training(run, fade, name, old, new, said):
    before = files_in(run)
    edit(name, old, new)
    assert not fade("evaluate", run, "--no-checks")[0]
    assert said in fade("run", "--resume", "--out", run, "--runtime", "local")[0]
    assert said in fade("withdraw", run, 1, "--out", "new", "--runtime", "local")[0]
    assert (files_in(run), Path("new").exists()) == (before, False)


def test_a_changed_file_that_the_model_reads_is_noticed(script):
    script(lambda call, name, tensor: tensor)
    Path("scale").write_text("2")
    edit("parts/base.py", "x * SCALE", "x * float(__import__('pathlib').Path('scale').read_text())")
    run = fade_flower.run(OWN, out="run", runtime="local")
    Path("scale").write_text("3")
    for use in (resume, lambda: load_model(run)):
        with pytest.raises(FadeError, match="does not compute what it did"):
            use()


def test_a_model_that_follows_chance_is_judged_by_its_source(script):
    script(lambda call, name, tensor: tensor)
    edit("parts/base.py", "x * SCALE", "x * __import__('random').uniform(1, SCALE)")
    load_model(run := fade_flower.run(OWN, out="run", runtime="local"))
    edit("parts/constants.py", "2", "30")
    with pytest.raises(FadeError, match=r"parts\.constants has changed"):
        load_model(run)


def test_another_processors_rounding_is_no_change(run):
    edit("parts/base.py", "x * SCALE", "x * SCALE * (1 + 1e-5)")
    assert load_model(run)(torch.zeros(1, 1, 28, 28)).shape == (1, 10)


def test_comments_layout_other_definitions_and_a_move_cost_nothing(run, monkeypatch):
    edit("mine.py", "def build(classes):\n", '# Ours.\n\ndef build(\n  classes,\n):\n    """É"""\n')
    edit(
        "parts/base.py",
        "    pass",
        "    'Twice.'\ndef spare(): ...\nif __name__ == '__main__': f()",
    )
    Path("app").mkdir()
    for name in ("mine.py", "ours.py", "parts", "run"):
        shutil.move(name, "app")
    monkeypatch.chdir("app")
    Path("ours.py").write_text(SOURCES["ours.py"], encoding="utf-8-sig", newline="\r\n")
    assert summary(resume())["rounds"] == 2


@pytest.mark.parametrize(
    "source",
    [
        "def build(kind='a'): return globals()['make_' + kind]()\ndef make_a(): return 1",
        "from parts import register\ndef build(): ...\n@register\ndef make_a(): return 1",
    ],
)
def test_a_definition_that_is_reached_without_its_name_counts(source):
    Path("mine.py").write_text(source)
    before = digests_of_named("mine:build")
    edit("mine.py", "return 1", "return 2")
    assert digests_of_named("mine:build") != before


def test_any_setting_that_names_code_is_found():
    written = {"attack": "a.b:C", "budgets": "100%:full", "data-dir": "/a:b", "seed": 1}
    assert own_settings(written) == {"attack": "a.b:C"}


@pytest.mark.parametrize("name", [provenance.SERVER_APP, provenance.CLIENT_APP])
def test_a_shipped_app_file_never_changes(name):
    """A change would make every user's copy count as edited."""
    assert list(digests_of_file(ROOT / name, "app").values()) == [provenance.AS_SHIPPED[name]]


def test_an_app_file_that_imports_what_is_gone_is_refused_before_a_run_begins(fade, monkeypatch):
    lay_out(Path("app"), ROOT)
    monkeypatch.chdir("app")
    edit("server_app.py", "fade_flower import", "fade_flower.server.rounds import")
    status = fade("run", "--out", "run")[0]
    assert "server_app.py needs what this version" in status
    assert "No module named 'fade_flower.server'" in status
    assert "Run `fade new`" in status
    assert not Path("run").exists()


def test_an_edited_app_file_is_own_code(script, monkeypatch):
    script(lambda call, name, tensor: tensor)
    lay_out(Path("app"), ROOT)
    monkeypatch.chdir("app")
    shipped = TINY | {"num-server-rounds": 1}
    assert summary(fade_flower.run(shipped, out="run", runtime="local"))["own_code"] == {}
    edit("client_app.py", "app()", "app(mods=[])")
    with pytest.raises(FadeError, match=r"client_app\.py: the app has changed"):
        resume()


def forget_code(run):
    kept = {k: v for k, v in summary(run).items() if k not in ("own_code", "model_outputs")}
    Path(run, "summary.json").write_text(json.dumps(kept))


def test_a_run_without_a_record_opens_and_goes_on(run):
    forget_code(run)
    load_model(run)
    assert summary(resume())["own_code"].keys() == {"model", "strategy"}


@pytest.mark.slow
def test_a_comparison_reuses_no_run_of_other_code(fade, script, monkeypatch):
    script(lambda call, name, tensor: tensor)
    monkeypatch.setattr("fade_flower.app.report.comparison.write_comparison_report", str)
    words = "compare", "fade", *as_pairs(OWN), "--out", "c"
    assert not fade(*words)[0]
    before = files_in("c")
    edit("ours.py", "luck = 1", "luck = 2")
    assert "strategy: ours:Ours has changed" in fade(*words)[0]
    assert files_in("c") == before


@pytest.mark.slow
def test_an_edit_during_a_comparison_does_not_reach_its_table(fade, script, monkeypatch):
    def edit_meanwhile(call, name, tensor):
        Path("ours.py").write_text(SOURCES["ours.py"].replace("1", "2"))
        return tensor

    script(edit_meanwhile)
    monkeypatch.setattr("fade_flower.app.report.comparison.write_comparison_report", str)
    status, printed = fade("compare", "fade", *as_pairs(OWN), "--seeds", 2, "--out", "c")
    assert "lacks 1 of its runs" in status
    assert "has changed, in ours, since the comparison began" in printed
