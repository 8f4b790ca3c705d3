import dataclasses
import subprocess
import sys
from pathlib import Path

import pytest
from flwr.app import Message
from helpers import CPU, ROOT, checkpoint, metrics, summary, tiny, train, write_tree

from fade_flower import FadeError
from fade_flower.app.data.device_folders import write_device_folders
from fade_flower.app.data.loading import load_data
from fade_flower.app.launch.local_grid import LocalGrid
from fade_flower.app.serving.host import RunHost
from fade_flower.core import memory
from fade_flower.core.hardware import threads_limited_to
from fade_flower.federation.server import roster
from fade_flower.federation.wire.messages import (
    EvalReply,
    EvalRequest,
    TrainRequest,
    pack,
    read_header,
)

TWO = {"dataset": "folder", "num-clients": 2, "clients-per-round": 2, "budgets": "full"}


def device(client, classes, **config):
    folder = write_tree(f"device{client}", classes, seed=client)
    return {"partition-id": client, "data-dir": folder} | config


@pytest.mark.slow
def test_devices_without_a_servers_data_train_and_score_as_the_simulation_does():
    given = TWO | {"budgets": "2-modules", "test-samples": 0, "evaluate-samples": 0, "epsilon": 0}
    on_server = given | {"data-dir": write_tree("all", count=40)}
    folders = write_device_folders(load_data(tiny(on_server)), Path("devices").resolve())
    nodes = [{"partition-id": n, "data-dir": str(folder)} for n, folder in enumerate(folders)]
    simulated = train("simulated", on_server)
    with threads_limited_to(1):
        deployed = train("deployed", given, nodes=nodes)
    assert checkpoint(deployed) == checkpoint(simulated)
    assert metrics(deployed) == metrics(simulated)
    assert summary(deployed)["tested_on"] == "devices"
    for key in ("samples", "clean_accuracy", "robust_accuracy"):
        assert summary(deployed)[key] == summary(simulated)[key]


@pytest.mark.slow
def test_classes_are_numbered_alike_when_a_device_lacks_one():
    labels = {}

    def spy(app, message, context):
        if message.metadata.message_type == "train":
            request, host = read_header(message.content, TrainRequest), RunHost.of(context)
            shard = host.data(request.settings, request.spec).shard(host.partition_id)
            labels[host.partition_id] = set(shard.labels)
        return app(message, context)

    run = train("a", TWO, nodes=[device(0, ["Bee", "cat"]), device(1, ["ant", "CAT"])], through=spy)
    assert summary(run)["images"]["classes"] == ["ant", "Bee", "CAT"]
    assert labels == {0: {1, 2}, 1: {0, 2}}


@pytest.mark.slow
def test_a_devices_own_budget_overrides_the_servers_guess():
    requests = {}

    def spy(app, message, context):
        if message.metadata.message_type == "evaluate":
            requests[context.node_config["partition-id"]] = read_header(
                message.content, EvalRequest
            ).batch
        return app(message, context)

    classes = ["ant", "bee"]
    nodes = [
        device(0, classes, **{"memory-budget": "auto"}),
        device(1, classes, **{"memory-budget": "3 MB"}),
    ]
    changes = {"budgets": "2-modules", "image-size": 28, "batch-size": 30}
    for line in metrics(train("a", TWO | changes, nodes=nodes, through=spy)):
        lengths = [b - a for a, b in zip(line["module_starts"], line["module_stops"], strict=True)]
        assert lengths[0] == 7
        assert lengths[1] < 7
    assert requests[0] == 100
    assert requests[1] <= 20


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "said"),
    [
        (
            {"memory-budget": "100kB"},
            "Client 0 cannot take part: budgets: no cut of cnn7-small fits",
        ),
        ({"memory-budget": 64}, "memory-budget: '64' is not a size"),
        ({"memory-budgett": "1g"}, "has no 'memory-budgett'. Did you mean 'memory-budget'"),
        ({"partition-id": 4}, "partition-id, 4, is not below num-clients"),
        ({"data-dir": ""}, "no node has data of its own"),
    ],
)
def test_an_unfit_device_is_refused_before_training(config, said):
    one = TWO | {"num-clients": 1, "clients-per-round": 1}
    with pytest.raises(FadeError, match=said):
        train("a", one, nodes=[device(0, ["ant", "bee"]) | config])
    assert not Path("a").exists()


@pytest.mark.slow
def test_a_device_that_never_answers_holds_nobody_up(monkeypatch):
    pull = LocalGrid.pull_messages

    def deaf(self, ids):
        silent = list(self.nodes)[1]
        return [reply for reply in pull(self, ids) if reply.metadata.src_node_id != silent]

    monkeypatch.setattr(LocalGrid, "pull_messages", deaf)
    monkeypatch.setattr(roster, "SECONDS_TO_ARRIVE", 0)
    run = train("a", TWO, nodes=[device(0, ["ant", "bee"]), device(1, ["ant", "bee"])])
    assert [line["clients"] for line in metrics(run)] == [[0], [0]]


@pytest.mark.slow
def test_impossible_marks_are_left_out(log):
    def boast(app, message, context):
        reply = app(message, context)
        if message.metadata.message_type != "evaluate" or context.node_config["partition-id"] == 0:
            return reply
        score = dataclasses.replace(read_header(reply.content, EvalReply).score, robust=1000)
        return Message(pack(EvalReply.model_construct(score=score)), reply_to=message)

    nodes = [device(0, ["ant", "bee"]), device(1, ["ant", "bee"])]
    result = summary(train("a", TWO, nodes=nodes, through=boast))
    assert result["samples"] == 2
    assert result["warnings"] == ["These figures lack the data of 1 of the clients."]
    assert "The test set lacks client 1" in log.text


def test_auto_respects_a_containers_limit(tmp_path):
    (tmp_path / "memory.max").write_text(f"{1000 * 2**20}\n")
    (tmp_path / "memory.stat").write_text(f"anon {600 * 2**20}\nfile {300 * 2**20}\n")
    assert memory.auto_budget(CPU, tmp_path) == 300 * 2**20
    (tmp_path / "memory.max").write_text("max\n")
    assert memory.auto_budget(CPU, tmp_path) > 10_000_000


@pytest.mark.slow
def test_a_device_imports_only_its_own_path():
    code = "import sys, client_app; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split())
    heavy = {
        "torchvision",
        "torch._dynamo",
        "triton",
        "ray",
        "matplotlib",
        "fade_flower.core.partition",
    }
    assert "fade_flower.core.training.update" in loaded
    assert not loaded & heavy
