"""Keeping the best or the average model, and using a round that a run has kept."""

import json
import shutil

import pytest
import torch
from helpers import all_in, assert_all, checkpoint, start_of, summary, tiny, train
from safetensors.torch import load_file

from fade_flower import FadeError, load_model
from fade_flower.app.data.bounds import start_folder
from fade_flower.app.runs import saving
from fade_flower.app.runs.folder import RunFolder
from fade_flower.federation.server.evaluator import Evaluator
from fade_flower.federation.settings import Settings

WEIGHT = "conv2.conv.weight"
RUN = all_in(2, strategy="fedavg", num_server_rounds=4, schedule_rounds=4, evaluate_every=1)


@pytest.fixture
def counting(script):
    """Each round adds a hundredth to one weight. Returns how many it has had in a model."""
    script(lambda call, name, tensor: tensor + 0.01 * (name == WEIGHT))
    start = start_of(RUN)[WEIGHT]
    return lambda model: 100 * (model.state_dict()[WEIGHT] - start).mean().item()


@pytest.fixture
def scores(counting, monkeypatch):
    """Rounds 2 and 3 are the most robust, and 2 is the more accurate of them."""
    start = start_of(RUN)[WEIGHT].numpy()

    def validation(evaluator, arrays):
        number = round(100 * (arrays[WEIGHT].numpy() - start).mean())
        clean, robust = [(0.9, 0.1), (0.7, 0.5), (0.6, 0.5), (0.9, 0.4)][number - 1]
        found = {"clean_accuracy": clean, "robust_accuracy": robust, "samples": 10}
        return {f"validation_{key}": value for key, value in found.items()}

    monkeypatch.setattr(Evaluator, "validation", validation)


@pytest.mark.usefixtures("scores")
def test_the_best_model_is_saved_and_training_goes_on_from_the_last(counting, log):
    run = train("a", RUN | {"keep": "best"})
    assert [round(counting(load_model(run, n))) for n in (None, 2, 4)] == [2, 2, 4]
    assert summary(run)["best_round"] == 2
    assert summary(run)["last_model"].keys() >= {"clean_accuracy", "robust_accuracy"}
    assert "that of round 2" in log.text
    assert "that of round 2" in (run / "model-card.md").read_text()
    (run / "model.safetensors").unlink()
    assert round(counting(load_model(run))) == 2


def test_the_average_by_hand(counting):
    # The shares are 1, 9/10, 9/11 and 9/12: 1, 1.9, 2.8 and 3.7.
    run = train("a", RUN | {"keep": "average"})
    assert counting(load_model(run)) == pytest.approx(3.7, abs=1e-3)
    assert counting(load_model(run, round=4)) == pytest.approx(4, abs=1e-3)


@pytest.mark.usefixtures("scores")
@pytest.mark.parametrize("keep", ["best", "average"])
def test_what_is_kept_survives_a_resume(keep):
    train("b", RUN | {"keep": keep, "num-server-rounds": 3})
    resumed = train("b", RUN | {"keep": keep, "resume": True})
    assert checkpoint(resumed) == checkpoint(train("a", RUN | {"keep": keep}))


def test_the_figures_are_those_of_the_kept_model_and_of_the_last(fade):
    given = {"keep": "average", "test-samples": 60, "num-server-rounds": 3, "local-steps": 6}
    found = summary(run := train("a", RUN | given | {"attack-steps": 1, "epsilon": 0.01}))
    for figures, flags in ((found, ()), (found["last_model"], ("--round", 3))):
        tested = json.loads(fade("evaluate", run, "--json", "--no-checks", *flags)[1])
        assert tested["clean_accuracy"] == figures["clean_accuracy"]
        assert tested["robust_accuracy"] == figures["robust_accuracy"]


@pytest.mark.parametrize("trainable", ["all", "from=conv2"])
def test_a_kept_round_is_loaded_exported_and_tested(counting, fade, trainable):
    run = train("a", RUN | {"keep-every": 2, "trainable": trainable})
    assert round(counting(load_model(run / "kept" / "round-2"))) == 2
    assert fade("export", run, "two.safetensors", "--round", 2)[0] == 0
    assert_all(load_file("two.safetensors")[WEIGHT] - start_of(RUN)[WEIGHT], 0.02)
    assert "Tested round 2 on" in fade("evaluate", run, "--round", 2, "--no-checks")[1]
    assert "has not kept round 3. It has 2, 4." in fade("evaluate", run, "--round", 3)[0]
    assert round(counting(load_model(run))) == 4


@pytest.mark.parametrize("strategy", ["heterofl", "fedbn"])
def test_a_kept_round_has_its_measured_batch_norm(strategy, fade):
    given = RUN | {"strategy": strategy, "evaluate-every": 0, "num-server-rounds": 2}
    long, short = (
        train("a", given | {"keep-every": 1}),
        train("b", given | {"num-server-rounds": 1}),
    )
    torch.testing.assert_close(load_model(long, 1).state_dict(), load_model(short).state_dict())
    tested = json.loads(fade("evaluate", long, "--round", 1, "--json", "--no-checks")[1])
    assert tested["clean_accuracy"] == summary(short)["clean_accuracy"]
    (long / "kept/round-1/norms.safetensors").unlink()
    with pytest.raises(FadeError, match="BatchNorm was not kept with round 1"):
        load_model(long, 1)


def test_a_model_without_batch_norm_needs_none_measured():
    run = train("a", RUN | {"strategy": "heterofl", "norm": "none", "num-server-rounds": 1})
    torch.testing.assert_close(load_model(run, 1).state_dict(), load_model(run).state_dict())


def test_a_kept_round_as_start_weights_is_that_rounds_model_with_its_runs_record(counting):
    run = train("a", RUN | {"keep": "average", "keep-every": 2})
    given = RUN | {"start-weights": str(run / "kept/round-2"), "num-server-rounds": 1}
    assert counting(load_model(train("b", given))) == pytest.approx(3, abs=1e-3)
    assert start_folder(tiny(given)) == run.resolve()


def test_the_average_leaves_out_the_rounds_that_the_guard_has_given_up(counting, monkeypatch):
    def validation(evaluator, arrays):
        robust = 0.5 * next(good)
        found = {"clean_accuracy": 0.8, "robust_accuracy": robust, "samples": 1000}
        return {f"validation_{key}": value for key, value in found.items()}

    good = iter([True, True, False])
    monkeypatch.setattr(Evaluator, "validation", validation)
    given = {"keep": "average", "collapse-guard": True, "num-server-rounds": 3}
    assert counting(load_model(train("a", RUN | given))) == pytest.approx(2, abs=1e-3)


def test_a_round_left_by_a_run_that_was_set_back_is_not_offered(counting):
    run = train("a", RUN | {"keep-every": 1, "num-server-rounds": 2})
    shutil.copytree(run / "kept/round-1", run / "kept/round-3")
    with pytest.raises(FadeError, match="It has 1, 2"):
        load_model(run, 3)


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"keep": "best", "evaluate-every": 0}, "goes by the validations"),
        ({"keep": "best", "evaluate-beside": True}, "before it goes on"),
        ({"keep": "best", "strategy": "fedbn"}, "no single classifier"),
        ({"keep": "average", "strategy": "heterofl"}, "no BatchNorm of its own"),
    ],
)
def test_what_cannot_be_kept_is_refused(given, words):
    with pytest.raises(FadeError, match=words):
        Settings.read(given)


def test_quick_rounds_are_saved_together_and_none_is_lost_to_an_error(script, monkeypatch):
    def rule(call, name, tensor):
        if call.job.server_round == 7:
            raise ValueError("no more")
        return tensor

    script(rule)
    saved, save = [], RunFolder.save_round
    monkeypatch.setattr(saving, "FIRST_ROUNDS", 1)
    monkeypatch.setattr(saving, "SECONDS_BETWEEN_SAVES", 600)
    monkeypatch.setattr(
        RunFolder, "save_round", lambda *given: (saved.append(given[1]["round"]), save(*given))
    )
    with pytest.raises(FadeError, match="no more"):
        train("a", RUN | {"num-server-rounds": 9, "evaluate-every": 4})
    assert saved == [1, 4, 6]
    assert [line["round"] for line in RunFolder("a").read_metrics()] == [1, 2, 3, 4, 5, 6]
