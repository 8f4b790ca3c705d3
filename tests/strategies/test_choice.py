"""Every config in `strategies/`, and the combinations that are refused."""

import tomllib
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    ANY_STRATEGY,
    ROOT,
    TINY,
    all_in,
    checkpoint,
    metrics,
    random_images,
    summary,
    tiny,
    train,
)

import fade_flower
from fade_flower import FadeError
from fade_flower.app.run_model.experiment import RunExperiment
from fade_flower.app.runs.folder import RunFolder
from fade_flower.app.serving.preparing import prepared
from fade_flower.federation.strategies.choice import SHIPPED

CONFIGS = {p.stem: tomllib.loads(p.read_text()) for p in sorted(ROOT.glob("strategies/*.toml"))}
MIXES = {
    "fade with all parts": {
        "aggregation": "fednova",
        "norm-sharing": "local",
        "server-momentum": 0.5,
        "proximal-mu": 0.1,
        "attack-steps-decay": 0.5,
        "local-steps": "1..3",
    },
    "FedAdam": {"strategy": "flwr.serverapp.strategy:FedAdam", "strategy-options": "eta = 0.01"},
    "FedAvgM": {
        "strategy": "flwr.serverapp.strategy:FedAvgM",
        "strategy-options": "server_momentum = 0.5",
    },
}
SHORT = {"num-clients": 4, "clients-per-round": 3, "num-server-rounds": 3, "attack-steps": 1}
SHORT |= {"budgets": "50%:full, 50%:2-modules", "test-samples": 2, "evaluate-samples": 1}
OWN_NEEDS = {
    "fade-plus": {"batch-size": 32},  # Below that, 2-modules leaves no room for the prefix.
    "fedepth": {"batch-size": 32},
    "fedprophet": {"strategy-options": "validation_samples = 8"},
    "fedmkd": {"dataset": "folder", "data-dir": "few.npz", "batch-size": 16, "local-steps": 2},
}


class Killed(BaseException):
    pass


def test_each_strategy_has_a_config_of_its_name():
    named = {n: c["strategy"] for n, c in CONFIGS.items() if "strategy" in c and n != "example"}
    assert named == {name: name for name in SHIPPED}


@pytest.mark.slow
@pytest.mark.parametrize("name", [*CONFIGS, *MIXES])
def test_a_round_that_is_lost_and_run_again_leaves_no_trace(monkeypatch, name):
    monkeypatch.syspath_prepend(ROOT)
    np.savez("few", x=random_images(80, (28, 28, 1)), y=np.arange(80) % 3)
    given = (CONFIGS | MIXES)[name] | SHORT | OWN_NEEDS.get(name, {})
    save_round = RunFolder.save_round

    def die_in_the_last(self, line, *tensors):
        if line["round"] == 3:
            raise Killed
        save_round(self, line, *tensors)

    with monkeypatch.context() as patch:
        patch.setattr(RunFolder, "save_round", die_in_the_last)
        with pytest.raises(Killed):
            train("a", given)
    resumed, unbroken = train("a", {"resume": True}, base={}, nodes=3), train("b", given, nodes=1)
    assert checkpoint(resumed) == checkpoint(unbroken)
    assert metrics(resumed) == metrics(unbroken)
    assert summary(resumed) == summary(unbroken)


@pytest.mark.slow
def test_strategies_share_their_cohorts(script):
    script(lambda call, name, tensor: tensor)
    names = ("fade", "feddynat-partial", "heterofl", "flwr.serverapp.strategy:FedAvg")
    runs = [train(f"{n}", {"strategy": name}) for n, name in enumerate(names)]
    first, *others = [[line["clients"] for line in metrics(run)] for run in runs]
    assert first[0] != first[1]
    assert others == [first] * 3


def test_the_example_covers_each_layer_in_turn(script):
    script(lambda call, name, tensor: tensor)
    given = ANY_STRATEGY | all_in(2, budgets="cuts=conv2+conv4", num_server_rounds=3)
    run = fade_flower.run("example", given, strategy_options="luck = 0", runtime="local")
    assert [line["module_starts"] for line in metrics(run)] == [[0, 2], [4, 0], [2, 4]]


def test_state_may_begin_in_prepare(script):
    script(lambda call, name, tensor: tensor)
    Path("mine.py").write_text(
        "import torch\n"
        "from fade_flower.strategies import Fade\n"
        "class Counting(Fade):\n"
        "    def prepare(self, experiment):\n"
        "        super().prepare(experiment)\n"
        "        self.state['count'] = torch.tensor([10])\n"
        "    def conclude(self, server_round, tensors):\n"
        "        self.state['count'] += 1\n"
        "        return {'count': int(self.state['count'])}\n"
    )
    train("a", {"strategy": "mine:Counting"})
    run = train("a", {"resume": True, "num-server-rounds": 3}, base={})
    assert [line["count"] for line in metrics(run)] == [11, 12, 13]


def test_the_docs_show_the_example_as_it_is():
    source = (ROOT / "strategies/example.py").read_text()
    assert source[source.index("@dataclass") :] in (ROOT / "docs/strategies.md").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"strategy": "fedbn", "norm": "group"}, "is about BatchNorm"),
        ({"strategy": "fedbn", "norm-sharing": "mean"}, "fedbn does not work with 'mean'"),
        ({"strategy": "fade", "norm-sharing": "dual"}, "fade does not work with 'dual'"),
        ({"strategy": "fedprox", "proximal-mu": 0}, "fedprox is fedavg"),
        ({"strategy": "fednova", "aggregation": "median"}, "all that sets it apart"),
        ({"strategy": "fedrbn", "epsilon": 0}, "no robustness to pass on"),
        ({"strategy": "fedrbn", "budgets": "2-modules"}, "no adversarial statistics to borrow"),
        ({"strategy": "feddynat-drop", "budgets": "2-modules"}, "nobody would train"),
        ({"strategy": "heterofl", "aggregation": "median"}, "clients of its own"),
        ({"strategy": "heterofl", "norm": "group"}, "channels cannot be taken apart"),
        ({"strategy": "fedprophet", "num-server-rounds": 1}, "one for each module"),
        ({"strategy": "fedprophet", "strategy-options": "alpha = 0"}, "strategy-options: alpha"),
        ({"strategy": "fedprophet", "strategy-options": "patiense = 7"}, "mean 'patience'"),
        ({"strategy-options": "eta = 1"}, "fade takes none"),
        ({"strategy": "collections:Counter"}, "is no subclass"),
        ({"strategy": "flwr.serverapp.strategy:Krum", "aggregation": "median"}, "updates itself"),
        ({"aggregation": "median", "clients-per-round": 2}, "needs 3 or more"),
        ({"local-epochs": 1, "local-steps": "1..3"}, "would have no effect"),
        ({"proximal-mu": 20}, "overshoots"),
    ],
)
def test_what_makes_no_sense_is_refused_with_the_reason(changes, said):
    with pytest.raises(FadeError, match=said):
        fade_flower.run(TINY | changes, runtime="local")
    assert list(Path().iterdir()) == []


def own_strategy(base, body):
    source = f"from fade_flower.strategies import {base}\nclass Mine({base}):\n{body}"
    Path("mine.py").write_text(source)
    return prepared(RunExperiment(tiny({"strategy": "mine:Mine"})))


@pytest.mark.parametrize(
    ("base", "method", "said"),
    [
        ("Fade", "choose_modules", "Did you mean 'choose_module'"),
        ("FedAvg", "conclued", "Did you mean 'conclude'"),
        ("FedAvg", "choose_module", "Only a subclass of Fade"),
    ],
)
def test_a_hook_that_nothing_would_call_is_refused(base, method, said):
    with pytest.raises(FadeError, match=f"Mine.{method}. {said}"):
        own_strategy(base, f"    def {method}(self, *given): pass")


def test_a_helper_may_be_named_like_a_hook():
    body = "    def cohorts(self): return [3]\n    def candidates(self): return self.cohorts()"
    assert own_strategy("Fade", body).candidates() == [3]


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        (
            {"strategy": "feddynat-drop", "aggregation": "median", "num-clients": 8},
            "only 2 of the clients .* is the mean",
        ),
        (
            {
                "strategy": "flwr.serverapp.strategy:Bulyan",
                "strategy-options": "num_malicious_nodes = 1",
            },
            "Bulyan needs 7 updates .* not 4",
        ),
    ],
)
def test_a_robust_rule_with_too_few_clients_is_refused_before_training(changes, said):
    with pytest.raises(FadeError, match=said):
        prepared(RunExperiment(tiny(changes)))


def test_a_median_of_two_and_a_layer_that_nobody_trained_are_pointed_out(script, log):
    script(lambda call, name, tensor: tensor)
    Path("mine.py").write_text(
        "from fade_flower.strategies import Fade\n"
        "class Mine(Fade):\n"
        "    def choose_module(self, server_round, client, modules): return modules[client // 2]"
    )
    given = all_in(4, strategy="mine:Mine", aggregation="median", budgets="cuts=conv1+conv5")
    [warning] = [each for each in summary(train("a", given))["warnings"] if "No client" in each]
    assert "the layers fc1, fc2 in any round" in warning
    assert warning in log.text
    assert log.text.count("only 2 of the clients trained layer conv1") == 1
