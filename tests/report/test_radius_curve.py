import json
from pathlib import Path

import pytest
from helpers import ANY_STRATEGY, as_pairs, summary, train

import fade_flower

TITLE = "Robust accuracy against the radius"


@pytest.mark.slow
def test_a_curve_is_saved_and_drawn_until_the_run_trains_on(fade):
    run = train("run", {"report": True, "epsilon": 0.1})
    assert TITLE not in (run / "report.html").read_text()
    found = fade_flower.evaluate(run, steps=2, curve=True, checks=False).report["curve"]
    assert json.loads((run / "curve.json").read_text())["curve"] == found
    assert found[0] == {"epsilon": 0, "robust_accuracy": summary(run)["clean_accuracy"]}
    assert found[-1]["epsilon"] == 0.2
    assert fade("evaluate", run, "--steps", 1, "--no-checks")[0] == 0
    assert "on 4 test images under PGD-2 in L-inf" in (run / "report.html").read_text()
    train(run, {"resume": True, "num-server-rounds": 3}, base={})
    assert TITLE not in (run / "report.html").read_text()


@pytest.mark.slow
def test_a_finished_comparison_gets_curves_without_training_again(fade):
    words = "compare", "fedavg", "--out", "c", "--attack", "pgd", "--results", "kept", "--jobs", 1
    words += (*as_pairs(ANY_STRATEGY | {"num-server-rounds": 1, "test-samples": 2}),)
    assert fade(*words)[0] == 0
    status, printed = fade(*words, "--curve")
    assert (status, "round 1/1" in printed) == (0, False)
    assert "on 2 test images under PGD-20" in Path("c/report.html").read_text()
