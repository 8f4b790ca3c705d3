"""What a simulation does for speed in short rounds, held to the plain way."""

import pytest
import torch
from helpers import checkpoint, start_of, summary, train, weights

from fade_flower.core.training.fast import spares
from fade_flower.federation.node import runtime

RUN = {"num-server-rounds": 3, "epsilon-ramp": 1, "skip-tactics": True, "attack-steps": 1}


@pytest.mark.parametrize("strategy", ["fade", "fade-auto", "fedprox", "fedrbn", "heterofl"])
def test_a_module_that_another_client_left_trains_as_a_new_one(strategy, monkeypatch):
    taken, take = [], spares.Spares.take
    monkeypatch.setattr(spares.Spares, "take", lambda *a: taken.append(take(*a)) or taken[-1])
    reused = train("a", RUN | {"strategy": strategy})
    assert any(taken)
    monkeypatch.setattr(spares.Spares, "suit", lambda *_: False)
    assert checkpoint(reused) == checkpoint(train("b", RUN | {"strategy": strategy}))


def test_an_update_in_bfloat16_is_near_the_exact_one_and_leaves_float32_weights(monkeypatch):
    monkeypatch.setattr(runtime, "has_bfloat16", lambda device: True)
    given = {"strategy": "fedavg", "num-server-rounds": 1, "local-steps": 1, "epsilon": 0}
    given |= {"bfloat16-attack": True, "skip-tactics": True}
    lowered, exact = train("a", given), train("b", given | {"bfloat16-update": False})
    name = "fc1.linear.weight"
    found, right = (weights(run)[name] - start_of(given)[name] for run in (lowered, exact))
    assert found.dtype == torch.float32
    assert 0 < (found - right).norm() < 0.2 * right.norm()
    paths = [summary(run)["training_paths"] for run in (lowered, exact)]
    assert paths == [["eager+bfloat16"], ["eager"]]
