"""Devices that are late, absent, short of memory, or not what they claim to be."""

import pytest
import torch
from flwr.app import Array, Error, Message
from flwr.common.constant import SUPERLINK_NODE_ID, ErrorCode
from flwr.proto.node_pb2 import NodeInfo
from helpers import all_in, assert_all, checkpoint, metrics, summary, train, weights, write_tree

from fade_flower import FadeError
from fade_flower.app.launch.local_grid import LocalGrid
from fade_flower.core.training.local import Trainer
from fade_flower.federation.server import inbox, roster
from fade_flower.federation.server.replies import samples_cap
from fade_flower.federation.wire.messages import EvalRequest, TrainReply, read_header

THREE = all_in(3, budgets="full", num_server_rounds=3)
DEVICES = [{"partition-id": client} for client in range(3)]


@pytest.fixture(autouse=True)
def _impatient(monkeypatch):
    monkeypatch.setattr(inbox, "LEAST_PAUSE", 0.01)
    monkeypatch.setattr(roster, "SECONDS_BETWEEN_LOOKS", 0.01)
    monkeypatch.setattr(roster, "SECONDS_TO_ARRIVE", 0)


class Link(LocalGrid):
    """A SuperLink on which the n-th node's key is registered as client n."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.names = {node: f"client-{number}" for number, node in enumerate(self.nodes)}
        self.server_round, self.sent = 0, {}

    def get_nodes(self):
        return [NodeInfo(node_id=node, name=self.names[node]) for node in self.present()]

    def present(self):
        return list(self.nodes)

    def push_messages(self, messages):
        messages = list(messages)
        self.server_round = max(
            [self.server_round, *(int(m.metadata.group_id or 0) for m in messages)]
        )
        ids = super().push_messages(messages)
        self.sent |= dict(zip(ids, messages, strict=True))
        return ids

    def is_job_of(self, key, client, server_round):
        about = self.sent[key].metadata
        is_theirs = self.names[about.dst_node_id] == f"client-{client}"
        return is_theirs and about.group_id == str(server_round)


def clients(run):
    return [line["clients"] for line in metrics(run)]


def own_number(call, name, tensor):
    """Client 0 sends 1 everywhere, client 1 sends 10, and client 2 sends 100."""
    return torch.full_like(tensor, 10**call.job.client)


def conv(run):
    return weights(run)["conv1.conv.weight"]


def test_a_late_reply_is_in_no_round_and_its_device_sits_out_until_it_is_done(script):
    class Slow(Link):
        def pull_messages(self, ids):
            late = self.server_round < 3 and self.is_job_of(ids[0], client=2, server_round=1)
            if self.server_round == 3 and self.is_job_of(ids[0], client=0, server_round=3):
                late = any(self.is_job_of(key, 2, 1) for key in list(self._replies))
            return [] if late else super().pull_messages(ids)

    calls = script(own_number)
    changes = {"round-deadline": 0.05, "min-replies": 2, "num-server-rounds": 4}
    run = train("a", THREE | changes, nodes=DEVICES, grid=Slow)
    assert clients(run) == [[0, 1], [0, 1], [0, 1], [0, 1, 2]]
    assert metrics(run)[0]["failed_clients"] == [2]
    assert_all(calls[4, 0].start["conv1.conv.weight"], 5.5)


def test_the_deadline_waits_for_min_replies(script):
    class Slow(Link):
        looks = 0

        def pull_messages(self, ids):
            self.looks += (is_slow := self.is_job_of(ids[0], client=2, server_round=1))
            return [] if is_slow and self.looks < 20 else super().pull_messages(ids)

    script(own_number)
    changes = {"round-deadline": 0.001, "min-replies": 3, "num-server-rounds": 1}
    assert_all(conv(train("a", THREE | changes, nodes=DEVICES, grid=Slow)), 37)


@pytest.mark.slow
def test_a_device_drops_and_returns_under_a_new_node_id_with_its_state():
    class Churning(Link):
        def present(self):
            if self.server_round == 2 and 7 not in self.nodes:
                self.nodes[7] = self.nodes.pop(list(self.nodes)[2])
                self.nodes[7].node_id, self.names[7] = 7, "client-2"
            return list(self.nodes)[: 2 if self.server_round == 1 else 3]

    class Away(Link):
        def present(self):
            return list(self.nodes)[: 2 if self.server_round == 1 else 3]

    def run(name, grid):
        nodes = [node | {"state-dir": f"{name}-state"} for node in DEVICES]
        return train(name, THREE | {"norm-sharing": "local"}, nodes=nodes, grid=grid)

    returned = run("a", Churning)
    assert clients(returned) == [[0, 1, 2], [0, 1], [0, 1, 2]]
    assert checkpoint(returned) == checkpoint(run("b", Away))


@pytest.mark.slow
def test_a_round_is_tried_again_when_devices_vanish_in_it(log):
    class Flaky(Link):
        has_failed = False

        def pull_messages(self, ids):
            if self.has_failed or not self.is_job_of(ids[0], client=1, server_round=2):
                return super().pull_messages(ids)
            self.has_failed = True
            word = Message(Error(ErrorCode.NODE_UNAVAILABLE, "no beat"), reply_to=self.sent[ids[0]])
            word.metadata.__dict__["_src_node_id"] = SUPERLINK_NODE_ID
            return [word]

    given = THREE | {"min-replies": 3}
    run = train("a", given, nodes=DEVICES, grid=Flaky)
    assert "Only 2 of min-replies, 3, trained in round 2: no beat. Trying again" in log.text
    assert checkpoint(run) == checkpoint(train("b", given, nodes=DEVICES))


def test_a_round_takes_another_device_when_its_only_one_fails(monkeypatch):
    fit = Trainer.train

    def without_data(trainer, job, *rest):
        if job.client != 2:
            raise FadeError("it has no image")
        return fit(trainer, job, *rest)

    monkeypatch.setattr(Trainer, "train", without_data)
    given = THREE | {"clients-per-round": 1}
    assert clients(train("a", given, nodes=DEVICES)) == [[2]] * 3
    with pytest.raises(FadeError, match=r"Every client failed in round 1: .*it has no image"):
        train("b", given | {"num-clients": 2}, nodes=DEVICES[:2])


def test_a_run_without_enough_devices_ends_and_says_so(monkeypatch):
    monkeypatch.setattr(roster, "SECONDS_OF_TRANSPORT", 0)
    with pytest.raises(FadeError, match="only 2 of the 3 devices that it takes are ready"):
        train("a", THREE | {"min-replies": 3, "client-timeout": 0.05}, nodes=DEVICES[:2])


@pytest.mark.slow
def test_a_device_added_later_joins_beyond_num_clients():
    class Growing(Link):
        def present(self):
            return list(self.nodes)[: 2 if self.server_round else 1]

    def node(n):
        return {"partition-id": n, "data-dir": write_tree(f"d{n}"), "state-dir": f"s{n}"}

    given = all_in(1, dataset="folder", num_server_rounds=6, norm_sharing="local", budgets="full")
    run = train("a", given, nodes=[node(0), node(1)], grid=Growing)
    assert clients(run)[0] == [0]
    assert [1] in clients(run)


@pytest.mark.parametrize(
    ("claim", "said"),
    [
        ({"partition-id": 0}, "it claims to be client 0"),
        ({"partition-id": 2, "num-partitions": 1}, "it claims to be simulated"),
    ],
)
def test_a_device_cannot_take_anothers_number(script, log, claim, said):
    script(own_number)
    run = train("a", THREE, nodes=[*DEVICES[:2], claim], grid=Link)
    assert f"Client 2 cannot take part: {said}" in log.text
    assert clients(run) == [[0, 1]] * 3


def test_a_reply_in_another_nodes_name_is_dropped(script, log):
    nodes = {}

    def forge(app, message, context):
        reply, client = app(message, context), context.node_config["partition-id"]
        nodes[client] = context.node_id
        if client == 2 and message.metadata.message_type == "train":
            reply.metadata.__dict__["_src_node_id"] = nodes[0]
        return reply

    script(own_number)
    assert_all(conv(train("a", THREE, nodes=DEVICES, through=forge)), 5.5)
    assert "without client 2: its reply is in another node's name" in log.text


def test_a_reply_that_flower_cannot_unpack_costs_one_client(script):
    class Garbled(Link):
        def pull_messages(self, ids):
            if self.is_job_of(ids[0], client=2, server_round=1):
                raise ValueError("bad object")
            return super().pull_messages(ids)

    script(own_number)
    assert clients(train("a", THREE, nodes=DEVICES, grid=Garbled))[:2] == [[0, 1], [0, 1, 2]]


def lying(change):
    def through(app, message, context):
        reply = app(message, context)
        if context.node_config["partition-id"] == 2 and message.metadata.message_type == "train":
            change(reply.content, read_header(reply.content, TrainReply))
        return reply

    return through


def rewrite(content, train_reply, **changes):
    content["fade"]["json"] = train_reply.model_copy(update=changes).model_dump_json()


def huge_count(content, train_reply):
    report = train_reply.trained[2].model_copy(update={"samples": 10**9})
    rewrite(
        content,
        train_reply,
        trained={2: report},
        factors=dict.fromkeys(train_reply.factors, (1e9, 1e9)),
    )


def huge_weights(content, train_reply):
    rewrite(content, train_reply, factors=dict.fromkeys(train_reply.factors, (1e9, 1e9)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("lie", "changes", "mean"),
    [
        (huge_count, {}, (1 + 10 + 2 * 100) / 4),
        (huge_count, {"aggregation": "fednova"}, (1 + 10 + 2 * 100) / 4),
        (huge_count, {"max-samples": 1}, 37),
        (huge_weights, {}, 37),
    ],
)
def test_a_device_cannot_outweigh_the_fleet(script, lie, changes, mean):
    script(own_number)
    assert_all(conv(train("a", THREE | changes, nodes=DEVICES, through=lying(lie))), mean)


def test_the_cap_on_a_count():
    assert samples_cap([100, 10**9]) == 200
    assert samples_cap([1, 100, 100, 100, 10**9]) == 400
    assert samples_cap([100] * 50) == 1000


def test_an_oversized_reply_is_dropped(script, log):
    def pad(content, train_reply):
        content["arrays"]["more"] = Array(torch.zeros(200_000))

    script(own_number)
    assert_all(conv(train("a", THREE, nodes=DEVICES, through=lying(pad))), 5.5)
    assert "bytes, over the limit of" in log.text


ALONE = all_in(1, budgets="full", batch_size=50, attack_steps=1, local_steps=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA out of memory"),
        RuntimeError('NVML_SUCCESS == r INTERNAL ASSERT FAILED at "CUDACachingAllocator.cpp"'),
    ],
    ids=["torch", "jetson"],
)
def test_a_device_out_of_memory_gets_a_finer_partition_also_after_a_resume(monkeypatch, log, error):
    tried, original = [], Trainer.train

    def small(self, job, *rest):
        tried.append(job.module)
        if job.module == (0, 7):
            raise error
        return original(self, job, *rest)

    monkeypatch.setattr(Trainer, "train", small)
    train("a", ALONE, nodes=DEVICES[:1])
    run = train("a", ALONE | {"resume": True, "num-server-rounds": 4}, nodes=DEVICES[:1])
    assert tried.count((0, 7)) == 1
    assert clients(run) == [[0]] * 4
    assert "Client 0 ran out of memory. From now on it has" in log.text
    assert all(line["memory_bytes"][0] <= line["budget_bytes"][0] for line in metrics(run))


def test_a_killed_process_counts_as_out_of_memory_until_no_partition_is_finer(log):
    def killed(app, message, context):
        if message.metadata.message_type == "query":
            return app(message, context)
        return Message(Error(ErrorCode.CLIENT_APP_CRASHED, "it stopped"), reply_to=message)

    with pytest.raises(FadeError, match="Every client failed in round 1: it stopped"):
        train("a", ALONE, nodes=DEVICES[:1], through=killed)
    assert "in 2 modules" in log.text
    assert "no partition is finer" in log.text


def test_a_test_that_is_stopped_for_its_memory_is_asked_for_in_smaller_batches():
    batches = []

    def tight(app, message, context):
        if message.metadata.message_type == "evaluate":
            batches.append(read_header(message.content, EvalRequest).batch)
            if batches[-1] > 30:
                return Message(Error(ErrorCode.CLIENT_APP_CRASHED, "it thrashed"), reply_to=message)
        return app(message, context)

    node = DEVICES[0] | {"data-dir": write_tree("images"), "memory-budget": "1GiB"}
    given = all_in(1, budgets="full", num_server_rounds=1, dataset="folder")
    run = train("a", given, nodes=[node], through=tight)
    assert batches == [100, 50, 25, 25]  # The validation's three tries, and the test.
    assert summary(run)["samples"] > 0
