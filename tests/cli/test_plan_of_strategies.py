"""`fade plan` shows the jobs that a run of the same settings gives its clients."""

import numpy as np
import pytest
from helpers import all_in, metrics, random_images, tiny, train

from fade_flower.app.cli.plan_data import describe_plans
from fade_flower.app.cli.plan_view import show_plans

GIVEN = all_in(2, budgets="50%:full, 50%:2-modules", num_server_rounds=1, local_steps=1)
GIVEN |= {"dataset": "folder", "data-dir": "few.npz", "image-size": 16, "batch-size": 32}
GIVEN |= {"epsilon-ramp": 0, "attack-steps": 1}


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["heterofl", "feddynat-partial", "feddynat-drop", "fedepth", "fedmkd"]
)
def test_its_figures_are_those_of_a_round(name, script):
    script(lambda call, name, tensor: tensor)
    np.savez("few", x=random_images(150, (16, 16, 1)), y=np.arange(150) % 3)
    given = GIVEN | {"strategy": name}
    planned = [budget["modules"] for budget in describe_plans(tiny(given))["budgets"]]
    [line] = metrics(train("run", given))
    assert sum(module["flops"] for each in planned for module in each) == line["flops"]
    largest = [max(module["memory_bytes"] for module in each) for each in planned if each]
    assert sorted(largest) == sorted(line["memory_bytes"])


def test_layers_whose_names_end_alike_can_be_told_apart(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")
    plans = describe_plans(tiny({"budgets": "7-modules"}))
    names = [
        "conv1",
        "block1.layer.0",
        "block1.layer.1",
        "block2.layer.0",
        "a.b.c",
        "b.c",
        "x.y.fc",
    ]
    plans["whole_model"]["layers"] = names
    for module, name in zip(plans["budgets"][0]["modules"], names, strict=True):
        module["layers"] = [name]
    show_plans(plans)
    shown = [line.split()[0] for line in capsys.readouterr().out.splitlines() if "#" in line]
    assert shown == ["conv1", "block1.layer.0", "layer.1", "block2.layer.0", "a.b.c", "b.c", "y.fc"]
