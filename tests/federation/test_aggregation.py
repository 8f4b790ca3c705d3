from itertools import permutations

import numpy as np
import pytest
import scipy.stats
import torch
from helpers import all_in, assert_all, start_of, tiny, train, weights
from hypothesis import given
from hypothesis import strategies as st

from fade_flower.core.training.local import Trained
from fade_flower.core.updates.aggregation import Updates, Work, rule_for

WEIGHT, VARIANCE = "conv2.conv.weight", "conv2.norm.running_var"


def combined(changes, current, clients):
    rule = rule_for(tiny(changes).sharing)
    groups = {str(place): rule.contribute(client) for place, client in enumerate(clients)}
    work = [Work(client.trainable, client.samples, client.effective_steps) for client in clients]
    return rule.combine(current, Updates(groups, work))


def client(samples, effective_steps, **values):
    tensors = {name: torch.tensor([float(value)]) for name, value in values.items()}
    return Trained(tensors, samples, 0, effective_steps, frozenset(values) - {"variance"})


def test_fednova_goes_layer_by_layer_and_leaves_buffers_to_the_mean():
    clients = [client(10, 1, a=3, b=5, variance=0), client(30, 50, a=101, variance=0.4)]
    current = {name: torch.ones(1) for name in ("a", "b", "c", "variance")}
    found = combined({"aggregation": "fednova"}, current, clients)
    # a: sum p a = 0.25 + 37.5, and sum p delta / a = 0.25 * 2 + 0.75 * 100 / 50.
    expected = {"a": 1 + 37.75 * 2, "b": 5, "variance": 0.3}
    values = {name: tensor.item() for name, tensor in found.items()}
    assert values == pytest.approx(expected, rel=2**-16)  # The weights have 16 bits.


@pytest.mark.parametrize("rule", ["mean", "fednova"])
def test_the_order_of_clients_does_not_show(rule):
    """Values that cancel give means halfway between two floats, where any rounding shows."""
    values = torch.randn(3, 100_000, generator=torch.Generator().manual_seed(0))
    values[1] /= 8
    values[2] = -values[0] + values[2] / 64
    clients = [Trained({"a": each}, 1350, 0, 2.9, frozenset("a")) for each in values]
    current = {"a": torch.zeros(100_000)}
    first, *others = (
        combined({"aggregation": rule}, current, order)["a"] for order in permutations(clients)
    )
    assert all(torch.equal(first, other) for other in others)


@given(st.lists(st.integers(-99, 99), min_size=1, max_size=12), st.integers(0, 99))
def test_the_median_is_numpys_whatever_the_clients_claim(values, seed):
    counts = np.random.default_rng(seed).integers(1, 10**6, len(values))
    clients = [client(int(n), 1, a=value) for n, value in zip(counts, values, strict=True)]
    found = combined({"aggregation": "median"}, {"a": torch.zeros(1)}, clients)
    assert found["a"].item() == np.median(values)


@given(st.sampled_from([5, 10, 15]), st.integers(0, 99))
def test_the_trimmed_mean_is_scipys(count, seed):
    values = np.random.default_rng(seed).integers(-99, 99, count)
    clients = [client(1 + place, 1, a=value) for place, value in enumerate(values)]
    found = combined({"aggregation": "trimmed-mean"}, {"a": torch.zeros(1)}, clients)
    assert found["a"].item() == pytest.approx(scipy.stats.trim_mean(values, 0.2), abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("nodes", [1, 3])
@pytest.mark.parametrize(("rule", "expected"), [("median", 3), ("trimmed-mean", 4)])
def test_a_faulty_client_is_outvoted_on_any_node(script, nodes, rule, expected):
    script(lambda call, name, tensor: tensor + [1, 2, 3, 7, 10**6][call.job.client])
    run = train("a", all_in(5, budgets="full", aggregation=rule, num_server_rounds=1), nodes=nodes)
    assert_all(weights(run)[WEIGHT] - start_of()[WEIGHT], expected)


def test_server_momentum_moves_weights_and_not_variances(script):
    script(lambda call, name, tensor: tensor / 10 if "running_var" in name else tensor + 1)
    run = train("a", all_in(2, budgets="full", server_momentum=0.5, num_server_rounds=3))
    assert_all(weights(run)[WEIGHT] - start_of()[WEIGHT], 1 + 1.5 + 1.75)
    assert_all(weights(run)[VARIANCE], 0.001)


def test_server_momentum_leaves_a_layer_that_nobody_trained(script):
    calls = script(lambda call, name, tensor: tensor + 1)
    run = train("a", all_in(1, budgets="cuts=conv2", server_momentum=0.5, num_server_rounds=4))
    turns = sum(call.job.module.start == 0 for call in calls.values())
    assert 0 < turns < 4
    assert_all(weights(run)[WEIGHT] - start_of()[WEIGHT], sum([1, 1.5, 1.75][:turns]))
