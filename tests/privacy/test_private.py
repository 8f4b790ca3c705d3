"""Differential privacy: the noise, the bound on one client, the accounting, and what is kept."""

import json
import math
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import TINY, all_in, as_pairs, start_of, summary, tiny, train, weights
from scipy import integrate, stats

from fade_flower.app.runs.folder import RunFolder
from fade_flower.errors import FadeError
from fade_flower.federation.wire.arrays import flatten
from fade_flower.federation.wire.messages import ARRAYS, TrainReply, pack, read_header, read_tensors
from fade_flower.methods.privacy import mechanism
from fade_flower.methods.privacy.accounting import PrivacyAccountant, Spent

PRIVATE = {"norm": "group", "dp-noise-multiplier": 1, "dp-clipping-norm": 0.5}
ONE_ROUND = PRIVATE | {"num-server-rounds": 1}


def unmoved(call, name, tensor):
    return tensor


@pytest.fixture
def noiseless(monkeypatch):
    monkeypatch.setattr(mechanism, "gaussian", lambda shape, _: torch.zeros(shape).double())


@pytest.fixture
def sample(monkeypatch):
    return lambda clients: monkeypatch.setattr(mechanism, "poisson_sample", lambda *_: clients)


def moves(run, given):
    after = weights(run)
    return {name: (after[name] - t).flatten().double() for name, t in start_of(given).items()}


@pytest.mark.slow
@pytest.mark.parametrize("cohort", [[], [0, 1, 2, 3, 4, 5, 6]])
def test_every_layer_gets_the_stated_noise_whoever_trained(script, sample, cohort):
    script(unmoved)
    sample(cohort)
    given = ONE_ROUND | {"budgets": "50%:full, 50%:cuts=conv2", "dp-noise-multiplier": 3}
    moved = moves(train("run", given), given)
    # Of the 4 clients of a round, 2 train every layer, and 1 more each side of the cut.
    for prefix, clients in (("conv", 3), ("fc", 3), ("head@conv2", 1), ("head@conv1", 4)):
        noise = torch.cat([t for name, t in moved.items() if name.startswith(prefix) and t.any()])
        spread = 6 / math.sqrt(len(noise))
        assert len(noise) > 3000
        assert noise.std().item() == pytest.approx(3 * 0.5 / clients, rel=spread)
        assert stats.kstest(noise / (3 * 0.5 / clients), "norm").pvalue > 1e-9
    assert all(t.all() for name, t in moved.items() if name.endswith(("weight", "bias")))


@pytest.mark.slow
@pytest.mark.parametrize("on_devices", [False, True])
def test_any_one_client_moves_the_sum_by_at_most_the_norm(script, sample, noiseless, on_devices):
    def cheat(app, message, context):
        """A device that scales its clipped update up again."""
        reply = app(message, context)
        if on_devices and message.metadata.message_type == "train":
            changes = {name: 50 * t for name, t in read_tensors(reply.content, ARRAYS).items()}
            reply.content = pack(read_header(reply.content, TrainReply), arrays=flatten(changes))
        return reply

    def total(cohort):
        sample(cohort)
        nodes = [{"partition-id": number} for number in range(3)] if on_devices else 1
        moved = moves(train(f"run{cohort}", given, nodes=nodes, through=cheat), given)
        return 1.5 * torch.cat(list(moved.values()))  # Each module expects half of the clients.

    script(lambda call, name, tensor: tensor + (1e-5, 0.1, -1e4)[call.job.client])
    given = ONE_ROUND | all_in(3, budgets="cuts=conv2")
    whole = total([0, 1, 2])
    distances = [(whole - total(rest)).norm().item() for rest in ([1, 2], [0, 2], [0, 1])]
    assert 0 < distances[0] < 0.2
    assert all(0.499 < distance <= 0.5 for distance in distances[1:])


def renyi_epsilon(rate, noise, rounds, delta):
    """Mironov et al. (2019) by quadrature, with the conversion of Canonne et al. (2020)."""

    def epsilon(order):
        def integrand(x):
            ratio = np.logaddexp(np.log1p(-rate), np.log(rate) + (2 * x - 1) / (2 * noise**2))
            return math.exp(order * ratio + stats.norm.logpdf(x, scale=noise))

        moment = integrate.quad(integrand, -12 * noise, order + 12 * noise)[0]
        divergence = rounds * math.log(moment) / (order - 1)
        return divergence + math.log1p(-1 / order) - math.log(delta * order) / (order - 1)

    return min(map(epsilon, np.arange(2, 11, 0.25)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("quantile", "noise"),
    # The count has noise 2.2 for a sensitivity of a half: 1 / 1.1^2 + 1 / 4.4^2 = 1 / 1.06716^2.
    [(0, 1.1), (0.5, 1.06716)],
)
def test_epsilon_equals_an_independent_calculation(quantile, noise):
    given = {"num-clients": 1000, "clients-per-round": 40, "dp-noise-multiplier": 1.1}
    accountant = PrivacyAccountant(tiny(given | {"dp-clipping-quantile": quantile}))
    expected = renyi_epsilon(0.04, noise, rounds=200, delta=1e-5)
    assert accountant.epsilon(Spent(rounds=200)) == pytest.approx(expected, rel=0.005)


def test_with_public_cohorts_the_busiest_client_counts_in_full():
    accountant = PrivacyAccountant(tiny({"dp-noise-multiplier": 4, "secure-aggregation": True}))
    spent = Spent().after([0, 1]).after([1, 2]).after([0, 2]).after([1, 3])
    expected = renyi_epsilon(1 - 1e-12, 4, rounds=3, delta=1e-5)
    assert accountant.epsilon(spent) == pytest.approx(expected, rel=0.005)


@pytest.mark.slow
def test_sampling_is_poisson_and_nothing_follows_from_the_seed(script):
    sizes = [len(mechanism.poisson_sample(range(100), 0.3)) for _ in range(2000)]
    assert (np.mean(sizes), np.var(sizes)) == pytest.approx((30, 21), rel=0.2)
    calls = script(unmoved)
    given = ONE_ROUND | {"num-clients": 60, "clients-per-round": 30, "budgets": "full"}
    first, cohort = weights(train("a", given)), set(calls)
    calls.clear()
    assert not torch.equal(
        weights(train("b", given))["fc2.linear.weight"], first["fc2.linear.weight"]
    )
    assert set(calls) != cohort


def test_the_norm_adapts_by_the_share_that_was_not_clipped(script, sample, noiseless):
    script(lambda call, name, tensor: tensor + (call.job.client > 0))
    sample([0, 1, 2, 3])
    run = train("run", ONE_ROUND | {"dp-clipping-quantile": 0.75})
    expected = 0.5 * math.exp(-0.2 * (1 / 4 - 0.75))
    assert weights(run)["server@clipping-norm"].item() == pytest.approx(expected)


@pytest.mark.slow
def test_a_target_chooses_the_noise_and_holds_across_an_extension(script):
    script(unmoved)
    given = {"norm": "group", "dp-epsilon": 3, "num-server-rounds": 3}
    assert 2.99 < summary(train("run", given))["privacy"]["epsilon"] <= 3
    extended = summary(train("run", given | {"num-server-rounds": 9, "resume": True}))
    assert (extended["status"], extended["rounds"]) == ("finished", 3)
    assert "round 4 would pass dp-epsilon" in extended["stopped_early"]
    assert extended["privacy"]["epsilon"] <= 3


@pytest.mark.slow
def test_a_round_that_a_kill_lost_is_paid_for(script, monkeypatch):
    script(unmoved)
    with monkeypatch.context() as patch:
        patch.setattr(RunFolder, "save_round", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            train("run", ONE_ROUND)
    resumed = summary(train("run", ONE_ROUND | {"resume": True}))
    assert (resumed["rounds"], resumed["privacy"]["rounds"]) == (1, 2)
    Path("run/privacy.json").unlink()
    with pytest.raises(FadeError, match="the privacy spent is unknown"):
        train("run", PRIVATE | {"resume": True})


@pytest.mark.slow
def test_the_records_do_not_depend_on_who_was_sampled(sample):
    def records(cohort):
        sample(cohort)
        given = ONE_ROUND | {"fleet-file": "orin-nano", "report": bool(cohort)}
        run = train(str(len(cohort)), given)
        line = json.loads((run / "metrics.jsonl").read_text())
        del line["energy"]["validation"]
        return {key: value for key, value in line.items() if "accuracy" not in key}

    assert records([]) == records([1, 5, 7])
    assert "The data split" not in Path("3/report.html").read_text()
    assert "withheld" in Path("3/model-card.md").read_text()


def test_a_run_in_which_every_client_fails_says_so(script, sample):
    script(lambda call, name, tensor: tensor / 0)
    sample([0, 1, 2, 3])
    with pytest.raises(FadeError, match="Every client failed"):
        train("run", PRIVATE)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"norm": "batch"}, "Set norm to 'group'"),
        ({"strategy": "fedprophet"}, "cannot bound one client's effect"),
        ({"strategy": "feddynat"}, "aggregation: differential privacy needs mean"),
        ({"aggregation": "median"}, "aggregation: differential privacy needs mean"),
        ({"dataset": "folder"}, "Give the server public images"),
        ({"dp-epsilon": 0.5}, "one round alone spends"),
        ({"dp-delta": 0.1}, "well below 1 / num-clients"),
        ({"dp-noise-multiplier": 0}, "dp-clipping-norm: alone it gives no privacy"),
    ],
)
def test_what_would_leak_is_refused(fade, changes, message):
    error, _ = fade("run", *as_pairs(TINY | PRIVATE | changes), "--out", "run")
    assert message in error
    assert not Path("run").exists()


@pytest.mark.parametrize("nodes", [1, [{"partition-id": client} for client in range(12)]])
def test_the_log_does_not_show_who_was_sampled(script, sample, log, nodes):
    def fail_on_seven(call, name, tensor):
        if call.job.client == 7:
            raise MemoryError
        return tensor

    script(fail_on_seven)
    sample([3, 7, 11])
    train("run", PRIVATE | {"fleet-file": "mixed", "allocation": "none"}, nodes=nodes)
    lines = [line for line in log.messages if "has joined" not in line]
    assert not [line for line in lines if re.search(r"(?i)client \d| left$", line)]
    assert sum("Updates are being lost" in line for line in lines) == 1
