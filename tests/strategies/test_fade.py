import copy
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from flwr.app import ArrayRecord, ConfigRecord
from flwr.serverapp.strategy import FedAvg, Strategy
from helpers import CPU, TINY, checkpoint, metrics, random_images, tiny, train, weights

from fade_flower.app.launch.app_folder import load_apps
from fade_flower.app.launch.local_grid import LocalGrid, simulated_nodes
from fade_flower.app.run_model.experiment import RunExperiment
from fade_flower.core.data.batches import batches
from fade_flower.core.hardware import threads_limited_to
from fade_flower.core.models.architecture import Span, names_of
from fade_flower.core.seeds import rng
from fade_flower.core.training.local import Trained, Trainer
from fade_flower.core.training.memory_plan import PLAIN
from fade_flower.federation.server.roster import Roster
from fade_flower.federation.wire.arrays import decode, encode
from fade_flower.federation.wire.messages import TrainRequest, read_header, read_tensors
from fade_flower.strategies import Fade


def federation(changes, nodes=2):
    grid = LocalGrid(load_apps()[1], simulated_nodes(nodes), TINY | changes)
    experiment = RunExperiment(tiny(changes))
    return experiment, Roster(grid, experiment.settings), grid


def connected(strategy, experiment, roster):
    strategy.prepare(experiment)
    roster.gather()
    strategy.connect(roster)
    return strategy


@pytest.mark.parametrize("nodes", [1, 2, 4])
def test_mixed_partitions_average_layer_by_layer(monkeypatch, nodes):
    # client: module, samples, and the value that it leaves in every tensor
    work = {
        0: (Span(0, 2), 10, 1),
        1: (Span(1, 2), 30, 5),
        2: (Span(0, 4), 40, 3),
        3: (Span(5, 7), 7, 9),
    }
    expected = {
        "conv1": (10 * 1 + 40 * 3) / 50,
        "conv2": (10 * 1 + 30 * 5 + 40 * 3) / 80,
        "head@conv2": (10 * 1 + 30 * 5) / 40,
        **dict.fromkeys(["conv3", "conv4", "head@conv4"], 3),
        **dict.fromkeys(["fc1", "fc2"], 9),
    }

    def fill(self, job, shard, tensors, stop):
        _, samples, value = work[job.client]
        names = names_of(job.trained_parts(self.architecture))
        return Trained(
            {name: torch.full_like(tensors[name], value) for name in names}, samples, value
        )

    class Fixed(Fade):
        def assign(self, server_round, client):
            plan = self.experiment.plans[client]
            return self.experiment.job(server_round, client, plan, work[client][0])

    monkeypatch.setattr(Trainer, "train", fill)
    budgets = "25%:cuts=conv2, 25%:cuts=conv1+conv2, 25%:cuts=conv4, 25%:cuts=conv5"
    experiment, roster, grid = federation({"num-clients": 4, "budgets": budgets}, nodes)
    start = experiment.start_tensors()
    result = connected(Fixed(), experiment, roster).start(
        grid, ArrayRecord(encode(start)), num_rounds=1
    )

    for name, tensor in decode(result.arrays).items():
        value = expected.get(name.partition(".")[0])
        if value is not None and not tensor.is_floating_point():
            value = round(value)
        wanted = start[name] if value is None else torch.full_like(start[name], value)
        torch.testing.assert_close(tensor, wanted, rtol=0, atol=0, msg=name)
    line = result.train_metrics_clientapp[1]
    assert line["layer_clients"] == [2, 3, 1, 1, 0, 1, 1]
    assert line["loss"] == pytest.approx((10 + 150 + 120 + 63) / 87)


@pytest.mark.parametrize("fast", [False, True])
def test_one_module_is_plain_federated_adversarial_training(float64, fast):
    changes = {"budgets": "full", "split": "dirichlet", "fast-path": fast, "learning-rate": 0.01}
    changes |= {"epsilon-ramp": 0, "learning-rate-decay": 0, "attack-step-size": 0.1}
    # Grey noise: on a black background max-pooling has ties, which kernels break differently.
    np.savez("a.npz", x=64 + random_images(400, (28, 28)) // 2, y=np.arange(400) % 10)
    changes |= {"dataset": "folder", "data-dir": "a.npz", "epsilon": 0.15}
    run, experiment = train("a", changes), RunExperiment(tiny(changes))
    model = experiment.architecture.build()
    model.load_state_dict(experiment.start_tensors(), strict=False)

    for line in metrics(run):
        states, sizes = [], []
        for client in line["clients"]:
            local, shard = copy.deepcopy(model), experiment.data.shard(client)
            sgd = torch.optim.SGD(local.parameters(), 0.01, momentum=0.9, weight_decay=1e-4)
            drawn = batches(
                shard, 8, rng(0, "batches", line["round"], client), augment=False, device=CPU
            )
            for x, y, seed, _ in islice(drawn, 2):
                noise = torch.rand(x.shape, generator=torch.Generator().manual_seed(seed))
                point = (x + 0.3 * (noise - 0.5)).clamp(0, 1)
                for _ in range(2):
                    loss = F.cross_entropy(local.eval()(point.requires_grad_()), y)
                    point = point.detach() + 0.1 * torch.autograd.grad(loss, point)[0].sign()
                    point = point.clamp(x - 0.15, x + 0.15).clamp(0, 1)
                sgd.zero_grad()
                F.cross_entropy(local.train()(point), y).backward()
                sgd.step()
            states.append(local.state_dict())
            sizes.append(len(shard))
        model.load_state_dict(
            {
                name: sum(n * s[name].double() for n, s in zip(sizes, states, strict=True))
                / sum(sizes)
                for name in states[0]
            }
        )

    ours = {name: weights(run)[name] for name in model.state_dict()}
    torch.testing.assert_close(ours, dict(model.state_dict()), rtol=1e-6, atol=1e-8)


@pytest.mark.slow
def test_nodes_and_the_order_of_replies_change_nothing(monkeypatch, two_workers):
    one = train("one", {"clients-per-round": 8}, nodes=1)
    pull = LocalGrid.pull_messages
    monkeypatch.setattr(LocalGrid, "pull_messages", lambda self, ids: pull(self, ids)[::-1])
    four = train("four", {"clients-per-round": 8}, nodes=4)
    assert metrics(one) == metrics(four)
    assert checkpoint(one) == checkpoint(four)
    assert metrics(train("other", {"clients-per-round": 8, "seed": 1})) != metrics(one)


def test_modules_are_drawn_evenly_from_the_clients_own_partition():
    experiment, roster, _ = federation({})
    strategy = connected(Fade(), experiment, roster)
    assert isinstance(strategy, Strategy)
    for client in range(12):
        modules = experiment.plan_of(client).modules
        drawn = Counter(strategy.assign(number, client).module for number in range(1, 301))
        assert set(drawn) == set(modules)
        assert max(abs(count / 300 - 1 / len(modules)) for count in drawn.values()) < 0.1


def test_a_client_receives_what_it_needs_and_uploads_what_it_trained():
    seen = {}

    def owners(message, group):
        return {name.partition(".")[0] for name in read_tensors(message.content, group)}

    def spy(app, message, context):
        if message.metadata.message_type != "train":
            return app(message, context)
        [job] = read_header(message.content, TrainRequest).jobs
        sent = owners(message, "prefix"), owners(message, "arrays")
        reply = app(message, context)
        seen[job.module] = *sent, owners(reply, "arrays")
        return reply

    devices = [{"partition-id": client} for client in range(12)]
    train("a", {"budgets": "cuts=conv2+conv3", "num-server-rounds": 3}, nodes=devices, through=spy)
    first, last = {"conv1", "conv2", "head@conv2"}, {"conv4", "conv5", "fc1", "fc2"}
    assert seen == {
        Span(0, 2): (set(), first, first),
        Span(2, 3): ({"conv1", "conv2"}, {"conv3", "head@conv3"}, {"conv3", "head@conv3"}),
        Span(3, 7): ({"conv1", "conv2", "conv3"}, last, last),
    }


def test_flowers_own_fedavg_drives_the_same_client_app():
    changes = {"num-clients": 2, "clients-per-round": 2, "budgets": "full", "recipe": "textbook"}
    experiment, _, grid = federation(changes)
    start = experiment.start_tensors()
    backbone = ArrayRecord(encode({n: start[n] for n in names_of(experiment.architecture.layers)}))
    with threads_limited_to(1):  # As our simulated clients have, so that both round alike.
        theirs = decode(FedAvg(fraction_evaluate=0).start(grid, backbone, num_rounds=1).arrays)
    ours = weights(train("a", changes | {"num-server-rounds": 1, "schedule-rounds": 2}))
    trainable = [name for name in theirs if not name.endswith("num_batches_tracked")]
    torch.testing.assert_close([theirs[n] for n in trainable], [ours[n] for n in trainable])


def test_under_flowers_own_fedavg_a_node_keeps_to_its_budget_or_refuses(monkeypatch):
    jobs, fit, settings = [], Trainer.fit, TINY | {"budgets": "full"}
    monkeypatch.setattr(Trainer, "fit", lambda s, job, *a: jobs.append(job) or fit(s, job, *a))
    experiment = RunExperiment(tiny(settings))
    costs, start = experiment.costs, experiment.start_tensors()
    arrays = ArrayRecord(encode({n: start[n] for n in names_of(experiment.architecture.layers)}))
    plain = costs.memory(costs.whole, PLAIN)

    def reply(budget):
        node = {"partition-id": 0, "memory-budget": f"{budget}B"}
        grid = LocalGrid(load_apps()[1], [node], settings)
        strategy = FedAvg(min_train_nodes=1, min_available_nodes=1)
        return grid.send_and_receive(strategy.configure_train(1, arrays, ConfigRecord(), grid))[0]

    assert reply(plain - 1).has_content()
    assert costs.memory(costs.whole, jobs[0].memory_plan) < plain
    assert "memory-budget: the whole model does not fit" in reply(100_000).error.reason
