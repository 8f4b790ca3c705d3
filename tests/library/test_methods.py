import copy
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from flwr.app import ArrayRecord
from flwr.serverapp.strategy import FedAvg as FlowersFedAvg
from helpers import ROOT, checkpoint, metrics, start_of, tiny, train, weights
from own_models import Net, example, images
from safetensors.torch import load_file
from torch import nn

import fade_flower as fade
from fade_flower import FadeError
from fade_flower.app.launch.local_grid import LocalGrid, simulated_nodes
from fade_flower.app.run_model.experiment import RunExperiment
from fade_flower.parts import Method, Objective, Optimizer
from fade_flower.strategies import FedAvg

PLAIN_SGD = {"epsilon": 0, "momentum": 0, "weight_decay": 0, "gradient_clip": 0, "batch_size": 12}
PLAIN_SGD |= {"learning_rate": 0.1, "bfloat16_attack": False, "device": "cpu"}
PLAIN_SGD |= {"learning_rate_schedule": "constant"}
CONTROL = "server@shared/control/"


def make_model():
    return Net(nn.Identity)


def gradients(model, state, pixels, labels):
    def loss(state):
        return F.cross_entropy(torch.func.functional_call(model, state, pixels), labels)

    return torch.func.grad(loss)(state)


def test_scaffold_is_algorithm_1_of_its_paper_with_option_2():
    cohorts, sizes = {1: [0, 1], 2: [1, 2], 3: [0, 2]}, (8, 12, 4)

    class Scripted(FedAvg):
        def cohort(self, server_round):
            return cohorts[server_round]

    def load_data(context):
        return images(sizes[client := context.node_config["partition-id"]], client)

    model, recipe = make_model(), fade.Recipe(**PLAIN_SGD, local_steps=3, objective="scaffold")
    strategy = fade.strategy(Scripted(), fade.cut(model, example()), recipe, max_samples=12)
    grid = LocalGrid(fade.client_app(make_model, load_data), simulated_nodes(3), {})
    result = strategy.start(grid, ArrayRecord(model.state_dict()), num_rounds=3)

    x = dict(model.state_dict())
    c, *own = ({name: 0 * tensor for name, tensor in x.items()} for _ in range(4))
    for cohort in cohorts.values():
        ends, before = {}, copy.deepcopy(own)
        for i in cohort:
            y = x
            for _ in range(3):
                g = gradients(model, y, *images(sizes[i], i).tensors)
                y = {n: y[n] - 0.1 * (g[n] - own[i][n] + c[n]) for n in x}
            ends[i], own[i] = y, {n: own[i][n] - c[n] + (x[n] - y[n]) / 0.3 for n in x}
        total = sum(sizes[i] for i in cohort)
        x = {n: sum(sizes[i] / total * ends[i][n] for i in cohort) for n in x}
        c = {n: c[n] + sum(own[i][n] - before[i][n] for i in cohort) / 3 for n in x}
    torch.testing.assert_close(dict(result.arrays.to_torch_state_dict()), x, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("budget", ["full", "cuts=inner"])
def test_awp_steps_by_the_gradient_at_the_perturbed_weights(budget):
    model, dataset = make_model(), images()
    w = copy.deepcopy(dict(model.state_dict()))
    layers = fade.cut(model, example())
    recipe = fade.Recipe(
        **PLAIN_SGD, local_steps=1, objective="awp", objective_options={"gamma": 0.2}
    )
    fade.train(layers, dataset, fade.plan(layers, budget, recipe))

    names = [name for name in w if budget == "full" or name.startswith(("first", "inner"))]
    g = gradients(model, w, *dataset.tensors)
    up = {n: w[n] + 0.2 * w[n].norm() * g[n] / g[n].norm() for n in names if w[n].ndim > 1}
    g = gradients(model, w | up, *dataset.tensors)
    expected = w | {name: w[name] - 0.1 * g[name] for name in names}
    torch.testing.assert_close(dict(model.state_dict()), expected, rtol=1e-4, atol=1e-6)


def test_awps_first_pass_leaves_batch_norm_alone_and_is_counted():
    def after(**objective):
        layers = fade.cut(own := copy.deepcopy(model), example())
        plan = fade.plan(layers, recipe=fade.Recipe(**PLAIN_SGD, local_steps=1, **objective))
        fade.train(layers, images(), plan)
        return own.norm.running_mean, plan

    model = Net()
    (plain, usual), (awp, plan) = after(), after(objective="awp", objective_options={"gamma": 0})
    torch.testing.assert_close(awp, plain)
    assert plan.memory_bytes >= usual.memory_bytes + sum(p.nbytes for p in model.parameters())
    flops = [
        each._costs.flops(each.job(1).module, each.job(1).memory_plan) for each in (usual, plan)
    ]
    assert flops[1] == pytest.approx(2 * flops[0], rel=0.01)


def test_a_methods_tensors_last_between_the_librarys_rounds():
    class Counting(Method):
        shared, kept = ("total",), ("rounds",)

        def end(self, client):
            for name in client.weights:
                client.kept["rounds"][name] += 1
                client.shared["total"][name] += client.kept["rounds"][name]

        def combine(self, kind, old, mean, share):
            return 10 * mean

    layers = fade.cut(make_model(), example())
    plan = fade.plan(layers, recipe=fade.Recipe(**PLAIN_SGD, local_steps=1, objective=Counting()))
    for _ in range(2):
        fade.train(layers, images(), plan)
    assert layers.state["kept@rounds/fc.bias"].tolist() == [2] * 4
    assert layers.state["server@shared/total/fc.bias"].tolist() == [120] * 4


def test_an_optimiser_of_ones_own_takes_the_steps_and_its_state_is_counted():
    class Signs(Optimizer):
        def new_state(self, weights):
            return [torch.zeros_like(weights), torch.zeros_like(weights)]

        def move(self, weights, gradient, state, rate):
            weights -= rate * state[0].add_(gradient).sign()

    model, dataset = make_model(), images()
    w, layers = copy.deepcopy(dict(model.state_dict())), fade.cut(model, example())
    usual = fade.plan(layers, recipe=fade.Recipe(**PLAIN_SGD))
    plan = fade.plan(layers, recipe=fade.Recipe(**PLAIN_SGD, local_steps=1, optimizer=Signs()))
    fade.train(layers, dataset, plan)
    bias = w["fc.bias"] - 0.1 * gradients(model, w, *dataset.tensors)["fc.bias"].sign()
    torch.testing.assert_close(model.fc.bias.data, bias)
    assert plan.memory_bytes >= usual.memory_bytes + 2 * sum(each.nbytes for each in w.values())


SCAFFOLD = {"objective": "scaffold", "num-clients": 4, "clients-per-round": 3, "attack-steps": 1}
SCAFFOLD |= {"schedule-rounds": 2, "test-samples": 1, "evaluate-samples": 1}


@pytest.mark.parametrize(
    "more",
    [
        {},
        {"compression": "int8"},
        {"strategy": "fedepth"},
        {"strategy": "sfat", "norm-sharing": "local"},
    ],
    ids=["modules", "int8", "in turn", "weighed, with own norms"],
)
def test_on_modules_the_servers_control_is_the_mean_of_the_clients_and_resumes(more):
    run = train("whole", SCAFFOLD | more)
    train("parts", SCAFFOLD | more | {"num-server-rounds": 1})
    assert checkpoint(train("parts", SCAFFOLD | more | {"resume": True}, nodes=1)) == checkpoint(
        run
    )

    own = [load_file(max(folder.iterdir())) for folder in run.glob("clients/[0-9]")]
    controls = {n.removeprefix(CONTROL): t for n, t in weights(run).items() if CONTROL in n}
    assert any(name.startswith("head@") for name in controls)
    for name, control in controls.items():
        mean = sum(each.get(f"kept@control/{name}", 0) for each in own) / 4
        assert (control - mean).norm() <= (
            0.03 if "compression" in more else 1e-4
        ) * mean.norm() + 1e-7
    assert not any("control" in name for name in fade.load_model(run).state_dict())


def test_traffic_and_memory_count_the_controls():
    one = {"num-server-rounds": 1, "strategy": "fedavg"}
    [plain] = metrics(train("plain", SCAFFOLD | one | {"objective": "adversarial"}))
    [line] = metrics(train("scaffold", SCAFFOLD | one))
    size = 4 * sum(each.parameters for each in RunExperiment(tiny()).architecture.layers)
    assert (
        line["bytes_up"] - plain["bytes_up"] == line["bytes_down"] - plain["bytes_down"] == 3 * size
    )
    assert line["memory_bytes"][0] >= plain["memory_bytes"][0] + 3 * size


def test_a_device_cannot_poison_the_shared_tensors(log):
    Path("mine.py").write_text("""
from fade_flower.parts import Method

class Wild(Method):
    shared, calls = ("control",), []

    def end(self, client):
        self.calls.append(None)
        client.shared["control"]["fc2.linear.bias"] += 1e9 if len(self.calls) == 1 else 1
""")
    changes = {"objective": "mine:Wild", "strategy": "fedavg", "num-server-rounds": 1}
    nodes = [{"partition-id": client} for client in range(4)]
    run = train("run", SCAFFOLD | changes | {"clients-per-round": 4}, nodes=nodes)
    assert weights(run)[f"{CONTROL}fc2.linear.bias"].tolist() == pytest.approx([1] * 10)
    assert "values of control@fc2" in log.text


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"dp-epsilon": 8, "norm": "group"}, "past the noise"),
        ({"secure-aggregation": True}, "does not hide"),
        ({"strategy": "heterofl"}, "trains slices"),
        ({"strategy": "flwr.serverapp.strategy:FedAvg"}, "does not combine"),
        ({"strategy": "scaffold", "objective": "trades"}, "all that sets it apart"),
    ],
)
def test_what_a_method_would_defeat_is_refused(changes, words):
    with pytest.raises(FadeError, match=words):
        train("run", SCAFFOLD | changes)


def one_round(**members):
    model, method = make_model(), type("Mine", (members.pop("base", Method),), members)()
    layers, before = fade.cut(model, example()), model.fc.bias.clone()
    recipe = fade.Recipe(**PLAIN_SGD, local_steps=1, objective=method)
    fade.train(layers, images(), fade.plan(layers, recipe=recipe))
    return model.fc.bias - before, method


def test_a_hook_may_name_a_weight_and_return_a_gradient_and_its_object_is_a_copy():
    moved, method = one_round(
        begin=lambda self, client: setattr(self, "ones", 1 + 0 * client.weights["fc.bias"]),
        on_gradient=lambda self, client, name, gradient: self.ones if name == "fc.bias" else None,
    )
    assert moved.tolist() == pytest.approx([-0.1] * 4)
    assert not vars(method)


@pytest.mark.parametrize(
    ("members", "words"),
    [
        ({"on_gradients": lambda *given: None}, "Did you mean 'on_gradient'"),
        ({"base": Objective, "loss": Method.loss, "on_gradient": print}, "make it a parts.Method"),
        ({"end": lambda self, client: client.weights.update({"fc.bias": 0})}, "with copy_"),
        ({"end": lambda self, client: client.kept.update(h={})}, "list 'h' in its `kept`"),
        ({"end": lambda self, client: client.lr}, r"end fails: AttributeError: .*\(line \d+\)"),
        ({"shared": "control"}, "write shared and kept like"),
    ],
)
def test_a_mistake_in_a_method_is_not_passed_over(members, words):
    with pytest.raises(FadeError, match=words):
        one_round(**members)


class Aliasing(Method):
    shared = ("weights",)

    def end(self, client):
        client.shared["weights"] = dict(client.weights)


class Rounds(Method):
    kept = ("rounds",)

    def loss(self, model, inputs, labels):
        return 0 * model(inputs).sum() + self.rounds

    def begin(self, client):
        self.rounds = client.kept["rounds"]["fc.bias"].add_(1).mean()


def in_an_app(method, objective, nodes, rounds, **settings):
    model, recipe = make_model(), fade.Recipe(**PLAIN_SGD, local_steps=1)
    recipe = fade.Recipe(**recipe.given, objective=objective)
    strategy = fade.strategy(method, fade.cut(model, example()), recipe, **settings)
    grid = LocalGrid(
        fade.client_app(make_model, lambda context: images()), simulated_nodes(nodes), {}
    )
    return strategy.start(grid, ArrayRecord(model.state_dict()), num_rounds=rounds)


def test_a_shared_tensor_may_be_the_weight_itself(monkeypatch):
    monkeypatch.setitem(sys.modules, __name__, SimpleNamespace(Aliasing=Aliasing))
    states = []
    for objective in ("adversarial", Aliasing()):
        torch.manual_seed(0)
        result = in_an_app("fedavg", objective, 1, 1, compression="float16")
        states.append(result.arrays.to_torch_state_dict())
    torch.testing.assert_close(*states)


def test_under_flowers_strategies_a_client_keeps_its_state_over_rounds_without_it(monkeypatch):
    monkeypatch.setitem(sys.modules, __name__, SimpleNamespace(Rounds=Rounds))
    flowers = FlowersFedAvg(min_train_nodes=1, min_available_nodes=1)
    results = (in_an_app(each, Rounds(), 3, 6, clients_per_round=1) for each in ("fedavg", flowers))
    ours, theirs = ([line["loss"] for line in r.train_metrics_clientapp.values()] for r in results)
    assert ours == theirs == [1, 1, 2, 2, 3, 4]


def test_the_manuals_method_and_optimiser_train_in_a_run():
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/parts.md").read_text(), re.DOTALL)
    Path("mine.py").write_text("\n".join(blocks))
    changes = {"objective": "mine:Steered", "optimizer": "mine:Lion", "strategy": "fedavg"}
    changes |= {"num-server-rounds": 1, "local-steps": 1, "clients-per-round": 1}
    changes |= {"learning-rate-schedule": "constant"}
    end, start = weights(train("run", SCAFFOLD | changes)), start_of()
    moved = (end["fc2.linear.bias"] - start["fc2.linear.bias"]).abs()
    assert moved.tolist() == pytest.approx([0.001] * 10, rel=1e-3)
    assert end["server@shared/direction/fc2.linear.bias"].any()
