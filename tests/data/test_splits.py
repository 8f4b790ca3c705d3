from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fade_flower import FadeError
from fade_flower.app.data.loading import load_data
from fade_flower.federation.data import splits
from fade_flower.federation.settings import Settings

SPLITS = [splits.iid, splits.skew, partial(splits.dirichlet, alpha=0.01)]


@given(st.lists(st.integers(0, 11), min_size=2, max_size=200), st.sampled_from(SPLITS), st.data())
def test_shards_cover_the_data_once_and_none_is_too_small(labels, split, data):
    clients = data.draw(st.integers(1, len(labels) // 2))
    owners = split(np.array(labels), clients, np.random.default_rng(0))
    shards = splits.shards(owners, clients)
    assert len(shards) == clients
    assert sorted(np.concatenate(shards)) == list(range(len(labels)))
    assert min(map(len, shards)) >= 2


def top_two_shares(**given):
    data = load_data(Settings.read(given))
    counts = np.array([np.bincount(data.shard(c).labels, minlength=10) for c in data.shard_rows])
    return np.sort(counts)[:, -2:].sum(axis=1) / counts.sum(axis=1), counts.sum(axis=1)


def test_skew_is_80_20_in_even_shards():
    shares, sizes = top_two_shares(split="skew")
    assert shares.mean() == pytest.approx(0.8, abs=0.002)
    assert np.abs(shares - 0.8).max() < 0.06
    assert np.abs(sizes - 54).max() <= 5


def test_alpha_sets_the_unevenness():
    uneven, even = (
        top_two_shares(split="dirichlet", **{"dirichlet-alpha": a})[0] for a in (0.05, 100)
    )
    assert uneven.mean() > 0.85
    assert even.mean() == pytest.approx(top_two_shares(split="iid")[0].mean(), abs=0.02)


def test_validation_is_apart_from_training_and_test():
    data = load_data(Settings())
    assert np.bincount(data.validation.labels).tolist() == [60] * 10
    assert sorted([*data.train.rows, *data.validation.rows]) == list(range(6000))
    assert data.validation.store is not data.test.store


def test_too_many_clients_end_at_once():
    with pytest.raises(
        FadeError, match=r"num-clients: 5400 training images .* Choose 2700 or fewer"
    ):
        load_data(Settings.read({"num-clients": 2701, "split": "dirichlet"}))
