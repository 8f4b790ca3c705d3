"""The bound on a device's update. Expected values are worked out by hand from its rule."""

import math
from dataclasses import replace

import pytest
import torch
from helpers import all_in, assert_all, checkpoint, metrics, start_of, summary, tiny, train, weights
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from fade_flower import FadeError
from fade_flower.core.models.architecture import Part, Span
from fade_flower.core.training.attacks import AttackSpec
from fade_flower.core.training.job import Job
from fade_flower.core.training.memory_plan import PLAIN
from fade_flower.core.training.recipe import RoundRecipe
from fade_flower.core.updates.bounding import Single, bound
from fade_flower.core.updates.sums import Sum

# The weight has 100 values of 1, so its size is 10. One step is expected to go 5 * 0.01 = 0.05.
LAYER = Part("layer", nn.Sequential(nn.Linear(10, 10, bias=False), nn.BatchNorm1d(4, affine=False)))
WEIGHT, VARIANCE, COUNT = "0.weight", "1.running_var", "1.num_batches_tracked"
STARTS = LAYER.blanks | {WEIGHT: torch.ones(10, 10)}
RECIPE = RoundRecipe(AttackSpec(0, 0, 0), 0.01, momentum=0, weight_decay=0, head_decay=None)


def single(client, length=0.0, steps=1, sent=None, **recipe):
    """A client whose weight has moved by this length."""
    job = Job(client, 1, Span(0, 1), (10,), replace(RECIPE, **recipe), PLAIN, "full")
    ends = STARTS | {WEIGHT: STARTS[WEIGHT] + length / 10} | (sent or {})
    return Single(job, steps, [LAYER], {n: Sum.of(t, 7) for n, t in ends.items()}, STARTS)


def cohort(*lengths):
    return [single(client, length) for client, length in enumerate(lengths)]


def length_of(update):
    return float((update.sums[WEIGHT].mean(torch.float64) - 1).norm())


@pytest.mark.parametrize(
    ("lengths", "times", "after"),
    [
        ((1, 2, 39), 19.5, (1, 2, 39)),
        ((1, 2, 41), 20.5, (1, 2, 2)),
        ((1, 1e30), 1e30, (1, 1)),
        ((1, 2, 3, 1e3, 1e3), 1e3 / 3, (1, 2, 3, 3, 3)),
        # Devices that send nothing new leave the others what a step is expected to do.
        ((0, 0, 0.9), 18, (0, 0, 0.9)),
        # Alone it may go a hundred times as far, and is cut down to a gradient of length 1.
        ((99,), 19.8, (99,)),
        ((101,), 20.2, (0.01,)),
    ],
)
def test_an_update_over_the_limit_is_cut_down_to_the_typical_length(lengths, times, after):
    singles = cohort(*lengths)
    assert bound(singles, 20)[len(lengths) - 1].times == pytest.approx(times, rel=1e-3)
    assert list(map(length_of, singles)) == pytest.approx(after, rel=1e-3)
    assert {each.sums[WEIGHT].weight for each in singles} == {7}


@pytest.mark.parametrize(
    ("own", "usual"),
    [
        ({"steps": 30}, 3),
        ({"steps": 10**4}, 10),  # No claim of steps takes it beyond the weights' size.
        ({"steps": 2, "momentum": 0.9, "learning_rate": 0.1}, 5 * 0.1 * 2.9),
        ({"steps": 2, "learning_rate": 0.1, "gradient_clip": 2}, 2 * 0.1 * 2),
        ({"steps": 3, "optimiser": "adamw"}, 3 * 0.01 * math.sqrt(100)),
    ],
)
def test_the_usual_length_follows_the_clients_own_job(own, usual):
    singles = [*cohort(0.1, 0.1), single(2, 1000, **own)]
    assert bound(singles, 20)[2].times == pytest.approx(1000 / usual, rel=1e-3)


def test_statistics_and_counters_have_bounds_of_their_own():
    sent = [{VARIANCE: torch.full([4], v), COUNT: torch.tensor(1)} for v in (4.0, 9.0, 1e8)]
    singles = [single(client, 1, sent=own) for client, own in enumerate(sent)]
    # The deviations move from 1 to 2, 3 and 10,000.
    assert bound(singles, 20)[2] == (pytest.approx(9999 / 2), "layer", "statistics")
    assert_all(singles[2].sums[VARIANCE].values, 9)
    singles[2] = single(2, 1, sent={COUNT: torch.tensor(2**60)})
    assert bound(singles, 20)[2].kind == "counters"
    assert singles[2].sums[COUNT].values == 1


def test_a_robust_rule_is_left_the_layers_that_have_enough_updates():
    enough, few = cohort(1, 2, 1000), cohort(1, 1000)
    for singles in (enough, few):
        bound(singles, 20, robust_from=3)
    assert (length_of(enough[2]), length_of(few[1])) == pytest.approx((1000, 1), rel=1e-3)


@given(
    st.lists(st.floats(0.5, 5), min_size=1, max_size=6),
    st.floats(-1e37, 1e37),
    st.integers(1, 9999),
)
def test_one_device_leaves_the_others_as_they_are_and_stays_near(honest, length, steps):
    singles = [*cohort(*honest), single(99, length, steps)]
    before = [dict(each.sums) for each in singles]
    bound(singles, 200)
    for each, sums in zip(singles[:-1], before, strict=False):
        assert all(each.sums[name] is sums[name] for name in sums)
    assert length_of(singles[-1]) <= 200 * (max(honest) if steps == 1 else 10) * 1.001


KERNEL = "conv2.conv.weight"
THREE = all_in(3, budgets="full", num_server_rounds=1, strategy="fedavg")
DEVICES = [{"partition-id": client} for client in range(3)]


def last_is_faulty(call, name, tensor):
    return tensor + [0.01, 0.02, 1000][call.job.client]


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"compression": "float16"},
        {"compression": "int8"},
        {"strategy": "flwr.serverapp.strategy:FedAvg"},
        {"strategy": "heterofl"},
    ],
    ids=lambda changes: "".join(changes.values()),
)
def test_a_faulty_device_counts_as_a_typical_one_and_is_named(script, log, changes):
    script(last_is_faulty)
    run = train("a", THREE | changes, nodes=DEVICES)
    moved = weights(run)[KERNEL] - start_of(THREE)[KERNEL]
    assert (moved - (0.01 + 0.02 + 0.02) / 3).abs().max() < 1e-4
    assert (metrics(run)[0]["clients"], metrics(run)[0]["bounded_clients"]) == ([0, 1, 2], [2])
    assert "Round 1 bounds client 2: its update changed the weights of" in log.text
    assert "those of client 2 in 1 of the 1 rounds" in summary(run)["warnings"][0]


@pytest.mark.slow
def test_a_resumed_run_bounds_alike_and_may_turn_the_bound_off(script):
    script(last_is_faulty)
    two = THREE | {"num-server-rounds": 2, "schedule-rounds": 2}
    train("a", two | {"num-server-rounds": 1}, nodes=DEVICES)
    resumed = train("a", two | {"resume": True}, nodes=DEVICES)
    assert checkpoint(resumed) == checkpoint(train("b", two, nodes=DEVICES))
    train("a", two | {"resume": True, "num-server-rounds": 3, "update-bound": 0}, nodes=DEVICES)
    assert weights("a")[KERNEL].mean() == pytest.approx(1000 / 3, rel=0.01)
    assert "bounded_clients" not in metrics("a")[-1]


@pytest.mark.slow
def test_an_honest_run_keeps_its_bits():
    mixed = {"num-clients": 3, "clients-per-round": 3, "local-steps": "1-6"}
    runs = [train(str(n), mixed | {"update-bound": n}, nodes=DEVICES) for n in (20, 0)]
    assert min(metrics(runs[0])[0]["layer_clients"]) < 3
    assert checkpoint(runs[0]) == checkpoint(runs[1])
    assert metrics(runs[0]) == metrics(runs[1])


@pytest.mark.parametrize(
    "changes",
    [{"update-bound": 0.5}, {"secure-aggregation": True}, {"dp-noise-multiplier": 1}],
    ids=lambda changes: next(iter(changes)),
)
def test_a_bound_that_could_not_hold_is_refused(changes):
    with pytest.raises(FadeError, match="update-bound: "):
        tiny({"update-bound": 5} | changes)
