"""`fade compare`, on a linear model so that many runs are quick."""

import csv
import json
import math
from pathlib import Path
from statistics import mean, stdev

import numpy as np
import pytest
from helpers import ANY_STRATEGY, as_pairs, metrics, random_images, summary

import fade_flower
from fade_flower.app import api
from fade_flower.app.report import comparison
from fade_flower.core.training.local import Trainer

SMALL = ANY_STRATEGY | {"model": "mine:build", "budgets": "2-modules", "epsilon": 0.02}
SMALL |= {"test-samples": 30, "evaluate-samples": 30}


@pytest.fixture
def compare(fade, monkeypatch):
    Path("mine.py").write_text(
        "from torch import nn\n"
        "def build(): return [nn.Sequential(nn.Flatten(), nn.Linear(784, 16)), nn.Linear(16, 10)]"
    )
    monkeypatch.setattr(comparison, "write_comparison_report", lambda out: out / "report.html")
    return lambda *words: fade("compare", *as_pairs(SMALL), "--out", "c", "--jobs", 1, *words)


def table():
    with Path("c/table.csv").open(encoding="utf-8-sig", newline="") as file:
        return {row["run"]: row for row in csv.DictReader(file)}


@pytest.mark.slow
def test_rows_are_configs_times_settings_and_cells_are_over_seeds(compare):
    status, printed = compare("fade", "fedavg", "--vary", "momentum=0,0.5", "--seeds", 2)
    assert status == 0
    assert list(table()) == [f"{n} momentum={m}" for n in ("fade", "fedavg") for m in (0, 0.5)]
    runs = sorted(Path("c/runs/fedavg,momentum=0.5").glob("seed-*"))
    row, found = table()["fedavg momentum=0.5"], [summary(run)["robust_accuracy"] for run in runs]
    assert float(row["robust_mean"]) == pytest.approx(mean(found))
    assert float(row["robust_std"]) == pytest.approx(stdev(found))
    assert f"{100 * mean(found):.1f} ± {100 * stdev(found):.1f}" in printed
    # 2 rounds of 4 clients, each way, of a model with this many float32 weights.
    assert int(row["bytes_moved"]) == 2 * 4 * 2 * 4 * (785 * 16 + 17 * 10)
    assert "over their memory budget" in row["notes"]
    assert "budget" not in table()["fade momentum=0"]["notes"]
    cohorts = [metrics(run)[0]["clients"] for run in (*runs, "c/runs/fade,momentum=0/seed-1")]
    assert cohorts[0] != cohorts[1] == cohorts[2]


@pytest.mark.slow
def test_from_python_it_returns_the_rows_of_its_table(compare):
    vary = {"local_steps": [1, 2]}
    shared = {key: value for key, value in SMALL.items() if key != "local-steps"}
    rows = fade_flower.compare("fedavg", out="c", vary=vary, test="pgd", jobs=1, **shared)
    assert [row["run"] for row in rows] == [*table()]
    assert rows[1]["flops"] == 2 * rows[0]["flops"]
    own = summary("c/runs/fedavg,local-steps=2/seed-0")
    assert (rows[1]["robust_mean"], rows[1]["robust_std"]) == (own["pgd_accuracy"], None)
    with pytest.raises(fade_flower.FadeError, match="give momentum a list"):
        fade_flower.compare("fedavg", out="d", vary={"momentum": 0.5})


def test_a_failed_run_loses_nothing_and_is_tried_again(compare, monkeypatch):
    def fail_one(self, job, *given):
        assert (self.options.strategy, self.options.seed, job.server_round) != ("fade", 0, 2)
        return train(self, job, *given)

    train, words = Trainer.train, ("fade", "fedavg", "--seeds", 2)
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "train", fail_one)
        assert "lacks 1 of its runs" in compare(*words)[0]
    assert [row["seeds"] for row in table().values()] == ["1", "2"]
    assert "Seed 0 failed: Every client failed in round 2" in table()["fade"]["notes"]

    status, printed = compare(*words)
    assert (status, printed.count("round 1/2"), printed.count("round 2/2")) == (0, 0, 1)
    assert [row["seeds"] for row in table().values()] == ["2", "2"]
    monkeypatch.setattr(api, "run", None)
    assert compare(*words)[0] == 0
    assert "momentum is 0.9 in the run, not 0.1" in compare(*words, "--set", "momentum=0.1")[0]


def test_an_interruption_keeps_the_rows_that_were_done(compare, monkeypatch):
    def interrupt(*given, **options):
        raise KeyboardInterrupt

    tune = "--tune", "momentum=0"
    compare("fade", *tune)
    before = table()["fade"]
    monkeypatch.setattr(api, "run", interrupt)
    assert compare("fedavg", "fednova", "fade", *tune)[0] == 130
    assert table()["fade"] == before
    lines = Path("c/table.md").read_text().splitlines()[:5]
    assert {line.count("|") for line in lines} == {11}


def test_runs_on_other_images_are_not_mixed_in(compare):
    def compare_on(seed, *rows):
        np.savez("x.npz", x=random_images(200, (28, 28), seed), y=np.arange(200) % 10)
        given = "dataset=folder", "data-dir=x.npz", "split=iid"
        return compare(*rows, *(word for pair in given for word in ("--set", pair)))[0]

    assert compare_on(0, "fade") == 0
    assert "the images have changed" in compare_on(1, "fade", "fedavg")


@pytest.mark.slow
def test_tuning_goes_by_validation_and_the_winner_is_tested_in_full(compare):
    assert compare("fedavg", "--tune", "learning-rate=1e-9,0.05,1e-8", "--seeds", 2)[0] == 0
    [row] = json.loads(Path("c/comparison.json").read_text())["rows"]
    for value, (robust, _) in row["tuning"]["validation"].items():
        last = metrics(f"c/runs/fedavg/learning-rate={value}/seed-0")[-1]
        assert robust == last["validation_robust_accuracy"]
    assert table()["fedavg"]["tuned"] == "learning-rate=0.05"
    assert "at the edge" in table()["fedavg"]["notes"]
    assert [(r["seed"], r["samples"]) for r in row["results"]] == [(0, 30), (1, 30)]
    assert len(list(Path("c/runs").rglob("summary.json"))) == 4


@pytest.mark.slow
def test_an_open_search_goes_on_until_its_best_lies_inside(compare, monkeypatch):
    def peak_at_a_hundredth(folder):
        return 0.0, -abs(math.log(folder.read_settings().learning_rate / 0.01))

    monkeypatch.setattr("fade_flower.app.cli.compare.validation_of", peak_at_a_hundredth)
    Path("base.toml").write_text("strategy = 'fade'\nmomentum = 0.5")
    assert compare("fedavg", "--base", "base.toml", "--tune", "learning-rate=0.02,0.04,...")[0] == 0
    [row] = json.loads(Path("c/comparison.json").read_text())["rows"]
    assert list(row["tuning"]["validation"]) == ["0.02", "0.04", "0.01", "0.005"]
    assert table()["fedavg"]["tuned"] == "learning-rate=0.01"
    config = Path("c", row["results"][0]["folder"], "config.toml").read_text()
    assert {'strategy = "fedavg"', "momentum = 0.5"} <= set(config.splitlines())


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["fade", "feddynat-drop"], "feddynat-drop: budgets: no client can afford"),
        (["fade", "fade"], "fade is given twice"),
        (["fade", "--vary", "momentum=0.1,0.2,..."], "dots are for --tune"),
        (["fade", "--tune", "momentum=0.1,..."], "two or more positive numbers"),
        (["fade", "--vary", "momentum"], "takes KEY=A,B,C"),
        (["fade", "--vary", "momentun=0,0.5"], "Did you mean 'momentum'?"),
        (["fade", "--vary", "seed=1,2"], "See --seeds"),
        (["fade", "--vary", "epsilon=0,0.1"], "decided by another"),
        (["fade", "--vary", "budgets=50%:full,50%:2-modules"], "with semicolons"),
        (["fade", "--tune", "learning-rate=0.1,fast"], "learning-rate"),
        (["fedprox", "--tune", "proximal-mu=0.01,0"], "fedprox is fedavg"),
        (["fade", "--tune", "momentum=0,0.5", "--tune", "learning-rate=1,2"], "takes one setting"),
        (
            [
                "fade",
                "--seeds",
                1000,
                "--vary",
                f"momentum={','.join(f'0.{n}1' for n in range(11))}",
            ],
            "over the limit",
        ),
    ],
)
def test_any_bad_row_is_refused_before_the_first_trains(compare, words, said):
    assert said in compare(*words)[0]
    assert not Path("c").exists()


def test_somebody_elses_folder_is_left_alone(compare):
    Path("c").mkdir()
    Path("c/table.csv").write_text("mine")
    assert "never overwritten" in compare("fade")[0]
    assert Path("c/table.csv").read_text() == "mine"
