"""The manual builds, its reference is the code's, and its tutorials run as they are written."""

import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest
import tomli_w
import torch
from helpers import ROOT, summary, write_tree

from fade_flower import evaluate, predict
from fade_flower.app.launch.guard import free_port

BLOCK = re.compile(r"(?:Save this as `(\S+)`:\n\n)?```(\w+)\n(.*?)```", re.DOTALL)
SMALL = {"num-server-rounds": 1, "local-steps": 1, "batch-size": 4, "attack-steps": 1}
SMALL |= {"evaluate-samples": 2, "test-samples": 2, "clients-per-round": 2, "report": False}


def blocks(name):
    """The file that each is saved as, if any, its language and its text."""
    return BLOCK.findall((ROOT / "docs/tutorials" / f"{name}.md").read_text())


@pytest.fixture
def follow(fade, monkeypatch, capsys):
    """Follows a tutorial in this process, and returns what its last command printed."""

    def execute(program, *words):
        if program == "fade":
            status, printed = fade(*words)
            assert status == 0, words
            return printed
        if program == "cd":
            return monkeypatch.chdir(*words)
        if program == "cat":
            return Path(*words).read_text()
        assert program == "python"
        runpy.run_path(*words)
        return capsys.readouterr().out

    def run(name, shrink, swaps=()):
        for file, language, text in blocks(name):
            if file.endswith(".toml"):
                Path(file).write_text(tomli_w.dumps(shrink(tomllib.loads(text))))
            elif file:
                Path(file).write_text(text)
            elif language == "sh" and "pip install" not in text:
                for line in text.splitlines():
                    printed = execute(*(dict(swaps).get(w, w) for w in shlex.split(line)))
        return printed

    return run


@pytest.mark.slow
def test_the_tutorial_on_photographs_ends_with_the_runs_own_answer(follow):
    write_tree("photos", count=20, shape=(32, 32, 3))
    shutil.copy("photos/bee/0.png", "new.jpg")
    thin = {"pretrained": False, "model-options": "channels = [8, 8, 8, 8], layers = [1, 1, 1, 1]"}
    changes = SMALL | thin | {"image-size": 32, "num-clients": 2, "strategy": "fade-auto"}
    printed = follow("photographs", lambda given: given | changes, {"200": "2"})
    assert printed.strip() == predict("runs/photos", "new.jpg")[0].label


@pytest.mark.slow
def test_the_tutorial_on_methods_ends_with_a_table_of_all_rows(follow):
    def shrink(given):
        if "rows" not in given:
            return given | SMALL
        return given | {"seeds": 1, "tune": {}, "settings": given["settings"] | SMALL}

    printed = follow("method", shrink, {"test-samples=100": "test-samples=2"})
    assert re.findall(r"^(\w+) & [^&]*\d", printed, re.MULTILINE) == ["Ours", "FADE", "HeteroFL"]
    assert summary("runs/table/runs/mine/seed-0")["strategy"] == "mine:RoundRobin"


def script_of(name):
    """A tutorial's commands as a shell script, which also saves its files."""
    steps = [f'PATH="{Path(sys.executable).parent}:$PATH"\n']
    for file, language, text in blocks(name):
        if file:
            steps.append(f"cat > {file} <<'END'\n{text}END\n")
        elif language == "sh":
            steps.append(text)
    return "".join(steps)


def test_the_tutorial_on_an_own_app_writes_the_example():
    example = ROOT / "examples/quickstart"
    files = {example / "pyproject.toml", *example.glob("quickstart/[!_]*.py")}
    expected = {f"app/{file.relative_to(example)}": file.read_text() for file in files}
    assert {file: text for file, _, text in blocks("own-app") if file} == expected


@pytest.mark.slow
@pytest.mark.lengthy
def test_the_tutorial_on_an_own_app_ends_with_a_robust_model(family, private_flower):
    script = script_of("own-app").replace("rounds = 20", "rounds = 10")
    printed, _ = family.run("bash", "-ec", script)
    assert Path("final_model.pt").exists(), printed
    task = runpy.run_path("app/quickstart/task.py")
    (model := task["Net"]()).load_state_dict(torch.load("final_model.pt"))
    unseen = task["load_images"](SimpleNamespace(run_config={"folder": "."}), "client-1/test")
    score = evaluate(model, unseen, epsilon=0.1, steps=10, samples=200, checks=False)
    assert score.robust_accuracy > 0.25  # Guessing gives 0.1.


@pytest.mark.slow
@pytest.mark.lengthy
@pytest.mark.deployment
def test_the_tutorial_on_devices_trains_on_all_three_and_predicts_on_one(family):
    script = script_of("devices").replace("8443", str(free_port()))
    script = script.replace("rounds=5", "rounds=1 --set test-samples=6 --set evaluate-samples=6")
    printed, status = family.run("bash", "-ec", script)
    assert status == 0, printed
    assert summary("runs/fleet")["costs"]["jobs"] == 3
    answers = [line.split("\t")[:2] for line in printed.splitlines() if "\t" in line]
    assert answers
    assert all(predict("runs/fleet", file)[0].label == label for file, label in answers[:3])
    assert family.dies_out()


def test_the_reference_is_that_of_todays_code():
    for path, page in runpy.run_path(str(ROOT / "scripts/reference.py"))["pages"]().items():
        assert path.read_text() == page, "Run `make docs`."


@pytest.mark.slow
@pytest.mark.lengthy
def test_the_librarys_page_runs_and_its_model_learns(capsys):
    program, *_ = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/library.md").read_text(), re.DOTALL
    )
    exec(program, names := {})
    assert "Each round trains the whole model" in capsys.readouterr().out
    assert (names["score"].robust_accuracy, names["plan"].has_room) == (1, False)


def test_the_help_explains_a_commands_arguments(fade):
    assert "A run folder." in fade("export", "--help")[1]


@pytest.mark.slow
def test_the_site_builds_without_a_broken_link(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--site-dir", tmp_path / "site"]
    subprocess.run(command, cwd=ROOT, check=True)
    assert (tmp_path / "site/tutorials/photographs.html").exists()


def test_the_links_also_lead_somewhere_as_plain_markdown():
    for page in (ROOT / "README.md", *ROOT.glob("docs/**/*.md")):
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
            slugs = [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
            assert anchor in slugs, (page.name, path, anchor)
