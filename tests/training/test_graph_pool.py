"""The pool's choices, over many rounds of clients that take no time."""

from collections import Counter, deque

import numpy as np
import pytest

from fade_flower.core.training.fast.graph_pool import Entry, GraphPool


def run_round(pool, server_round, kinds, workers=8):
    """The first to start is the first to end. Kinds below 0 are rare."""
    running, counts = deque(), Counter()
    for kind in kinds:
        if len(running) == workers:
            pool.release(running.popleft())
        wanted = Entry(kind, (), 1, kind < 0, server_round)
        while not (entry := pool.take(wanted) or pool.admit(wanted)):
            if not pool.is_worth_waiting(wanted):
                break
            pool.release(running.popleft())
        counts["eager" if not entry else "replayed" if entry.graph else "recorded"] += 1
        if entry:
            entry.graph = "a graph"
            running.append(entry)
        assert len(pool.idle + pool.busy) <= pool.capacity
    for entry in running:
        pool.release(entry)
    return counts


def later_rounds(pool, kinds):
    draws = np.random.default_rng(0)
    rounds = [run_round(pool, at, sorted(draws.choice(kinds, 30))) for at in range(1, 26)]
    return sum(rounds[5:], Counter())


@pytest.mark.parametrize("capacity", [6, 7, 11, 16])
def test_a_small_pool_settles_and_every_client_replays(capacity):
    assert later_rounds(GraphPool(capacity), range(6)) == {"replayed": 600}


def test_kinds_beyond_the_pool_train_eagerly_rather_than_evict_in_a_circle():
    counts = later_rounds(GraphPool(4), range(6))
    assert counts.keys() == {"replayed", "eager"}
    assert counts["replayed"] == pytest.approx(400, abs=40)


def test_small_shards_do_not_displace_the_common_graphs():
    pool = GraphPool(3)
    assert not later_rounds(pool, range(-9, 3))["recorded"]
    assert {entry.kind for entry in pool.idle} == {0, 1, 2}


def test_a_kind_that_was_evicted_returns_once_the_other_has_gone_out_of_use():
    pool = GraphPool(1)
    rounds = [run_round(pool, at, [kind]) for at, kind in enumerate([0, 1] + [0] * 11, start=1)]
    assert [min(each) for each in rounds] == ["recorded"] * 2 + ["eager"] * 9 + [
        "recorded",
        "replayed",
    ]


def test_a_large_graph_takes_the_room_of_several_small_ones():
    pool = GraphPool(4)
    run_round(pool, 1, [0] * 4)
    assert pool.admit(Entry(1, (), 3, False, 1))
    assert len(pool.idle) == 1


def test_after_running_out_of_memory_it_holds_less_and_for_longer_each_time():
    pool, held = GraphPool(8), []
    for server_round in range(1, 7):
        run_round(pool, server_round, [0] * 8)
        if server_round in (1, 3):
            pool.back_off(server_round)
            run_round(pool, server_round, [0] * 8)
        held.append(len(pool.idle))
    assert held == [6, 8, 6, 6, 8, 8]
