"""`fade compare` from one file, side by side, and with a small file kept of each run."""

import csv
import json
import signal
import time
from pathlib import Path

import pytest
import tomli_w
from helpers import ANY_STRATEGY, FADE, checkpoint, summary

from fade_flower.app import api
from fade_flower.app.cli.compare_file import Flags, design_of
from fade_flower.app.cli.compare_jobs import SideBySide, room_for_runs
from fade_flower.app.comparison import scoring
from fade_flower.core.hardware import threads_limited_to
from fade_flower.errors import FadeError

SMALL = ANY_STRATEGY | {
    "model": "mine:build",
    "budgets": "2-modules",
    "epsilon": 0.02,
    "test-samples": 30,
}
ROWS = """
[rows.joint]
label = "Joint & plain"
strategy = "fedavg"
[rows.fade]
"""


@pytest.fixture(autouse=True)
def _linear_model():
    Path("mine.py").write_text(
        "from torch import nn\n"
        "def build(): return [nn.Sequential(nn.Flatten(), nn.Linear(784, 16)), nn.Linear(16, 10)]"
    )


def write(top="", rows=ROWS, **changes):
    settings = tomli_w.dumps({"settings": SMALL | changes})
    Path("table.toml").write_text(f"{top}\n{settings}\n{rows}", encoding="utf-8-sig")
    return "table.toml"


def rows_of(*given, **flags):
    flags = {"bases": (), "shared": {}, "varied": (), "tuned": None} | flags
    return {row.name: row for row in design_of([write(*given)], Flags(**flags)).spread().rows}


def table(out="c"):
    with Path(out, "table.csv").open(encoding="utf-8-sig", newline="") as file:
        return {row["run"]: row for row in csv.DictReader(file)}


def test_one_strategys_option_is_varied_beside_rows_that_lack_it():
    rows = rows_of(
        "tune.learning-rate = [0.1, 0.2, '...']",
        """
        [rows.fedavg]
        learning_rate = 0.5
        [rows.sfat]
        label = "SFAT"
        strategy-options = { top_share = 0.5 }
        vary.strategy-options.alpha = [0.1, 0.3]
        [rows.fedprox]
        tune.proximal-mu = [0.01, 0.1]
        """,
        shared={"seed": "7"},
    )
    assert [row.label for row in rows.values()] == [
        *("", "SFAT, alpha = 0.1", "SFAT, alpha = 0.3", "")
    ]
    _, first, second, _ = rows.values()
    assert first.given["strategy-options"] == "top_share = 0.5, alpha = 0.1"
    assert (second.given["strategy"], second.given["seed"]) == ("sfat", "7")
    assert "strategy-options" not in rows["fedavg"].given
    tuned = [row.tuned and (row.tuned.key, row.tuned.ratio) for row in rows.values()]
    assert tuned == [None, ("learning-rate", 2), ("learning-rate", 2), ("proximal-mu", 0)]


@pytest.mark.parametrize(
    ("top", "rows", "said"),
    [
        ("seed = 3", ROWS, "Did you mean 'seeds'?"),
        ("model = 'cnn7'", ROWS, r"belongs under \[settings\]"),
        ("seeds = 0", ROWS, "seeds: should be greater than or equal to 1"),
        ("label = 'a}b'", ROWS, "label: "),
        ("", "[[row]]\nstrategy = 'fade'", "Did you mean 'rows'?"),
        ("", "[rows.fedavgg]", "Did you mean 'fedavg'?"),
        ("", "[rows.fade]\nvary.momentum = 0.5", "takes a list"),
        ("", "[rows.fade]\nvary.momentum = [0.1, 0.2, '...']", "dots are for"),
        ("tune = {momentum = [0], learning-rate = [1]}", ROWS, "tune takes one setting"),
        ("", "[rows.fade]\nlabel = 'A'\n[rows.fedavg]\nlabel = 'A'", "A labels two rows"),
    ],
)
def test_a_wrong_file_is_refused_with_its_cause(top, rows, said):
    with pytest.raises(FadeError, match=said):
        rows_of(top, rows)


def test_a_misspelt_row_does_not_take_the_strategy_of_the_others():
    assert rows_of("", "[rows.slow]", bases=["fedavg"])["slow"].given["strategy"] == "fedavg"
    with pytest.raises(FadeError, match="Did you mean 'heterofl'"):
        rows_of("", "[rows.heterofll]", bases=["fedavg"])


def test_a_flag_that_sets_what_the_file_tunes_wins():
    [row] = rows_of("tune.momentum = [0, 0.5]", "[rows.fade]", shared={"momentum": "0.1"}).values()
    assert (row.tuned, row.given["momentum"]) == (None, "0.1")


@pytest.mark.slow
def test_a_label_changes_without_training_anew(fade, monkeypatch):
    assert fade("compare", write("label = 'tab:mine'"), "--out", "c", "--jobs", 1)[0] == 0
    monkeypatch.setattr(api, "run", None)
    assert fade("compare", write("", ROWS.replace("plain", "whole")), "--out", "c")[0] == 0
    assert table()["joint"]["label"] == "Joint & whole"
    assert r"Joint \& whole & " in Path("c/table.tex").read_text()
    assert "Joint &amp; whole" in Path("c/report.html").read_text()


@pytest.mark.slow
def test_clean_pgd_and_autoattack_stand_side_by_side(fade, monkeypatch):
    def autoattack(assessment, request):
        return {"attack": "autoattack", "robust_accuracy": 0.0, "trusted": True}

    monkeypatch.setattr(scoring.Assessment, "report", autoattack)
    printed = fade(
        "compare",
        write("attack = 'autoattack'", epsilon=0.001),
        "--results",
        "kept",
        "--out",
        "c",
        "--jobs",
        1,
    )[1]
    found = summary("c/runs/fade/seed-0")["robust_accuracy"]
    assert (float(table()["fade"]["pgd_mean"]), table()["fade"]["robust_mean"]) == (found, "0.0")
    assert found > 0
    assert "clean % PGD-20 % AutoAttack %" in " ".join(printed.split())

    monkeypatch.setattr(api, "run", None)
    kept = Path("kept/fade/seed-0.json").read_bytes()
    assert (
        fade("compare", "table.toml", "--attack", "pgd", "--results", "kept", "--out", "d")[0] == 0
    )
    assert float(table("d")["fade"]["robust_mean"]) == found
    assert Path("kept/fade/seed-0.json").read_bytes() == kept


@pytest.mark.slow
@pytest.mark.lengthy
def test_result_files_stand_in_for_run_folders_on_another_machine(fade, monkeypatch):
    top, flags = "results = 'kept'\nseeds = 2\ntune.momentum = [0, 0.5]", ("--jobs", 1)
    assert fade("compare", write(top), "--out", "c", *flags)[0] == 0
    files = sorted(Path("kept").rglob("*.json"))
    assert len(files) == 2 * 3
    assert str(Path.cwd()) not in files[0].read_text()
    early = json.loads(files[0].read_text())
    del early["origin"]["settings"]["modality"]  # As from before that setting.
    files[0].write_text(json.dumps(early))

    with monkeypatch.context() as patch:
        patch.setattr(api, "run", None)
        assert fade("compare", write(top, device="auto"), "--out", "d", *flags)[0] == 0
    assert Path("d/table.tex").read_text() == Path("c/table.tex").read_text()
    assert "Learning curves" in Path("d/report.html").read_text()
    assert not Path("d/runs").exists()

    refusal = fade("compare", write(top, epsilon=0.03), "--out", "e", *flags)[0]
    assert "is of another run: epsilon was 0.02, not 0.03" in refusal
    Path("mine.py").write_text(Path("mine.py").read_text().replace("16", "17"))
    assert "your own code" in fade("compare", write(top), "--out", "e", *flags)[0]
    files[0].write_text("{")
    assert "is damaged" in fade("compare", write(top, "[rows.fade]"), "--out", "e", *flags)[0]


@pytest.mark.slow
@pytest.mark.lengthy
def test_runs_side_by_side_equal_runs_in_turn_and_one_may_fail(fade):
    rows = "[rows.fade]\n[rows.fedavg]\nlearning-rate = 1e38"
    status, printed = fade("compare", write("", rows), "--out", "c", "--jobs", 2)
    assert "lacks 1 of its runs" in status
    assert "runs/fade/seed-0: round 2/2" in printed
    assert "Seed 0 failed: Every client failed in round 1" in table()["fedavg"]["notes"]
    fade("compare", write("", rows), "--out", "d", "--jobs", 1)
    assert checkpoint("c/runs/fade/seed-0") == checkpoint("d/runs/fade/seed-0")
    assert table("c") == table("d")


@pytest.mark.slow
@pytest.mark.lengthy
def test_an_interruption_ends_the_runs_side_by_side(family):
    words = "compare", write(**{"num-server-rounds": 10**5}), "--out", "c", "--jobs", "2"
    command = family.start(*FADE, *words)
    runs = [Path("c/runs", name, "seed-0") for name in ("joint", "fade")]
    while not all((run / "checkpoint.safetensors").exists() for run in runs):
        assert command.poll() is None
        time.sleep(0.1)
    command.send_signal(signal.SIGINT)
    assert command.wait(60) == 130
    assert [summary(run)["status"] for run in runs] == ["interrupted"] * 2


def test_each_job_has_its_share_of_the_cores_and_a_gpu_of_its_own(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    with threads_limited_to(4):
        shares = SideBySide(2, gpus=2)._shares
        assert [room_for_runs(1, gpus=0), room_for_runs(1, 2), room_for_runs(2**60, 2)] == [4, 2, 1]
    expected = [{"OMP_NUM_THREADS": "2", "CUDA_VISIBLE_DEVICES": card} for card in "35"]
    assert [shares.get(), shares.get()] == expected
