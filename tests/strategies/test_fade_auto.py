import json
import sys
from pathlib import Path

import pytest
import torch
from helpers import (
    TINY,
    all_in,
    as_pairs,
    checkpoint,
    metrics,
    start_of,
    summary,
    tiny,
    train,
    weights,
)

from fade_flower import FadeError
from fade_flower.app.cli.plan_data import describe_plans
from fade_flower.app.run_model.experiment import RunExperiment
from fade_flower.app.serving.preparing import prepared
from fade_flower.core.disks import Disk
from fade_flower.core.models.architecture import Span
from fade_flower.core.options.budgets import Bytes
from fade_flower.core.partition.planner import least_size, plan
from fade_flower.core.partition.savings import work
from fade_flower.core.training.ways.streamed import Streamed
from fade_flower.federation.settings import Settings

AUTO = {"strategy": "fade-auto"}
FLEET = """
[kinds.quick]
gflops = 1000
down-mbps = 1000
up-mbps = 1000
clients = [0]

[kinds.slow]
gflops = 1
down-mbps = 1000
up-mbps = 1000
"""
HEAVY = """
from torch import nn


def build(classes):
    def block():
        return nn.Sequential(*(step for _ in range(8) for step in (nn.Linear(128, 128), nn.Tanh())))

    first = nn.Sequential(nn.Flatten(), nn.Linear(784, 128))
    return nn.Sequential(first, *(block() for _ in range(8)), nn.Linear(128, classes))
"""
TIMED = all_in(2, budgets="full", fleet_file="fleet.toml") | AUTO


@pytest.fixture(scope="module")
def costs():
    return RunExperiment(tiny(AUTO | {"batch-size": 32, "budgets": "full"})).costs


@pytest.mark.slow
def test_as_the_budget_falls_it_gives_up_time_first_and_then_accuracy(costs):
    least, most = least_size(costs), RunExperiment(costs.options).plans[0].budget_bytes
    sizes = [round(most * (least / most) ** (place / 7)) for place in range(8)]
    plans = [plan(Bytes(size), costs) for size in sizes]
    for size, made in zip(sizes, plans, strict=True):
        assert [at for module in made.modules for at in range(*module)] == list(range(7))
        assert all(made.own(costs).memory(*each) <= size for each in made.memory_plan.items())
    order = ["whole", "streamed", "fade-exact", "fade-plus"]
    ranks = [(order.index(p.shown_way.name) // 2, -p.savings.least_batch) for p in plans]
    assert ranks == sorted(ranks)
    assert (ranks[0], ranks[-1] > ranks[0]) == ((0, -8), True)
    times = [work(costs, *each) for p in plans[:3] for each in p.memory_plan.items()]
    assert times == sorted(times)
    assert times[0] < times[-1]
    with pytest.raises(FadeError, match="The least budget that works"):
        plan(Bytes(least - 1), costs)


@pytest.mark.parametrize("strategy", ["fade-auto", "fade", "fade-plus", "fade-exact", "fedepth"])
def test_n_modules_is_a_cut_into_n_modules(strategy):
    given = {"strategy": strategy, "budgets": "50%:2-modules, 50%:3-modules"}
    assert [len(made.modules) for made in RunExperiment(tiny(given)).plans] == [2, 3]


def test_by_default_each_small_client_trains_one_module_by_the_whole_loss():
    given = {key: value for key, value in TINY.items() if key not in ("strategy", "budgets")}
    given["skip-tactics"] = True  # An attack in pieces has other random starts.
    run = train("a", {"clients-per-round": 12, "num-server-rounds": 1}, base=given)
    [line], cut = metrics(run), RunExperiment(tiny({"budgets": "2-modules"})).plans[0].modules
    assert summary(run)["strategy"] == "fade-auto"
    assert set(zip(line["module_starts"], line["module_stops"], strict=True)) == {(0, 7), *cut}
    exact = {"strategy": "fade-exact", "server-momentum": 0.6, "clients-per-round": 12}
    other = train("b", exact | {"num-server-rounds": 1}, base=given)
    torch.testing.assert_close({n: weights(run)[n] for n in weights(other)}, weights(other))


@pytest.mark.parametrize(
    ("given", "strategy"),
    [
        ({}, "fade-auto"),
        ({"model": "timm:resnet18"}, "fade-auto"),
        ({"attack-on": "pixels", "head-decay": "auto"}, "fade-auto"),
        ({"attack-on": "Features"}, "fade"),
        ({"feature-epsilon": 0.1}, "fade"),
        ({"output-decay": 0}, "fade-auto"),
        ({"module-loss": "head"}, "fade"),
        ({"module-loss": "model"}, "fade-exact"),
    ],
)
def test_the_default_gives_way_to_settings_that_it_has_no_use_for(given, strategy):
    assert Settings.read(given).strategy == strategy


def test_on_a_given_cut_it_keeps_to_the_bytes_that_fade_takes():
    given = {"budgets": "2-modules", "batch-size": 50}
    auto, fade = RunExperiment(tiny(given | AUTO)), RunExperiment(tiny(given)).plans[0]
    assert auto.plans[0].modules == fade.modules
    needs = [auto.costs.memory(*each) for each in auto.plans[0].memory_plan.items()]
    assert max(needs) <= fade.budget_bytes


def test_the_memory_of_n_modules_is_the_bytes_that_fade_takes():
    fade = RunExperiment(tiny({"budgets": "2-modules", "batch-size": 32})).plans[0]
    auto = RunExperiment(tiny(AUTO | {"budgets": "Memory of 2 modules", "batch-size": 32})).plans[0]
    assert (auto.budget_bytes, auto.shown_way.name, fade.is_whole) == (
        fade.budget_bytes,
        "whole",
        False,
    )


def test_on_a_given_cut_a_slow_device_takes_heads_and_then_only_the_first_modules():
    Path("fleet.toml").write_text(FLEET)

    def slow(limit):
        given = TIMED | {"budgets": "cuts=conv1+conv4", "round-time": limit}
        [_, budget] = describe_plans(tiny(given))["budgets"]
        return budget["way"], len(budget["modules"]), budget["ways"][0]["seconds"]

    *exact, seconds = slow(1000)
    *heads, seconds = slow(0.999 * seconds)
    *fewer, _ = slow(0.999 * seconds)
    assert (exact, heads, fewer[0]) == (["fade-exact", 3], ["fade-plus", 3], "fade-plus")
    assert fewer[1] < 3
    with pytest.raises(FadeError, match=r"on cuts=conv1.* can train none of these modules"):
        slow(1e-6)


def test_with_room_for_everything_it_is_joint_training():
    given = {"budgets": "full", "logit-adjustment": 1, "server-momentum": 0.6}
    auto, joint = (weights(train(s, given | {"strategy": s})) for s in ("fade-auto", "fedavg"))
    torch.testing.assert_close(auto, joint, rtol=0, atol=0)


def seconds_of_ways():
    Path("fleet.toml").write_text(FLEET)
    [_, slow] = describe_plans(tiny(TIMED | {"round-time": 1000}))["budgets"]
    return {way["way"]: way["seconds"] for way in slow["ways"]}


def test_a_slow_device_trains_early_layers_with_a_head_beside_a_quick_one(fade):
    given = TIMED | {"round-time": round(0.6 * seconds_of_ways()["whole"], 3)}
    run = train("a", given)
    for line in metrics(run):
        quick, slow = zip(line["module_starts"], line["module_stops"], strict=True)
        assert (quick, slow[1] < 7) == ((0, 7), True)
    start, heads = start_of(given), [name for name in weights(run) if name.startswith("head@")]
    assert any(not weights(run)[name].equal(start[name]) for name in heads)
    train("b", given | {"num-server-rounds": 1, "schedule-rounds": 2})
    assert checkpoint(train("b", {"resume": True, "num-server-rounds": 2}, base={})) == checkpoint(
        run
    )

    pairs = as_pairs(given | {"batch-size": 8, "local-steps": 2, "attack-steps": 2})
    quick, slow = json.loads(fade("plan", *pairs, "--json")[1])["budgets"]
    assert (quick["way"], slow["way"], slow["kind"], slow["share"]) == (
        "whole",
        "fade-plus",
        "slow",
        0.5,
    )
    whole, streamed, *_, with_heads = (way["seconds"] for way in slow["ways"])
    assert with_heads <= given["round-time"] < whole < streamed
    assert "The whole model would take longer than round-time" in fade("plan", *pairs)[1]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"round-time": 1e-6}, "can train no layer in 1e-06 seconds"),
        ({"round-time": 5, "fleet-file": ""}, "it needs a fleet-file"),
        ({"round-time": 5, "strategy": "fade"}, "only fade-auto can keep to it"),
        ({"round-traffic": "1MB", "strategy": "fade"}, "only fade-auto can keep to it"),
        ({"round-traffic": "lots"}, "round-traffic: 'lots' is not a size"),
        ({"round-time": 5, "local-epochs": 1}, "it plans for local-steps"),
        ({"module-loss": "head"}, "it chooses that for each budget"),
    ],
)
def test_what_it_cannot_keep_to_is_refused(changes, message):
    Path("fleet.toml").write_text(FLEET)
    with pytest.raises(FadeError, match=message):
        prepared(RunExperiment(tiny(TIMED | changes)))


def test_a_time_is_planned_for_the_attacks_final_steps():
    def whole(changes):
        Path("fleet.toml").write_text(FLEET)
        [_, slow] = describe_plans(tiny(TIMED | {"round-time": 1000} | changes))["budgets"]
        return slow["ways"][0]["seconds"]

    assert whole({"attack-steps": 1, "final-attack-steps": 4}) == whole({"attack-steps": 4})


def test_a_time_in_which_nobody_reaches_the_last_layers_is_refused():
    limit = 0.6 * seconds_of_ways()["whole"]
    Path("fleet.toml").write_text(FLEET.replace("gflops = 1000", "gflops = 1"))
    with pytest.raises(FadeError, match=r"no client can train \w+ or the layers after it"):
        prepared(RunExperiment(tiny(TIMED | {"round-time": limit})))


@pytest.fixture
def heavy():
    """A model whose weights take far more memory than its features."""
    Path("heavy.py").write_text(HEAVY)
    sys.path.insert(0, str(Path.cwd()))
    yield all_in(2, model="heavy:build", budgets="7MiB", batch_size=4, local_steps=1) | AUTO
    sys.path.pop(0)
    sys.modules.pop("heavy", None)


def test_a_model_that_does_not_fit_is_streamed_and_trains_as_if_it_did(heavy, fade):
    given = heavy | {"skip-tactics": True, "gradient-clip": 0, "momentum": 0}
    [budget] = describe_plans(tiny(given))["budgets"]
    [module], model = budget["modules"], 4 * (784 * 128 + 64 * 128 * 128 + 10 * 128)
    assert (budget["way"], module["memory_bytes"] <= 7 * 2**20) == ("streamed", True)
    # The download and the reply, and at most the gradient and the layers' inputs.
    assert 2 * model < module["written_bytes"] < 3.1 * model
    streamed, whole = (train(b, given | {"budgets": b}) for b in ("7MiB", "full"))
    torch.testing.assert_close(weights(streamed), weights(whole), rtol=0, atol=0)
    assert metrics(streamed)[-1]["flops"] > metrics(whole)[-1]["flops"]
    shown = " ".join(fade("plan", *as_pairs(given))[1].split())
    assert "The whole model does not fit in memory. So each client trains the whole model" in shown
    assert "MiB of disk, and writes" in shown


def test_only_a_limit_makes_it_take_modules_and_the_plan_names_that(heavy):
    def chosen(**changes):
        [budget] = describe_plans(tiny(heavy | changes))["budgets"]
        moved = max(each["download_bytes"] + each["upload_bytes"] for each in budget["modules"])
        return budget["way"], moved, budget["reason"]

    _, both_ways, _ = chosen()
    assert chosen(**{"round-traffic": f"{both_ways}B"})[0] == "streamed"
    for share, expected in ((0.6, "fade-exact"), (0.4, "fade-plus")):
        way, moved, reason = chosen(**{"round-traffic": f"{int(share * both_ways)}B"})
        assert (way, moved <= share * both_ways) == (expected, True)
        assert "Streaming it would move more bytes than round-traffic." in reason
    with pytest.raises(FadeError, match="round-traffic: on 7MiB, a client can train no layer"):
        chosen(**{"round-traffic": "1 kB"})

    experiment = RunExperiment(tiny(heavy))
    space, written = experiment.disk_of(experiment.job(1, 0, experiment.plans[0], Span(0, 10)))
    disks = Disk(space, written), Disk(space - 1, written), Disk(space, written - 1)
    ways = [experiment.plan_of(0, disk=disk).way.name for disk in disks]
    assert ways == ["streamed", "fade-exact", "fade-exact"]


def test_a_run_that_began_in_modules_says_that_it_resumes_streamed(heavy, monkeypatch, caplog):
    with monkeypatch.context() as earlier:
        earlier.setattr(Streamed, "suits", lambda *_: False)
        train("a", heavy | {"num-server-rounds": 1})
    run = train("a", {"resume": True, "num-server-rounds": 2}, base={})
    assert [min(line["layer_clients"]) == 2 for line in metrics(run)] == [False, True]
    assert "From now on they train the whole model, streamed" in caplog.text


def test_a_new_app_uses_it(fade, monkeypatch):
    fade("new", "app")
    monkeypatch.chdir("app")
    plans = json.loads(fade("plan", "--json", "--set", "budgets=full")[1])
    assert plans["budgets"][0]["way"] == "whole"
