"""Masking and encryption give the plain sums, and the server sees no single update."""

import json
import tracemalloc
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    FADE,
    TINY,
    all_in,
    as_pairs,
    checkpoint,
    metrics,
    start_of,
    summary,
    train,
    weights,
)
from hypothesis import given
from hypothesis import strategies as st

import fade_flower
from fade_flower.app.runs.folder import RunFolder
from fade_flower.core.models.architecture import Span
from fade_flower.core.training.job import Job
from fade_flower.errors import FadeError
from fade_flower.federation.wire.arrays import flatten
from fade_flower.federation.wire.messages import ARRAYS, HEADER, read_tensors
from fade_flower.fleet import kit
from fade_flower.methods.privacy import group_collector, mechanism
from fade_flower.methods.privacy.credentials import KEY_HOLDER_VARIABLE
from fade_flower.methods.privacy.encrypted_collector import EncryptedCollector
from fade_flower.methods.privacy.grouping import regrouped
from fade_flower.methods.privacy.protocol import SECURE as RECORD
from fade_flower.strategies import Fade

SECURE, ENCRYPTED = {"secure-aggregation": True}, {"encryption": "ckks"}
FOUR = all_in(4, budgets="full", num_server_rounds=1)
STAGES = ["keys", "shares", "mask", "unmask"]
both_ways = pytest.mark.parametrize("hidden", [SECURE, ENCRYPTED], ids=["masked", "encrypted"])


def stage_of(message):
    return message.content[RECORD]["stage"] if RECORD in message.content else None


def dropping(stage, *nodes):
    def through(app, message, context):
        if stage_of(message) == stage and context.node_config["partition-id"] in nodes:
            raise ConnectionError("the cable is out")
        return app(message, context)

    return through


def on_devices(count):
    return [
        {"partition-id": number, "credentials": f"fleet/device-{number}/device.key"}
        for number in range(count)
    ]


@pytest.fixture(autouse=True)
def _fleet(monkeypatch):
    """Devices have a fleet's keys, and its key holder. Simulated nodes get the simulation's."""
    kit.create(Path("fleet").resolve(), ["localhost"], 1, devices=4)
    command = json.dumps([*FADE, "fleet", "hold-key", "fleet/key-holder"])
    connect = EncryptedCollector.connect

    def with_key_holder(roster, folder):
        monkeypatch.setenv(KEY_HOLDER_VARIABLE, "" if roster.simulated else command)
        return connect(roster, folder)

    monkeypatch.setattr(EncryptedCollector, "connect", with_key_holder)


def by_client(call, name, tensor):
    return tensor + 0.01 * (1 + call.job.client)


def moved(run, given=FOUR):
    return weights(run)["fc2.linear.weight"] - start_of(given)["fc2.linear.weight"]


@pytest.mark.slow
@pytest.mark.parametrize("aggregation", ["mean", "fednova"])
def test_it_equals_the_plain_sum_for_mixed_partitions_and_shows_no_update(monkeypatch, aggregation):
    seen, assigned, regroup = [], {}, Fade.jobs

    def listening(app, message, context):
        reply = app(message, context)
        seen.append((message.metadata.message_type, reply.content))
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
    masked = [torch.cat([*read_tensors(c, ARRAYS).values()]) for c in replies if ARRAYS in c]
    assert (len(replies), len(masked)) == (4 * 9, 9)
    for content in replies:
        assert sum(record.count_bytes() for record in content.config_records.values()) < 10_000
    for vector in masked:  # Uniform over 32 bits. Unmasked, all would lie near 0.
        assert vector.double().std() == pytest.approx(2**32 / 12**0.5, rel=0.03)


@pytest.mark.slow
def test_encryption_gives_the_same_bits_in_one_exchange():
    sizes = []

    def weighing(app, message, context):
        reply = app(message, context)
        sizes.extend([reply.content[ARRAYS].count_bytes()] if stage_of(message) else [])
        return reply

    given = FOUR | {"num-server-rounds": 2, "split": "dirichlet"}
    encrypted = train("encrypted", given | ENCRYPTED, nodes=4, through=weighing)
    assert checkpoint(encrypted) == checkpoint(train("masked", given | SECURE, nodes=4))
    assert len(sizes) == 2 * 4
    assert sum(sizes) == pytest.approx(sum(n["bytes_up"] for n in metrics(encrypted)), rel=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("stage", [*STAGES, "encrypt"])
def test_it_survives_a_dropout_at_any_stage(script, stage):
    script(by_client)
    given = FOUR | (ENCRYPTED if stage == "encrypt" else SECURE)
    run = train("run", given, nodes=on_devices(4), through=dropping(stage, 1))
    stayed = [0, 1, 2, 3] if stage == "unmask" else [0, 2, 3]
    assert metrics(run)[0]["clients"] == stayed
    assert (moved(run) - 0.01 * (1 + sum(stayed) / len(stayed))).abs().max() < 1e-6


@pytest.mark.parametrize("stage", [*STAGES, "encrypt"])
def test_below_its_threshold_it_is_an_error(script, stage):
    script(by_client)
    given = FOUR | (ENCRYPTED if stage == "encrypt" else SECURE)
    with pytest.raises(FadeError, match="Every client failed in round 1"):
        train("run", given, nodes=4, through=dropping(stage, 2, 3))
    assert (summary("run")["status"], summary("run")["rounds"]) == ("failed", 0)


def altering(change):
    """Of what client 0 uploads."""

    def through(app, message, context):
        reply = app(message, context)
        if ARRAYS in reply.content and context.node_config["partition-id"] == 0:
            flat = flatten({n: change(t) for n, t in read_tensors(reply.content, ARRAYS).items()})
            reply.content[ARRAYS].update(flat.arrays)
            reply.content[HEADER][ARRAYS] = flat.layout
        return reply

    return through


@pytest.mark.slow
@both_ways
@pytest.mark.parametrize("fault", ["nan", "short"])
def test_a_faulty_client_is_a_dropout(script, fault, hidden):
    script(lambda call, name, tensor: tensor / (fault != "nan" or call.job.client > 0))
    run = train("run", FOUR | hidden, nodes=on_devices(4), through=altering(lambda t: t[:-1]))
    assert metrics(run)[0]["failed_clients"] == [0]
    assert not moved(run).any()


def test_masks_that_do_not_cancel_never_reach_the_model(script):
    script(by_client)
    with pytest.raises(FadeError, match="masks do not cancel"):
        train("run", FOUR | SECURE, nodes=on_devices(4), through=altering(lambda t: t.flip(0)))


@pytest.mark.slow
def test_a_large_group_is_split(script, monkeypatch):
    script(by_client)
    monkeypatch.setattr(group_collector, "MOST_IN_A_GROUP", 5)
    run = train("run", (given := all_in(7, budgets="full", num_server_rounds=1)) | SECURE, nodes=7)
    groups = json.loads((run / "opened-sums.json").read_text())["groups"]
    assert sorted(map(len, groups)) == [3, 4]
    assert (moved(run, given) - 0.04).abs().max() < 1e-4  # The shards differ by an image.


def killed_before_saving(monkeypatch, given):
    def fail(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(RunFolder, "save_round", fail)
        with pytest.raises(KeyboardInterrupt):
            train("run", given, nodes=on_devices(4))


@pytest.mark.slow
@both_ways
def test_a_repeated_round_opens_the_same_sum_again(monkeypatch, hidden):
    killed_before_saving(monkeypatch, FOUR | hidden)
    run = train("run", FOUR | hidden | {"resume": True}, nodes=on_devices(4))
    assert checkpoint(run) == checkpoint(train("unbroken", FOUR | hidden, nodes=on_devices(4)))


@pytest.mark.slow
@both_ways
def test_a_repeated_round_opens_no_sum_that_lacks_one_client(script, monkeypatch, hidden, log):
    script(by_client)
    killed_before_saving(monkeypatch, given := FOUR | hidden | {"schedule-rounds": 2})
    given |= {"num-server-rounds": 2}
    opened, take = [], group_collector.GroupCollector.take

    def noting(self, *arguments):
        opened.append(self.jobs[0].server_round)
        take(self, *arguments)

    def through(app, message, context):
        assert (stage_of(message), message.metadata.group_id) != ("unmask", "1")
        trains = stage_of(message) in ("mask", "encrypt")
        return dropping(stage_of(message), *[3] * trains)(app, message, context)

    monkeypatch.setattr(group_collector.GroupCollector, "take", noting)
    run = train(
        "run", given | {"resume": True, "report": True}, nodes=on_devices(4), through=through
    )
    assert opened == [2]
    assert [line["clients"] for line in metrics(run)] == [[], [0, 1, 2]]
    assert "this round has opened a sum before" in log.text
    assert (moved(run) - 0.02).abs().max() < 1e-6


def test_a_damaged_list_of_opened_sums_stops_a_resume(script, monkeypatch):
    script(by_client)
    killed_before_saving(monkeypatch, FOUR | SECURE)
    Path("run/opened-sums.json").write_text("{")
    with pytest.raises(FadeError, match="unknown which sums"):
        train("run", FOUR | SECURE | {"resume": True}, nodes=on_devices(4))


@pytest.mark.slow
def test_with_one_group_a_round_no_module_is_starved(monkeypatch, log):
    trained, jobs = Counter(), Fade.jobs

    def counting(self, server_round):
        trained.update(jobs(self, number)[0].module for number in range(1, 201))
        raise KeyboardInterrupt

    monkeypatch.setattr(Fade, "jobs", counting)
    with pytest.raises(KeyboardInterrupt):
        train("run", SECURE | {"budgets": "5-modules"}, nodes=4)
    # Each is expected in 40 of the 200 rounds, give or take 6.
    assert len(trained) == 5
    assert min(trained.values()) >= 25
    assert "a round trains at most 1 of 5 modules" in log.text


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


@pytest.mark.slow
@both_ways
def test_under_privacy_a_diverged_client_does_not_end_its_group(script, monkeypatch, hidden):
    bias = "fc2.linear.bias"
    script(lambda call, name, t: (t + 0.03 * (name == bias)) / (call.job.client > 0))
    monkeypatch.setattr(mechanism, "gaussian", lambda shape, _: torch.zeros(shape).double())
    three = all_in(3, budgets="full", num_server_rounds=1) | hidden
    run = train("run", three := three | {"norm": "group", "dp-noise-multiplier": 2}, nodes=3)
    torch.testing.assert_close(weights(run)[bias] - start_of(three)[bias], torch.full((10,), 0.02))


def test_too_few_nodes_are_refused_with_the_flag(fade):
    assert "--nodes 4" in fade("run", *as_pairs(TINY | SECURE), "--nodes", 2)[0]
    with pytest.raises(FadeError, match="num-supernodes=4"):
        train("run", SECURE)


@pytest.mark.slow
@pytest.mark.parametrize(("hidden", "copies"), [(SECURE, 3), (ENCRYPTED, 18)])
@pytest.mark.lengthy
def test_hiding_an_update_takes_no_more_memory_than_is_planned(script, hidden, copies):
    peaks = []

    def through(app, message, context):
        if stage_of(message) in ("mask", "encrypt"):
            tracemalloc.start()
        reply = app(message, context)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        return reply

    Path("wide.py").write_text(
        "from torch import nn\n"
        "def build(classes):\n"
        "    return [nn.Flatten(), nn.Linear(784, 900), nn.Linear(900, classes)]\n"
    )
    calls = script(by_client)
    three = all_in(3, budgets="full", num_server_rounds=1, model="wide:build")
    train("run", three | hidden, nodes=3, through=through)
    size = sum(tensor.nbytes for tensor in calls[1, 0].start.values())
    # Python's tracer sees bytes and NumPy's arrays, and so all that exists after training.
    assert 2 < max(peaks) / size <= copies


def test_encryption_refuses_a_module_that_is_too_large(fade):
    status, _ = fade("run", "--set", "model=resnet34", "--set", "encryption=ckks")
    assert "over the limit of 16,777,216" in status
    assert not Path("runs").exists()


@given(st.lists(st.tuples(st.integers(1, 4), st.integers(0, 3)), min_size=3, max_size=14))
def test_regrouping_keeps_to_budgets_and_leaves_no_small_group(clients):
    """A module's size is its end, and a client holds any up to its room."""

    def job(client, size):
        return Job(client, 1, Span(0, size), (), None, None, "")

    def move(old, module):
        return job(old.client, module.stop) if module.stop <= sum(clients[old.client]) else None

    jobs = [job(client, size) for client, (size, _) in enumerate(clients)]
    after = regrouped(jobs, move, 3, np.random.default_rng(len(jobs)))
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
