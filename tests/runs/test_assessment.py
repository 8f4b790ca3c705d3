"""`fade evaluate`."""

import json
from pathlib import Path
from statistics import fmean

import pytest
from helpers import all_in, summary, train


def evaluated(fade, run, *words):
    status, printed = fade("evaluate", run, "--json", *words)
    assert status == 0
    return json.loads(printed)


@pytest.mark.slow
def test_it_repeats_the_runs_own_figures_and_takes_them_apart(fade, learnt_run):
    report, own = evaluated(fade, learnt_run, "--no-checks"), summary(learnt_run)
    for key in ("clean_accuracy", "robust_accuracy", "robust_interval", "attack", "samples"):
        assert report[key] == own[key]
    assert report["trusted"] is None
    assert [group["class"] for group in report["by_class"]] == own["images"]["classes"]
    assert [group["client"] for group in report["by_client"]] == list(range(12))
    for groups in (report["by_class"], report["by_client"]):
        sizes = [group["samples"] for group in groups]
        assert sum(sizes) == 500
        mean = fmean([group["robust_accuracy"] for group in groups], sizes)
        assert mean == pytest.approx(own["robust_accuracy"])


@pytest.mark.slow
def test_the_curve_falls_from_the_clean_accuracy_to_nothing(fade, learnt_run):
    report = evaluated(fade, learnt_run, "--epsilon", "1/4", "--samples", 30, "--curve")
    radii, shares = zip(*(point.values() for point in report["curve"]), strict=True)
    assert (radii[0], radii[4], radii[-1]) == (0, 0.25, 0.5)
    assert (shares[0], shares[4], shares[-1]) == (
        report["clean_accuracy"],
        report["robust_accuracy"],
        0,
    )
    assert list(shares) == sorted(shares, reverse=True)
    assert report["trusted"] is True


def test_autoattack_runs_on_a_real_model(fade, learnt_run):
    words = "--attack", "autoattack", "--epsilon", 0.4, "--samples", 6, "--no-checks"
    report = evaluated(fade, learnt_run, *words)
    assert report["attack_parts"] == ["apgd-ce", "apgd-t", "fab-t", "square"]
    assert report["clean_accuracy"] > report["robust_accuracy"] == 0


def test_a_model_that_misleads_the_attack_is_called_out(fade):
    Path("mine.py").write_text(
        "from torch import nn\n"
        "class Misleading(nn.Flatten):\n"
        "    def forward(self, x): return super().forward(2 * x.detach() - x)\n"
        "def build(): return [Misleading(), nn.Linear(784, 10)]\n"
    )
    given = all_in(
        2, model="mine:build", budgets="full", epsilon=0, local_steps=20, test_samples=40
    )
    run = train("a", given | {"learning-rate": 0.01})
    assert evaluated(fade, run, "--epsilon", 0.2)["trusted"] is False
    printed = fade("evaluate", run, "--epsilon", 0.2)[1]
    assert "Check FAILED, black box" in printed
    assert "The robust accuracy cannot be trusted" in printed


def test_a_model_with_one_answer_is_not_said_to_mislead_the_attack(fade):
    Path("mine.py").write_text(
        "from torch import nn\n"
        "class Blind(nn.Flatten):\n"
        "    def forward(self, x): return super().forward(1e-9 * x)\n"
        "def build(): return [Blind(), nn.Linear(784, 10)]\n"
    )
    run = train("a", all_in(1, model="mine:build", budgets="full", test_samples=100))
    printed = fade("evaluate", run)[1]
    assert "right on one class alone" in printed
    assert "Use AutoAttack" not in printed


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["fedbn", "fedrbn"])
def test_clients_own_norms_are_used_and_labelled(fade, strategy):
    given = all_in(2, strategy=strategy, budgets="50%:full, 50%:2-modules", local_steps=10)
    run = train("a", given | {"test-samples": 60, "epsilon": 0.02, "learning-rate": 0.02})
    report, own = evaluated(fade, run, "--no-checks"), summary(run)
    assert report["clean_accuracy"] == own["clean_accuracy"] > 0.2
    assert (report["comparable"], report["caveat"]) == (False, own["caveat"])
    wider = evaluated(fade, run, "--no-checks", "--epsilon", 0.9, "--steps", 1)
    assert wider["clean_accuracy"] == own["clean_accuracy"]
