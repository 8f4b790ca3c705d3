import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from fade_flower.core.updates.sums import Sum, add_into, not_finite


def test_batch_norm_means_and_counters():
    sums = {"mean": Sum.of(torch.tensor([0.0]), 5), "count": Sum.of(torch.tensor(3), 1)}
    add_into(sums, {"mean": Sum.of(torch.tensor([2.0]), 5), "count": Sum.of(torch.tensor(7), 2)})
    counter = sums["count"].mean(torch.int64)
    assert sums["mean"].mean(torch.float32).tolist() == [1]
    assert (counter.dtype, counter.item()) == (torch.int64, 6)


@given(st.lists(st.tuples(st.integers(1, 5000), st.integers(0, 3)), min_size=1, max_size=12))
def test_any_grouping_on_nodes_gives_numpys_weighted_mean(clients):
    values = np.random.default_rng(0).normal(size=(len(clients), 50)).astype(np.float32)
    nodes, total = [{}, {}, {}, {}], {}
    for row, (samples, node) in zip(values, clients, strict=True):
        add_into(nodes[node], {"w": Sum.of(torch.from_numpy(row), samples)})
    for merged in ({}, total):  # Twice, since merging must leave the nodes' sums as they are.
        for node in nodes:
            add_into(merged, node)
    expected = np.average(values.astype(float), axis=0, weights=[samples for samples, _ in clients])
    assert np.array_equal(total["w"].mean(torch.float32), expected.astype(np.float32))


@given(st.floats(width=32, allow_nan=False), st.floats(1e-3, 1e9))
def test_a_lone_clients_mean_is_a_copy_of_what_float64_gives(value, weight):
    lone = Sum.of(torch.tensor([value], dtype=torch.float32), weight)
    mean = lone.mean(torch.float32)
    assert mean.item() == np.float32(value * weight / weight)
    assert mean.data_ptr() != lone.values.data_ptr()


def test_any_value_that_is_not_finite_is_found():
    tensors = {str(v): torch.tensor([0, 1, v, 2] * 9) for v in (np.nan, np.inf, -np.inf, 3e38, 7)}
    assert not_finite(tensors | {"empty": torch.zeros(0)}) == ["nan", "inf", "-inf"]
