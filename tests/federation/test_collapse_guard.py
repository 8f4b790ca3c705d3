"""The guard: by scripted scores and updates, and on a run that really collapses."""

import json

import pytest
from helpers import (
    all_in,
    assert_all,
    checkpoint,
    metrics,
    start_of,
    summary,
    tiny,
    train,
    weights,
    write_tree,
)

from fade_flower import FadeError
from fade_flower.app.comparison.scoring import validation_of
from fade_flower.app.runs.folder import RunFolder
from fade_flower.core.evaluation.accuracy import Score
from fade_flower.federation.server.evaluator import Evaluator, Scores
from fade_flower.federation.wire.messages import EvalReply, EvalRequest, pack, read_header
from fade_flower.methods.privacy import mechanism

GUARDED = all_in(2, budgets="full", attack_steps=1, evaluate_every=1, epsilon_ramp=0)
GUARDED |= {"collapse-guard": True}
BIAS = "fc2.linear.bias"


@pytest.fixture
def guarded(monkeypatch, script):
    """Each round adds 1 to every weight. Of 1,000 images 800 are right, and these many robust."""
    calls = script(lambda call, name, tensor: tensor + 1)

    def run(out, robust, changes=None):
        def score(evaluator, arrays, part):
            return Scores(Score(1000, 800, robust[max(calls)[0] - 1]), {}, {})

        monkeypatch.setattr(Evaluator, "_scores", score)
        calls.clear()
        run = train(out, GUARDED | {"num-server-rounds": len(robust)} | (changes or {}))
        steps = {number: call.job.recipe.attack.steps for (number, _), call in calls.items()}
        return run, list(steps.values())

    return run


def moved(run):
    return weights(run)[BIAS] - start_of()[BIAS]


def test_it_goes_back_past_the_slide_raises_the_steps_and_says_so(guarded, log):
    run, steps = guarded("a", [400, 500, 300, 100, 480])
    assert steps == [1, 1, 1, 1, 3]
    assert_all(moved(run), 2 + 1)
    assert [line.get("collapse") for line in metrics(run)].count(None) == 4
    assert metrics(run)[3]["collapse"] == {"back_to_round": 2, "attack_steps": 3}
    said = "collapsed to 10.0% in the validation of round 4. The model went back to round 2"
    assert said in log.text
    assert said in summary(run)["warnings"][0]
    assert metrics(run)[4]["flops"] > 1.5 * metrics(run)[3]["flops"]


def test_a_dip_is_no_collapse_and_nothing_changes_without_the_setting(guarded):
    run, steps = guarded("a", [500, 230, 500])
    assert steps == [1, 1, 1]
    assert_all(moved(run), 3)
    run, steps = guarded("b", [500, 0, 0], {"collapse-guard": False})
    assert steps == [1, 1, 1]
    assert not [name for name in weights(run) if "guard" in name]


def test_it_waits_for_the_whole_radius_and_stops_at_ten_steps(guarded):
    run, steps = guarded("a", [500, 0, 0, 0, 0, 0], {"epsilon-ramp": 0.3})
    assert steps == [1, 1, 3, 7, 10, 10]
    assert_all(moved(run), 6)
    assert "No round before it was good" in summary(run)["warnings"][0]


def test_a_collapse_in_the_last_round_is_not_the_model_that_is_saved(guarded, fade):
    run, _ = guarded("a", [500, 500, 0])
    assert validation_of(RunFolder(run)) == (0.5, 0.8)
    assert fade("evaluate", run, "--epsilon", 0)[0] == 0
    assert_all(RunFolder(run).read_model()[BIAS] - start_of()[BIAS], 2)


@pytest.mark.slow
@pytest.mark.parametrize("stop", [1, 2, 3])
@pytest.mark.parametrize(
    "changes", [{"server-momentum": 0.5}, {"strategy": "fedbn"}], ids=["momentum", "client-state"]
)
def test_it_resumes_exactly(guarded, stop, changes):
    robust, changes = [500, 0, 500, 0, 500], changes | {"schedule-rounds": 5}
    unbroken, steps = guarded("a", robust, changes)
    guarded("b", robust[:stop], changes)
    resumed, rest = guarded("b", robust, changes | {"resume": True})
    assert rest == steps[stop:] == [1, 1, 3, 3, 7][stop:]
    assert checkpoint(resumed) == checkpoint(unbroken)
    assert metrics(resumed) == metrics(unbroken)


def test_the_servers_momentum_goes_back_too(guarded):
    # Rounds 1 and 3 count. The second of those moves by 1 + 0.5 * 1.
    run, _ = guarded("a", [500, 0, 500], {"server-momentum": 0.5})
    assert_all(moved(run), 1 + 1.5)


@pytest.mark.slow
def test_the_rounds_that_it_gives_up_are_still_paid_for_in_privacy(guarded, monkeypatch):
    monkeypatch.setattr(mechanism, "poisson_sample", lambda clients, rate: list(clients))
    private = {"norm": "group", "dp-noise-multiplier": 1}
    collapsed, steps = guarded("a", [500, 0, 500], private)
    sound, _ = guarded("b", [500, 500, 500], private)
    assert steps == [1, 1, 3]
    assert json.loads((collapsed / "privacy.json").read_text())["rounds"] == 3
    assert summary(collapsed)["privacy"] == summary(sound)["privacy"]


@pytest.mark.slow
def test_it_goes_by_the_scores_of_devices_that_hold_the_images(script):
    calls = script(lambda call, name, tensor: tensor + 1)

    def device(app, message, context):
        if message.metadata.message_type != "evaluate":
            return app(message, context)
        reply, samples = app(message, context), read_header(message.content, EvalRequest).samples
        robust = 0 if max(calls)[0] == 2 else samples // 2
        reply.content = pack(EvalReply(score=Score(samples, samples, robust)))
        return reply

    nodes = [{"partition-id": n, "data-dir": write_tree(f"device{n}", seed=n)} for n in range(2)]
    given = {"dataset": "folder", "num-server-rounds": 3, "evaluate-samples": 200}
    run = train("a", GUARDED | given, nodes=nodes, through=device)
    assert summary(run)["tested_on"] == "devices"
    assert metrics(run)[1]["collapse"] == {"back_to_round": 1, "attack_steps": 3}
    assert calls[3, 0].start[BIAS].equal(calls[2, 0].start[BIAS])


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"evaluate-every": 0}, "cannot be 0"),
        ({"evaluate-beside": True}, "before the guard has decided"),
        ({"epsilon": 0}, "nothing is attacked"),
    ],
)
def test_it_refuses_a_run_that_it_could_not_watch(changes, said):
    with pytest.raises(FadeError, match=said):
        tiny(GUARDED | changes)


# Plain FGSM takes over from three steps. The model then learns to defeat that one step alone.
COLLAPSING = all_in(1, budgets="full", norm="none", optimizer="adamw", learning_rate=0.003)
COLLAPSING |= {"attack": "n-fgsm", "attack-options": "noise = 0", "attack-steps": 3}
COLLAPSING |= {"final-attack-steps": 1, "final-attack-share": 0.7, "epsilon": 0.25}
COLLAPSING |= {"num-server-rounds": 7, "local-steps": 110, "batch-size": 16, "epsilon-ramp": 0.25}
COLLAPSING |= {"learning-rate-decay": 0, "evaluate-every": 1, "evaluate-samples": 250}


@pytest.mark.slow
@pytest.mark.lengthy
def test_a_run_that_really_collapses_recovers():
    # Whether and when a seed collapses turns on the processor's rounding. Most seeds do.
    for seed in (1, 0, 3, 2, 4, 5, 6, 7):
        lines = metrics(train(str(seed), COLLAPSING | {"collapse-guard": True, "seed": seed}))
        if bad := next((n for n in lines[:-1] if n.get("collapse", {}).get("back_to_round")), None):
            break
    good, after = lines[bad["collapse"]["back_to_round"] - 1], lines[bad["round"]]
    assert bad["loss"] < good["loss"]
    before, during, since = (line["validation_robust_accuracy"] for line in (good, bad, after))
    assert during < before / 2
    assert since > 1.5 * during
