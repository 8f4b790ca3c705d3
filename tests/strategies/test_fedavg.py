"""FedAvg, and the optimisers that differ from it by one part."""

from pathlib import Path

import pytest
import torch
from flwr.app import Error, Message
from helpers import all_in, assert_all, checkpoint, metrics, start_of, summary, train, weights
from safetensors.torch import load_file

from fade_flower.core.models.architecture import Span
from fade_flower.strategies import Fade

WEIGHT, SCALE = "conv2.conv.weight", "conv2.norm.weight"


def own_number(call, name, tensor):
    return tensor + call.job.client + 1


def test_fedavg_weighs_whole_models_by_their_images(script):
    calls = script(own_number)
    given = all_in(2, strategy="fedavg", split="dirichlet", budgets="3-modules", epsilon=0)
    run = train("a", given | {"num-server-rounds": 1})
    first, second = calls[1, 0].samples, calls[1, 1].samples
    assert first != second
    moved = weights(run)[WEIGHT] - start_of(given)[WEIGHT]
    assert_all(moved, (first + 2 * second) / (first + second))
    assert {(c.job.module, c.job.recipe.attack.radius) for c in calls.values()} == {(Span(0, 7), 0)}
    assert summary(run)["costs"]["jobs_over_budget"] == 2


def test_fedavg_spares_a_device_that_says_it_is_too_small():
    nodes = [{"partition-id": 0}, {"partition-id": 1, "memory-budget": "3.7MiB"}]
    run = train("a", all_in(2, strategy="fedavg", batch_size=50), nodes=nodes)
    assert [line["clients"] for line in metrics(run)] == [[0], [0]]


def test_fedprox_pulls_the_second_step_back():
    # The first step starts at the anchor, so only the second differs: by rate * mu * first step.
    given = all_in(2, num_server_rounds=1, learning_rate=0.1, learning_rate_decay=0)
    one, two = (
        weights(train(f"{n}", given | {"strategy": "fedavg", "local-steps": n})) for n in (1, 2)
    )
    pulled = weights(train("a", given | {"strategy": "fedprox", "proximal-mu": 5}))
    first_step = one[WEIGHT] - start_of(given)[WEIGHT]
    assert first_step.abs().max() > 1e-3
    torch.testing.assert_close(pulled[WEIGHT] - two[WEIGHT], -0.5 * first_step, rtol=0, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["fedavg", "fednova"])
def test_fednova_reaches_the_true_mean_of_quadratics(script, strategy):
    def descend(call, name, tensor):
        """On (x - e)^2 / 2, where e is the client's number."""
        for _ in range(call.steps):
            tensor = tensor - call.job.recipe.learning_rate * (tensor - call.job.client)
        return tensor

    calls = script(descend)
    Path("mine.py").write_text(
        "from torch import nn\ndef build(): return [nn.Flatten(), nn.Linear(784, 10)]"
    )
    given = all_in(2, model="mine:build", budgets="full", local_steps="1..30", momentum=0, seed=4)
    given |= {"learning-rate": 0.005, "learning-rate-decay": 0, "num-server-rounds": 70}
    run = train("a", given | {"strategy": strategy, "evaluate-every": 0}, nodes=1)
    steps = calls[1, 0].steps, calls[1, 1].steps
    by_steps = steps[1] / sum(steps)
    assert abs(by_steps - 0.5) > 0.2
    found = float(
        torch.cat([t.flatten() for t in load_file(run / "model.safetensors").values()]).mean()
    )
    assert found == pytest.approx(0.5 if strategy == "fednova" else by_steps, abs=0.025)


def test_fednova_with_equal_steps_is_fedavg():
    given = all_in(3, num_server_rounds=1, split="dirichlet")
    runs = (weights(train(name, given | {"strategy": name})) for name in ("fedavg", "fednova"))
    torch.testing.assert_close(*runs)


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [{"strategy": "fedbn"}, {"strategy": "fade", "norm-sharing": "local", "budgets": "full"}],
)
def test_under_fedbn_a_client_goes_on_from_its_own_norm(script, changes):
    calls = script(own_number)
    run = train("a", all_in(2) | changes)
    for client in (0, 1):
        assert_all(calls[2, client].start[SCALE], 1 + client + 1)  # FedAvg would send both 2.5.
        assert_all(calls[2, client].start[WEIGHT] - start_of()[WEIGHT], 1.5)
    assert_all(load_file(run / "model.safetensors")[SCALE], (3 + 5) / 2)
    assert_all(weights(run)[SCALE], 1)
    assert summary(run)["comparable"] is False
    assert "averaged" in summary(run)["model_note"]


@pytest.mark.slow
def test_a_device_keeps_its_norm_in_state_dir_and_forgets_a_lost_round(script):
    calls = script(own_number)

    def lose_one(app, message, context):
        reply = app(message, context)
        if (message.metadata.group_id, context.node_config["partition-id"]) == ("2", 1):
            return Message(Error(0, "lost on the way"), reply_to=message)
        return reply

    nodes = [{"partition-id": n, "state-dir": f"state{n}"} for n in (0, 1)]
    run = train(
        "a", all_in(2, strategy="fedbn", num_server_rounds=3), nodes=nodes, through=lose_one
    )
    assert_all(calls[3, 0].start[SCALE], 1 + 1 + 1)
    assert_all(calls[3, 1].start[SCALE], 1 + 2)
    kept = sorted(path.name for path in Path("state1").rglob("round-*"))
    assert kept == ["round-1.safetensors", "round-3.safetensors"]
    assert not list(run.rglob("round-*"))


@pytest.mark.slow
def test_fade_over_fedbn_does_not_depend_on_the_nodes():
    runs = (train(f"{n}", {"norm-sharing": "local"}, nodes=n) for n in (1, 3))
    assert checkpoint(next(runs)) == checkpoint(next(runs))


@pytest.mark.slow
def test_a_client_keeps_its_batchnorm_through_a_round_on_a_module_without_any(script, monkeypatch):
    monkeypatch.setattr(Fade, "choose_module", lambda self, at, client, modules: modules[at == 2])
    calls = script(lambda call, name, tensor: tensor + 1)
    given = all_in(1, budgets="cuts=conv5", num_server_rounds=3, norm_sharing="local")
    train("a", given)
    assert calls[2, 0].job.module == (5, 7)
    assert_all(calls[3, 0].start["conv1.norm.weight"], 2)
