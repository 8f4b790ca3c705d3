"""The server's step: SGD with a rate and momentum, and Adam for each tensor."""

import numpy as np
import pytest
import torch
from helpers import all_in, assert_all, checkpoint, metrics, start_of, tiny, train, weights
from hypothesis import given
from hypothesis import strategies as st

from fade_flower import FadeError
from fade_flower.app.run_model.experiment import RunExperiment
from fade_flower.core.training.memory_plan import PLAIN
from fade_flower.core.updates.server_optimisers import Adam, RelativeAdam, Sgd

WEIGHT, MEAN = "conv2.conv.weight", "conv2.norm.running_mean"
ADAM = {"server-optimizer": "adam", "server-learning-rate": 0.01}
CONSTANT = {"learning-rate-schedule": "constant"}


def plus(size):
    return lambda call, name, tensor: tensor + size(call.job.server_round)


@given(st.lists(st.sets(st.sampled_from("ab")), max_size=8), st.floats(0, 0.95), st.integers(0, 99))
def test_adam_is_torchs_for_each_tensor_over_the_rounds_that_train_it(rounds, momentum, seed):
    draws = np.random.default_rng(seed)
    ours = {"a": torch.ones(3, 2), "b": torch.ones(())}
    theirs, state = {name: tensor.clone() for name, tensor in ours.items()}, {}
    expected = torch.optim.Adam(theirs.values(), 0.05, (momentum, 0.99), foreach=False)
    for trained in rounds:
        changes = {
            n: torch.tensor(draws.normal(size=ours[n].shape)).float() for n in sorted(trained)
        }
        means = {name: ours[name] + change for name, change in changes.items()}
        for name, tensor in theirs.items():
            tensor.grad = ours[name] - means[name] if name in trained else None
        expected.step()
        moved, more = Adam(0.1, momentum).step(ours, means, state, share=0.5)
        ours, state = ours | moved, state | more
    torch.testing.assert_close(ours, theirs)


def test_adams_first_two_steps_by_hand(script):
    # The changes are 3 and -1. With betas of 0.5 and 0.99, the corrected mean of the second step
    # is (0.25 * 3 - 0.5) / 0.75 = 1/3, and its square is (0.0099 * 9 + 0.01) / 0.0199.
    script(plus(lambda number: 3 if number == 1 else -1))
    settings = all_in(2, strategy="fedavg", server_momentum=0.5) | ADAM | CONSTANT
    start, end = start_of(settings), weights(train("a", settings))
    assert_all(end[WEIGHT] - start[WEIGHT], 0.01 * (1 + 1 / 3 / (0.0991 / 0.0199) ** 0.5))
    assert_all(end[MEAN] - start[MEAN], 2)


def test_the_schedule_and_the_classifiers_rate_are_the_servers_under_adam(script):
    calls = script(plus(lambda number: 1))
    settings = all_in(2, strategy="fedavg", learning_rate_decay=1, classifier_rate=3) | ADAM
    start, end = start_of(settings), weights(train("a", settings))
    # A steady change is one rate a round. The schedule's two shares are 1 and 0.55.
    assert_all(end[WEIGHT] - start[WEIGHT], 0.0155)
    assert_all(end["fc2.linear.bias"] - start["fc2.linear.bias"], 3 * 0.0155)
    recipes = {(c.job.recipe.learning_rate, c.job.recipe.classifier_rate) for c in calls.values()}
    assert recipes == {(tiny(settings).learning_rate, 1)}


def test_a_layer_moves_only_in_the_rounds_that_train_it(script):
    script(plus(lambda number: 1))
    settings = {"budgets": "3-modules", "clients-per-round": 1, "num-server-rounds": 6}
    run = train("a", settings | ADAM | CONSTANT)
    times = sum(line["layer_clients"][1] for line in metrics(run))
    assert 0 < times < 6
    assert_all(weights(run)[WEIGHT] - start_of(settings)[WEIGHT], 0.01 * times)


def test_a_relative_rate_is_a_share_of_the_tensors_size():
    current = {"large": torch.tensor([1.0, -7.0]), "zero": torch.zeros(2)}  # Sizes 5 and 0.02.
    moved, _ = RelativeAdam(0.1, 0).step(current, {n: t + 1 for n, t in current.items()}, {}, 1)
    assert_all(moved["large"] - current["large"], 0.5)
    assert_all(moved["zero"], 0.002)


def test_sgd_scales_its_velocity_by_the_rate():
    current, state = {"w": torch.zeros(1)}, {}
    for expected in (2, 2 + 2 * 1.5):
        current, state = Sgd(2, 0.5).step(current, {"w": current["w"] + 1}, state, share=0.1)
        assert_all(current["w"], expected)


@pytest.mark.parametrize("strategy", ["fade", "fedprophet", "fedrolex"])
def test_a_run_under_adam_resumes_exactly_on_other_nodes(strategy):
    settings = {"strategy": strategy, "num-server-rounds": 4, "schedule-rounds": 4} | ADAM
    settings |= {"local-steps": 1, "attack-steps": 1, "budgets": "2-modules", "evaluate-every": 2}
    train("b", settings | {"num-server-rounds": 2})
    resumed = train("b", settings | {"resume": True}, nodes=3)
    assert checkpoint(resumed) == checkpoint(train("a", settings, nodes=1))


def test_adam_moves_no_channel_that_nobody_held(script):
    script(plus(lambda number: 1))
    settings = all_in(2, strategy="fedrolex", budgets="2-modules") | ADAM | CONSTANT
    moved = weights(train("a", settings))[WEIGHT] - start_of(settings)[WEIGHT]
    # The window moves on by one, so only the first round holds the first channel.
    assert_all(moved[0, 0], 0.01)
    assert_all(moved[1, 1], 0.02)
    assert_all(moved[-1], 0)


def test_under_privacy_adam_sees_only_the_noised_change(script):
    script(plus(lambda number: 1e-4))
    settings = all_in(2, norm="group", dp_noise_multiplier=1000, num_server_rounds=1) | ADAM
    moved = weights(train("a", settings | CONSTANT))[WEIGHT] - start_of(settings)[WEIGHT]
    assert_all(moved.abs(), 0.01)
    assert 0.4 < (moved > 0).float().mean() < 0.6


@pytest.mark.parametrize("strategy", ["fedmkd", "flwr.serverapp.strategy:FedAvg"])
def test_a_strategy_with_a_step_of_its_own_refuses_adam(strategy):
    with pytest.raises(FadeError, match=r"server-optimizer: .* Choose 'sgd'"):
        train("a", {"strategy": strategy, "budgets": "full"} | ADAM)


def test_the_planner_counts_no_state_for_sgd_without_momentum():
    costs = [RunExperiment(tiny({"momentum": momentum})).costs for momentum in (0.9, 0)]
    with_state, without = (each.memory(each.whole, PLAIN) for each in costs)
    assert with_state - without == pytest.approx(1.04 * 4 * 64_418, abs=2)  # With the margin.
