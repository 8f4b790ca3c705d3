import pytest
from helpers import tiny

from fade_flower import FadeError
from fade_flower.experiment import Experiment
from fade_flower.training.recipe import learning_rate, radius_share


def test_schedules_by_hand():
    settings = tiny({"num-server-rounds": 10, "learning-rate": 1, "epsilon-ramp": 0.4})
    rates = [learning_rate(settings, number) for number in range(6, 13)]
    assert rates == pytest.approx([1, 1, 0.775, 0.55, 0.325, 0.1, 0.1])
    assert [radius_share(settings, number) for number in range(1, 6)] == [0.25, 0.5, 0.75, 1, 1]


def test_radius_step_and_lambda_belong_to_the_cut():
    experiment = Experiment(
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
        Experiment(tiny({"head-decay": "conv_3: 0.1"}))


def test_a_value_for_a_cut_that_nobody_makes_is_pointed_out(log):
    Experiment(tiny({"budgets": "cuts=conv2", "feature-epsilon": "conv3: 0.5"}))
    assert "no budget cuts after conv3. The cuts are: conv2" in log.text
