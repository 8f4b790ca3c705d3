"""Secure aggregation gives the plain sums, and the server sees no single update."""

import tracemalloc
from collections import Counter

import pytest
import torch
from flwr.common import bytes_to_ndarray
from helpers import TINY, all_in, as_pairs, metrics, start_of, summary, train, weights
from hypothesis import given
from hypothesis import strategies as st

import fade_flower
from fade_flower.errors import FadeError
from fade_flower.models.architecture import Span
from fade_flower.privacy import mechanism
from fade_flower.privacy.grouping import regrouped
from fade_flower.strategies import Fade
from fade_flower.training.job import Job
from fade_flower.updates.transforms import COPIES_IN_MASKING

SECURE, CONFIGS = {"secure-aggregation": True}, "secaggplus_configs"
FOUR = all_in(4, budgets="full", num_server_rounds=1)
STAGES = ["setup", "share_keys", "collect_masked_vectors", "unmask"]


def stage_of(message):
    return message.content[CONFIGS]["stage"] if CONFIGS in message.content else None


def dropping(stage, *nodes):
    def through(app, message, context):
        if stage_of(message) == stage and context.node_config["partition-id"] in nodes:
            raise ConnectionError("the cable is out")
        return app(message, context)

    return through


def on_devices(count):
    return [{"partition-id": number} for number in range(count)]


def by_client(call, name, tensor):
    return tensor + 0.01 * (1 + call.job.client)


@pytest.mark.slow
@pytest.mark.parametrize("aggregation", ["mean", "fednova"])
def test_it_equals_the_plain_sum_for_mixed_partitions_and_shows_no_update(monkeypatch, aggregation):
    seen, assigned, regroup = [], {}, Fade.jobs

    def listening(app, message, context):
        reply = app(message, context)
        seen.append((message.metadata.message_type, dict(reply.content)))
        return reply

    def noting(self, server_round):
        assigned.update({job.client: job for job in regroup(self, server_round)})
        return list(assigned.values())

    monkeypatch.setattr(Fade, "jobs", noting)
    mixed = all_in(9, budgets="34%:full, 66%:2-modules", num_server_rounds=1)
    mixed |= {"aggregation": aggregation, "local-steps": "1..3", "split": "dirichlet"}
    secure = train("secure", mixed | SECURE, nodes=9, through=listening)
    monkeypatch.setattr("fade_flower.strategies.Fade.assign", lambda _, r, client: assigned[client])
    plain = train("plain", mixed)

    sizes = Counter(job.module for job in assigned.values())
    assert (len(sizes), min(sizes.values())) == (3, 3)
    torch.testing.assert_close(weights(secure), weights(plain), atol=2e-6, rtol=0)
    replies = [content for kind, content in seen if kind == "train"]
    masked = [c[CONFIGS]["masked_params"] for c in replies if "masked_params" in c[CONFIGS]]
    assert (len(replies), len(masked)) == (4 * 9, 9)
    for content in replies:
        others = (record for name, record in content.items() if name != CONFIGS)
        assert sum(record.count_bytes() for record in others) < 5000
    for _, vector in masked:  # Unmasked, all would lie below 2**30.
        assert bytes_to_ndarray(vector).mean() == pytest.approx(2**47, rel=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("stage", STAGES)
def test_it_survives_a_dropout_at_any_stage(script, stage):
    script(by_client)
    run = train("run", FOUR | SECURE, nodes=on_devices(4), through=dropping(stage, 3))
    stayed = [0, 1, 2, 3] if stage == "unmask" else [0, 1, 2]
    assert metrics(run)[0]["clients"] == stayed
    moved = weights(run)["fc2.linear.weight"] - start_of(FOUR)["fc2.linear.weight"]
    assert (moved - 0.01 * (1 + sum(stayed) / len(stayed))).abs().max() < 1e-6


@pytest.mark.parametrize("stage", STAGES)
def test_below_its_threshold_it_is_an_error(script, stage):
    script(by_client)
    with pytest.raises(FadeError, match=r"halted in round 1|Every client failed in round 1"):
        train("run", FOUR | SECURE, nodes=4, through=dropping(stage, 2, 3))
    assert (summary("run")["status"], summary("run")["rounds"]) == ("failed", 0)


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["nan", "short"])
def test_a_faulty_client_is_a_dropout(script, fault):
    def through(app, message, context):
        reply = app(message, context)
        record = reply.content.get(CONFIGS, {})
        if "masked_params" in record and context.node_config["partition-id"] == 0:
            record["masked_params"] = [record["masked_params"][0]] * 2
        return reply

    script(lambda call, name, tensor: tensor / (fault != "nan" or call.job.client > 0))
    run = train("run", FOUR | SECURE, nodes=on_devices(4), through=through)
    assert metrics(run)[0]["failed_clients"] == [0]
    torch.testing.assert_close(
        weights(run)["fc2.linear.weight"], start_of(FOUR)["fc2.linear.weight"]
    )


def test_a_value_past_the_range_is_an_error_until_the_range_is_raised(script):
    script(lambda call, name, tensor: tensor + 100 * (name == "fc2.linear.bias"))
    with pytest.raises(FadeError, match=r"secure-range: fc2\.linear\.bias moved by more than 64"):
        train("run", FOUR | SECURE, nodes=4)
    run = train("run", FOUR | SECURE | {"resume": True, "secure-range": 1000}, nodes=4)
    torch.testing.assert_close(
        weights(run)["fc2.linear.bias"], start_of(FOUR)["fc2.linear.bias"] + 100
    )


def test_together_with_differential_privacy(script, monkeypatch):
    script(lambda call, name, tensor: tensor + (name == "fc2.linear.bias") * call.job.client)
    monkeypatch.setattr(mechanism, "gaussian", lambda shape, _: torch.zeros(shape).double())
    both = FOUR | SECURE | {"norm": "group", "dp-noise-multiplier": 2, "dp-clipping-norm": 1}
    run = train("run", both | {"dp-clipping-quantile": 0.25}, nodes=4)
    # Three of the four are clipped to length 1 over ten biases, and so the norm is as it should be.
    moved = weights(run)["fc2.linear.bias"] - start_of(both)["fc2.linear.bias"]
    torch.testing.assert_close(moved, torch.full((10,), 0.75 / 10**0.5))
    assert weights(run)["server@clipping-norm"].item() == pytest.approx(1)
    assert summary(run)["privacy"]["sampling_rate"] is None


def test_too_few_nodes_are_refused_with_the_flag(fade):
    assert "--nodes 4" in fade("run", *as_pairs(TINY | SECURE), "--nodes", 2)[0]
    with pytest.raises(FadeError, match="num-supernodes=4"):
        train("run", SECURE)


@pytest.mark.slow
def test_masking_takes_no_more_memory_than_is_planned(script):
    peaks = []

    def through(app, message, context):
        if stage_of(message) == STAGES[2]:
            tracemalloc.start()
        reply = app(message, context)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        return reply

    calls = script(by_client)
    train("run", FOUR | SECURE | {"model": "cnn7"}, nodes=4, through=through)
    size = sum(tensor.nbytes for tensor in calls[1, 0].start.values())
    # Python's tracer sees NumPy's arrays, but neither the message nor torch's tensors.
    assert 8 < max(peaks) / size <= COPIES_IN_MASKING - 2


@given(st.lists(st.tuples(st.integers(1, 4), st.integers(0, 3)), min_size=3, max_size=14))
def test_regrouping_keeps_to_budgets_and_leaves_no_small_group(clients):
    """A module's size is its end, and a client holds any up to its room."""

    def job(client, size):
        return Job(client, 1, Span(0, size), (), None, None, "")

    def move(old, module):
        return job(old.client, module.stop) if module.stop <= sum(clients[old.client]) else None

    jobs = [job(client, size) for client, (size, _) in enumerate(clients)]
    after = regrouped(jobs, move, size=lambda job: job.module.stop)
    assert [job.client for job in after] == list(range(len(clients)))
    assert all(job.module.stop <= sum(clients[job.client]) for job in after)
    assert min(Counter(job.module for job in after).values()) >= 3
    if min(Counter(job.module for job in jobs).values()) >= 3:
        assert after == jobs


@pytest.mark.slow
@pytest.mark.lengthy
def test_on_ray_it_gives_what_it_gives_in_one_process():
    here = train("here", FOUR | SECURE, nodes=4)
    there = fade_flower.run(TINY, FOUR, SECURE, out="there")
    torch.testing.assert_close(weights(there), weights(here), atol=2e-6, rtol=0)
