import copy
import re
from dataclasses import dataclass

import pytest
import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import strategy as flowers
from own_models import Net, changed, descend, example, images, state_of
from torch import nn

import fade_flower as fade
from fade_flower import FadeError
from fade_flower.app.launch.local_grid import LocalGrid, simulated_nodes
from fade_flower.federation.settings.presets import PRESETS
from fade_flower.parts import Objective
from fade_flower.strategies import Fade

EXACT = {"bfloat16_attack": False, "device": "cpu", "batch_size": 12, "local_steps": 2}
SIZES = 8, 12, 4


def load_data(context):
    client = context.node_config.get("partition-id", 0)
    return images(SIZES[client], seed=client)


def grid_of(app=None, nodes=None):
    app = app or fade.client_app(Net, load_data)
    grid = LocalGrid(app, nodes or simulated_nodes(3), {})
    for context in grid.nodes.values():
        context.run_config = {"batch-size": "the app's own", "colour": "red"}
    return grid


def run(model, method, *, rounds=1, grid=None, start=None, recipe=None, **settings):
    layers = fade.cut(model, example())
    strategy = fade.strategy(method, layers, recipe or fade.Recipe(**EXACT), **settings)
    arrays = ArrayRecord(model.state_dict())
    return strategy.start(grid or grid_of(), arrays, num_rounds=rounds, **start or {})


def mean_by_hand(model, rate):
    states = []
    for client, size in enumerate(SIZES):
        descend(own := copy.deepcopy(model), *images(size, client).tensors, steps=2, rate=rate)
        states.append({name: size / 24 * tensor for name, tensor in own.state_dict().items()})
    return {name: sum(state[name] for state in states) for name in states[0]}


def assert_like(result, expected):
    found = result.arrays.to_torch_state_dict()
    for name in expected.keys() - {"norm.num_batches_tracked"}:
        torch.testing.assert_close(found[name], expected[name], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("method", ["fedavg", flowers.FedAvg()])
def test_a_round_is_the_weighted_mean_of_torchs_own_loops(method):
    model, start = Net(), {"train_config": ConfigRecord({"lr": 0.03, "mine": "kept"})}
    before = state_of(model)
    result = run(model, method, start=start, epsilon=0, gradient_clip=0)
    assert_like(result, mean_by_hand(model, 0.03))
    assert not changed(before, model.state_dict())


def test_under_flowers_plain_fedavg_it_is_the_same_mean():
    model, recipe = Net(), fade.Recipe(**EXACT, epsilon=0, gradient_clip=0)
    result = flowers.FedAvg(fraction_evaluate=0).start(
        grid_of(fade.client_app(Net, load_data, recipe=recipe)),
        ArrayRecord(model.state_dict()),
        num_rounds=1,
        train_config=ConfigRecord({"lr": 0.03}),
    )
    assert_like(result, mean_by_hand(model, 0.03))


def test_under_flowers_plain_fedavg_a_node_keeps_to_its_budget():
    strategy = flowers.FedAvg(fraction_evaluate=0, min_train_nodes=1, min_available_nodes=1)
    grid, arrays = grid_of(nodes=[{"memory-budget": "1kB"}]), ArrayRecord(Net().state_dict())
    [reply] = grid.send_and_receive(strategy.configure_train(1, arrays, ConfigRecord(), grid))
    assert "The least budget that works" in reply.error.reason


@pytest.mark.parametrize("method", sorted(PRESETS.keys() - {"fedprophet", "fedmkd"}))
def test_one_word_swaps_the_method_and_the_model_keeps_its_names(method):
    def make_model():
        return Net(nn.BatchNorm2d)

    def evaluate(number, arrays):
        seen.append(list(arrays))
        return MetricRecord({"round": number})

    model, seen, start = make_model(), [], {"evaluate_fn": evaluate}
    recipe = fade.Recipe(**EXACT, attack_steps=1)
    grid, budgets = grid_of(fade.client_app(make_model, load_data)), "34%:full, 66%:2-modules"
    result = run(model, method, rounds=2, grid=grid, start=start, recipe=recipe, budgets=budgets)
    assert seen == [list(model.state_dict())] * 3
    state = result.arrays.to_torch_state_dict()
    assert changed(state_of(model), state) == {"first", "norm", "inner", "last", "fc"}
    assert result.train_metrics_clientapp[2]["loss"] > 0
    model.load_state_dict(state)


def test_heads_and_momentum_last_from_round_to_round():
    class Watching(Fade):
        def conclude(self, server_round, tensors):
            states.append(dict(self.state))
            heads.append(tensors["head@inner.linear.weight"].clone())
            return {"mine": 7}

        def choose_module(self, server_round, client, modules):
            return modules[server_round - 1]

    states, heads = [], []
    result = run(Net(), Watching(), rounds=2, budgets="cuts=inner", server_momentum=0.5)
    assert heads[0].equal(heads[1])
    assert states[0]["velocity/first.weight"].equal(states[1]["velocity/first.weight"])
    assert result.train_metrics_clientapp[2]["mine"] == 7


def test_nodes_keep_to_their_own_budgets_and_need_no_number():
    def watch(message, context, call_next):
        reply = call_next(message, context)
        if message.metadata.message_type == "train":
            assert dict(message.content["config"]) == {"mine": 1, "server-round": 1}
            jobs.append(message.content["fade"]["json"])
        return reply

    model, jobs = Net(), []
    model.inner.requires_grad_(False)
    layers = fade.cut(model, example())
    size = int(0.8 * fade.plan(layers, recipe=fade.Recipe(**EXACT)).memory_bytes)

    def make_model():
        own = Net()
        own.inner.requires_grad_(False)
        return own

    nodes = [{"memory-budget": f"{size}B", "site": "north"}, {"site": "south"}]
    grid = grid_of(fade.client_app(make_model, load_data, mods=[watch]), nodes)
    start = {"train_config": ConfigRecord({"mine": 1})}
    result = run(model, "fade-auto", grid=grid, start=start)
    assert sorted('"budget":"full"' in job for job in jobs) == [False, True]
    state = result.arrays.to_torch_state_dict()
    assert changed(state_of(model), state) == {"first", "norm", "last", "fc"}


def test_an_apps_own_evaluation_gets_the_model():
    app = fade.client_app(Net, load_data)

    @app.evaluate()
    def evaluate(message, context):
        Net().load_state_dict(message.content["arrays"].to_torch_state_dict())
        metrics = {"number": context.node_config["partition-id"], "num-examples": 1}
        return Message(RecordDict({"metrics": MetricRecord(metrics)}), reply_to=message)

    result = run(Net(), "fade", grid=grid_of(app), budgets="2-modules", fraction_evaluate=1)
    assert result.evaluate_metrics_clientapp[1]["number"] == pytest.approx(1)


@dataclass
class Constant(Objective):
    value: float

    def loss(self, model, inputs, labels):
        return 0 * model(inputs).sum() + self.value


def test_an_objective_that_is_a_dataclass_reaches_the_nodes():
    result = run(Net(), "fedavg", recipe=fade.Recipe(**EXACT, objective=Constant(2.5)))
    assert result.train_metrics_clientapp[1]["loss"] == 2.5


@pytest.mark.parametrize(
    ("method", "settings", "words"),
    [
        ("fade-atuo", {}, "Did you mean 'fade-auto'"),
        ("fade", {"clients_per_rond": 2}, "Did you mean 'clients-per-round'"),
        ("fade", {"dp_epsilon": 8}, "privacy needs a run folder"),
        ("fade", {"secure_aggregation": True}, "privacy needs a run folder"),
        ("fade", {"keep": "best"}, "evaluate_fn"),
        ("fedprophet", {}, "only a run has"),
        (Fade, {}, "an instance"),
        ("fade", {"grid": lambda: grid_of(ClientApp())}, "fade_flower.client_app makes"),
        ("fade", {"grid": lambda: grid_of(nodes=[{"least-group": 3}])}, "only a device of"),
    ],
)
def test_what_cannot_work_here_is_refused_with_a_reason(method, settings, words):
    with pytest.raises(FadeError, match=words):
        run(Net(), method, **{k: v() if callable(v) else v for k, v in settings.items()})


def test_other_tensors_than_the_models_are_refused():
    strategy = fade.strategy("fade", fade.cut(Net(), example()))
    with pytest.raises(FadeError, match=r"initial_arrays: it lacks norm\.bias"):
        strategy.start(grid_of(), ArrayRecord(Net(nn.Identity).state_dict()))
    with pytest.raises(FadeError, match=r"start fade_flower.strategy\(Fade\(\)"):
        Fade().start(grid_of(), ArrayRecord(Net().state_dict()))


def test_an_object_keeps_its_arguments_under_flowers_plain_fedavg():
    app = fade.client_app(Net, load_data, recipe=fade.Recipe(**EXACT, objective=Constant(2.5)))
    arrays = ArrayRecord(Net().state_dict())
    result = flowers.FedAvg(fraction_evaluate=0).start(grid_of(app), arrays, num_rounds=1)
    assert result.train_metrics_clientapp[1]["loss"] == pytest.approx(2.5)


def test_late_nodes_join_the_cohort_and_one_that_cannot_train_is_left_out(caplog):
    def note(message, context, call_next):
        if message.metadata.message_type == "train":
            rounds.append(message.content["config"]["server-round"])
        return call_next(message, context)

    model, rounds = Net(), []
    app = fade.client_app(lambda: model, lambda context: images(), mods=[note])
    grid = grid_of(app, [{"memory_budget": "1kB"}, {"partition-id": 10**10}, {}, {}])
    late = dict(grid.nodes.popitem() for _ in range(2))
    start = {"evaluate_fn": lambda number, arrays: grid.nodes.update(late) if number else None}
    run(model, "scaffold", rounds=2, grid=grid, start=start)
    assert rounds == [1, 2, 2, 2]
    assert "with 1 of 1 nodes" in caplog.text
    assert re.search(r"1 more left out: budgets: .* the tensors of scaffold", caplog.text)
    assert not model.fc.weight.is_meta


def test_a_reply_that_cannot_be_read_costs_only_its_node():
    grid = grid_of()
    pull, broken = grid.pull_messages, next(iter(grid.nodes))

    def pull_messages(ids):
        replies = pull(ids)
        if any(
            (r.metadata.src_node_id, r.metadata.message_type) == (broken, "train") for r in replies
        ):
            raise ValueError("malformed")
        return replies

    grid.pull_messages, size = pull_messages, sum(t.nbytes for t in Net().state_dict().values())
    assert run(Net(), "fedavg", grid=grid).train_metrics_clientapp[1]["bytes_up"] == 2 * size


def test_a_random_tensor_that_would_not_travel_is_refused():
    def make_model():
        (model := Net()).mask = torch.rand(3)
        return model

    with pytest.raises(FadeError, match="mask is random"):
        run(make_model(), "fedavg", grid=grid_of(fade.client_app(make_model, load_data)))


def test_an_error_in_load_data_is_named_with_its_line():
    app = fade.client_app(Net, lambda context: context.run_config["missing"])
    with pytest.raises(FadeError, match=r"load_data fails: KeyError: 'missing' \(line \d+\)"):
        run(Net(), "fedavg", grid=grid_of(app))
