from pathlib import Path

import pytest
from flwr.app import ArrayRecord, ConfigRecord
from flwr.serverapp.strategy import FedAvg
from helpers import TINY, all_in, assert_all, metrics, start_of, train, weights

from fade_flower import FadeError
from fade_flower.app.launch.app_folder import load_apps
from fade_flower.app.launch.local_grid import LocalGrid, simulated_nodes
from fade_flower.app.runs.migrations import migrated_settings

WEIGHT = "conv2.conv.weight"


def flowers(name, options="", **more):
    return all_in(5, strategy=f"flwr.serverapp.strategy:{name}", strategy_options=options, **more)


def moved(given):
    return weights(train("a", given))[WEIGHT] - start_of()[WEIGHT]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("FedAvg", "", 23),
        ("FedMedian", "", 4),
        # Sums of squared distances to the two nearest: 10, 5, 13, 52 and over 8,000.
        ("Krum", "num_malicious_nodes = 1", 2),
        # m = 23 and v = 23^2, so the step is eta, nearly.
        ("FedAdagrad", "eta = 0.5, tau = 1e-9", 0.5),
    ],
)
def test_each_client_reaches_the_strategy_alone(script, name, options, expected):
    script(lambda call, name, tensor: tensor + [1, 2, 4, 8, 100][call.job.client])
    assert_all(moved(flowers(name, options, num_server_rounds=1)), expected)


def test_variances_stay_among_the_clients(script):
    script(lambda call, name, tensor: tensor / 10)
    run = train("a", flowers("FedAdagrad", "eta = 5.0", num_server_rounds=1))
    assert_all(weights(run)["conv2.norm.running_var"], 0.1)


def test_its_own_sampling_and_config_are_followed(script):
    calls = script(lambda call, name, tensor: tensor)
    run = train("a", flowers("FedProx", "proximal_mu = 0.25, fraction_train = 0.6"))
    assert [len(line["clients"]) for line in metrics(run)] == [3, 3]
    assert {call.job.recipe.proximal_mu for call in calls.values()} == {0.25}


def test_a_strategy_that_would_wait_for_ever_is_refused():
    with pytest.raises(FadeError, match="min_train_nodes is 6, but a round has 5 clients"):
        train("a", flowers("FedAvg", "min_train_nodes = 6"))


def own(body, method="configure_train(self, server_round, arrays, config, grid)"):
    Path("mine.py").write_text(
        "from flwr.app import Array, ArrayRecord\n"
        "from flwr.serverapp.strategy import FedAvg\n"
        f"class Mine(FedAvg):\n    def {method}:\n        {body}\n"
        "        return super().configure_train(server_round, arrays, config, grid)"
    )
    return all_in(2, strategy="mine:Mine", budgets="full")


def test_its_rate_is_followed_and_lasts_as_under_flowers_loop_also_after_a_resume(script):
    calls = script(lambda call, name, tensor: tensor)
    train("a", own("config['lr'] = config.get('lr', 0.8) / 2; config['batch_size'] = 8"))
    train("a", {"resume": True, "num-server-rounds": 3}, base={})
    assert [calls[number, 0].job.recipe.learning_rate for number in (1, 2, 3)] == [0.4, 0.2, 0.1]


@pytest.mark.parametrize(
    ("body", "said"),
    [
        ("config['local-epochs'] = 2", "local-epochs = 2, which clients cannot follow"),
        ("config['lr'] = '0.1'", "lr = '0.1', not 0 or more"),
        ("arrays = ArrayRecord({n: Array(a.numpy() / 2) for n, a in arrays.items()})", "'arrays'"),
    ],
)
def test_what_clients_cannot_follow_is_refused(body, said):
    with pytest.raises(FadeError, match=said):
        train("a", own(body))


def test_what_would_never_reach_a_client_is_refused():
    with pytest.raises(FadeError, match=r"nothing would call Mine\.start"):
        train("a", own("pass", "start(self)"))
    with pytest.raises(FadeError, match="never sends eta_l"):
        train("a", given := flowers("FedAdam", "eta = 0.1, eta_l = 0.5"))
    assert migrated_settings(given, 2)["strategy-options"] == "eta = 0.1"


def test_a_node_follows_the_config_of_flowers_own_loop():
    grid = LocalGrid(load_apps()[1], simulated_nodes(2), TINY | {"local-steps": 1, "momentum": 0})
    start = {name: t for name, t in start_of().items() if not name.startswith("head@")}

    def step_at(rate):
        config = ConfigRecord({"lr": rate})
        result = FedAvg(fraction_evaluate=0).start(grid, ArrayRecord(start), 1, train_config=config)
        return (result.arrays.to_torch_state_dict()[WEIGHT] - start[WEIGHT]).norm()

    assert step_at(0.2) / step_at(0.1) == pytest.approx(2, rel=1e-3)
