import pytest
from helpers import tiny

from fade_flower import FadeError
from fade_flower.app.run_model.experiment import RunExperiment
from fade_flower.core.training.recipe import (
    costliest_round,
    learning_rate,
    local_steps,
    radius_share,
    recipe,
)


def test_schedules_by_hand():
    settings = tiny({"num-server-rounds": 10, "learning-rate": 1, "epsilon-ramp": 0.4})
    rates = [learning_rate(settings, number) for number in range(6, 13)]
    assert rates == pytest.approx([1, 1, 0.775, 0.55, 0.325, 0.1, 0.1])
    assert [radius_share(settings, number) for number in range(1, 6)] == [0.25, 0.5, 0.75, 1, 1]


def recipe_for(changes, server_round=1):
    return recipe(tiny(changes), server_round)


def test_the_attack_takes_fewer_and_longer_steps():
    changes = {"attack-steps": 10, "attack-steps-decay": 0.5, "decay-period": 2, "epsilon": 0.2}
    attacks = [recipe_for(changes, number).attack for number in (1, 2, 3, 99)]
    assert [attack.steps for attack in attacks] == [10, 7, 5, 1]
    assert [attack.step_size for attack in attacks] == pytest.approx([0.05, 0.5 / 7, 0.1, 0.25])


def test_the_last_rounds_take_the_final_steps():
    changes = {"attack-steps": 1, "final-attack-steps": 5, "epsilon": 0.2, "num-server-rounds": 10}
    attacks = [recipe_for(changes, number).attack for number in (2, 8, 9, 10, 11)]
    assert [attack.steps for attack in attacks] == [1, 1, 5, 5, 5]
    assert [attack.step_size for attack in attacks] == pytest.approx([0.25, 0.25, 0.1, 0.1, 0.1])
    assert costliest_round(tiny(changes)) == 10
    assert costliest_round(tiny(changes | {"attack-steps": 5})) == 1


def test_a_share_sets_the_step_on_pixels_and_on_features():
    settings = tiny({"attack-step-share": 0.75, "epsilon": 0.2, "epsilon-ramp": 0})
    sizes = [recipe(settings, 1, input_cut=cut).attack.step_size for cut in (None, "conv2")]
    assert sizes == pytest.approx([0.15, 0.06])


def test_epochs_follow_the_shard():
    settings = tiny({"local-epochs": 2, "batch-size": 10})
    assert [local_steps(settings, 1, 0, samples) for samples in (3, 10, 39)] == [2, 2, 6]


def test_a_client_keeps_its_draw_of_steps():
    settings = tiny({"local-steps": "2..4"})
    first, later = ([local_steps(settings, n, client, 99) for client in range(30)] for n in (1, 2))
    assert first == later
    assert set(first) == {2, 3, 4}


@pytest.mark.parametrize(
    ("momentum", "mu", "expected"),
    [(0, 0, 3), (0.9, 0, 5.61), (0, 2, (1 - 0.8**3) / 0.2)],
    ids=["plain", "momentum", "proximal"],
)
def test_fednovas_a_for_three_steps(momentum, mu, expected):
    changes = {"momentum": momentum, "proximal-mu": mu, "learning-rate": 0.1}
    assert recipe_for(changes | {"learning-rate-decay": 0}).effective_steps(3) == pytest.approx(
        expected
    )


def test_radius_step_and_lambda_belong_to_the_cut():
    experiment = RunExperiment(
        tiny(
            {
                "budgets": "cuts=conv1+conv3+fc1",
                "attack-steps": 10,
                "epsilon": 0.2,
                "feature-epsilon": "conv3: 0.04",
                "feature-step-size": "fc1: 0.001",
                "head-decay": "0.5, conv3: 0.25",
            }
        )
    )
    plan = experiment.plans[0]
    recipes = [experiment.job(2, 0, plan, module).recipe for module in plan.modules]
    assert [r.attack.radius for r in recipes] == pytest.approx([0.2, 0.08, 0.04, 0.08])
    assert [r.attack.step_size for r in recipes] == pytest.approx([0.05, 0.02, 0.01, 0.001])
    assert [r.head_decay for r in recipes] == [0.5, 0.25, 0.5, None]


def test_an_unknown_cut_is_named():
    with pytest.raises(
        FadeError, match=r"head-decay: the cut 'conv_3' is unknown\. Did you mean 'conv3'"
    ):
        RunExperiment(tiny({"head-decay": "conv_3: 0.1"}))


def test_a_value_for_a_cut_that_nobody_makes_is_pointed_out(log):
    RunExperiment(tiny({"budgets": "cuts=conv2", "feature-epsilon": "conv3: 0.5"}))
    assert "no budget cuts after conv3. The cuts are: conv2" in log.text


@pytest.mark.parametrize(
    ("changes", "shares"),
    [
        ({"learning-rate-schedule": "constant"}, [1] * 7),
        # Two rounds rise. Then a quarter of half a cosine passes in each, and the last value stays.
        (
            {"learning-rate-schedule": "cosine", "learning-rate-warmup": "1/3"},
            [0.5, 1, 1, (1 + 0.5**0.5) / 2, 0.5, (1 - 0.5**0.5) / 2, (1 - 0.5**0.5) / 2],
        ),
        (
            {"learning-rate-warmup": 0.5, "learning-rate-decay": "1/3"},
            [1 / 3, 2 / 3, 1, 1, 1, 0.55, 0.1],
        ),
    ],
)
def test_the_rates_schedules(changes, shares):
    given = {"schedule-rounds": 6, "learning-rate": 2} | changes
    rates = [recipe_for(given, number).learning_rate for number in range(1, 8)]
    assert rates == pytest.approx([2 * share for share in shares])


def test_the_radius_rises_after_a_clean_phase():
    given = {"schedule-rounds": 10, "epsilon": 0.3, "epsilon-delay": 0.2, "epsilon-ramp": 0.3}
    radii = [recipe_for(given, number).attack.radius for number in range(1, 7)]
    assert radii == pytest.approx([0, 0, 0.1, 0.2, 0.3, 0.3])
