"""Unless `budgets` is given, devices are planned by their own budgets alone."""

from pathlib import Path

import pytest
from helpers import TINY, all_in, assert_all, metrics, summary, train, weights, write_tree

from fade_flower import FadeError

BASE = {key: value for key, value in TINY.items() if key != "budgets"}
BASE |= all_in(2, num_server_rounds=1)
KERNEL = "conv4.conv.weight"
ONE_LAYER = """
from torch import nn

def build(classes):
    return [nn.Sequential(nn.Flatten(), nn.Linear(432, classes))]
"""


def devices(*budgets):
    return [{"partition-id": n, "memory-budget": budget} for n, budget in enumerate(budgets)]


@pytest.mark.parametrize("data", ["on the server", "on the devices"])
def test_a_model_that_the_default_budgets_cannot_cut_trains_on_devices(data):
    Path("mine.py").write_text(ONE_LAYER)
    given, nodes = {"model": "mine:build", "dataset": "folder"}, devices("64MiB", "32MiB")
    on_server = given | {"data-dir": write_tree("images")}
    with pytest.raises(FadeError, match="too few for 2-modules"):
        train("simulated", on_server, base=BASE)
    if data == "on the devices":
        nodes = [node | {"data-dir": on_server["data-dir"]} for node in nodes]
    run = train("a", given if data == "on the devices" else on_server, nodes=nodes, base=BASE)
    assert metrics(run)[0]["budget_bytes"] == [64 * 2**20, 32 * 2**20]
    assert list(summary(run)["partitions"]) == ["64MiB", "32MiB"]


def test_a_strategy_sees_what_the_devices_can_afford(script):
    """Of two clients, the default budgets give the whole model to neither."""
    script(lambda call, name, tensor: tensor)
    run = train("a", {"strategy": "feddynat-drop"}, nodes=devices("64MiB", "64MiB"), base=BASE)
    assert metrics(run)[0]["clients"] == [0, 1]


@pytest.mark.slow
def test_a_resumed_run_keeps_the_width_that_its_first_devices_gave_it(script):
    script(lambda call, name, tensor: tensor + 0.001)
    given = {"strategy": "heterofl", "schedule-rounds": 2, "evaluate-every": 1}
    first = weights(train("a", given, nodes=devices("1.75MiB", "1.75MiB"), base=BASE))[KERNEL]
    resumed = given | {"num-server-rounds": 2, "resume": True}
    second = weights(train("a", resumed, nodes=devices("64MiB", "64MiB"), base=BASE))[KERNEL]
    assert 0 < first.count_nonzero() < first.numel()
    assert_all((second - first)[first != 0], 0.001)
    assert not second[first == 0].any()
    assert summary("a")["device_budgets"] == [[0, 1.75 * 2**20], [1, 1.75 * 2**20]]


def test_a_device_that_is_too_small_is_named(script, log):
    script(lambda call, name, tensor: tensor)
    assert metrics(train("a", nodes=devices("64MiB", "9KiB"), base=BASE))[0]["clients"] == [0]
    assert "cannot take part: budgets: no cut of cnn7-small fits 9KiB" in log.text
    with pytest.raises(FadeError, match="Client 1 cannot take part: budgets: no cut"):
        train("b", nodes=devices("9KiB", "9KiB"), base=BASE)
