"""A partitioner as the split: a stand-in everywhere, and the real ones where they are installed."""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
from helpers import checkpoint, tiny, train

from fade_flower import FadeError
from fade_flower.app.data import partitioners
from fade_flower.app.data.loading import load_data

THREE = {"num-clients": 3, "clients-per-round": 3}


class Blocks:
    """Like IidPartitioner, it takes no seed."""

    def __init__(self, num_partitions, size=100, stride=100, extra=0):
        self.num_partitions, self.size, self.stride = num_partitions + extra, size, stride

    def load_partition(self, partition_id):
        return {"row": self.dataset["row"][partition_id * self.stride :][: self.size]}


class ByValue:
    def __init__(self, num_partitions, partition_by, seed):
        self.num_partitions, self.column, self.seed = num_partitions, partition_by, seed

    def load_partition(self, partition_id):
        owners = (self.dataset[self.column] + self.seed) % self.num_partitions
        return {"row": self.dataset["row"][owners == partition_id]}


class Unseeded(Blocks):
    def load_partition(self, partition_id):
        return {"row": np.random.default_rng().choice(self.dataset["row"], 9 * (not partition_id))}


@pytest.fixture
def stand_in(monkeypatch):
    modules = {
        "datasets": {"Dataset": SimpleNamespace(from_dict=dict)},
        "mine": {kind.__name__: kind for kind in (Blocks, ByValue, Unseeded)},
    }
    for name, contents in modules.items():
        vars(module := ModuleType(name)).update(contents, __spec__=ModuleSpec(name, None))
        monkeypatch.setitem(sys.modules, name, module)


def shards(split, options="", seed=0):
    data = load_data(tiny(THREE | {"split": split, "split-options": options, "seed": seed}))
    return [data.shard(client) for client in range(3)]


def rows(*arguments, **more):
    return [shard.rows.tolist() for shard in shards(*arguments, **more)]


@pytest.mark.usefixtures("stand_in")
class TestStandIn:
    def test_it_is_given_the_clients_the_labels_and_the_seed(self):
        classes = [set(shard.labels) for shard in shards("mine:ByValue", seed=1)]
        assert classes == [{2, 5, 8}, {0, 3, 6, 9}, {1, 4, 7}]

    def test_it_can_go_by_a_client_column(self):
        given = {"split": "mine:ByValue", "split-options": "partition-by = 'client'"}
        clients = np.array([4, 0, 2, 3])
        owners = partitioners.partitioned(np.zeros(4, int), clients, tiny(THREE | given))
        assert owners.tolist() == [1, 0, 2, 0]

    def test_one_without_a_seed_follows_the_run_s(self):
        def owners(seed):
            settings = tiny(THREE | {"split": "mine:Blocks", "seed": seed})
            return partitioners.partitioned(np.zeros(300, int), None, settings).tolist()

        assert owners(1) == owners(1) != owners(2)

    def test_images_that_go_to_nobody_are_counted_and_left_out(self, log):
        data = load_data(tiny(THREE | {"split": "mine:Blocks", "split-options": "size = 40"}))
        assert [len(data.train), *map(len, data.shard_rows.values())] == [120, 40, 40, 40]
        assert "5,280 of the 5,400 training images to no client" in log.text

    @pytest.mark.parametrize(
        ("split", "options", "message"),
        [
            ("mine:Blocks", "stride = 50", "gives an image to several clients"),
            ("mine:Blocks", "extra = 1", "Set num-clients to 4"),
            ("mine:Blocks", "sise = 1", "split-options: .*Did you mean 'size'"),
            ("mine:Blocks", "size = 'a'", "cannot deal these images: TypeError"),
            ("mine:ByValue", "seed = 42", "leave seed out"),
            ("mine:ByValue", "partition_by = 'client'", "where client-column is set"),
            ("mine:Unseeded", "", "deals differently each time"),
            ("pathlib:Path", "", "is no partitioner"),
            ("iid", "alpha = 1", "only a partitioner takes them"),
        ],
    )
    def test_a_wrong_one_is_refused(self, split, options, message):
        with pytest.raises(FadeError, match=message):
            shards(split, options)

    @pytest.mark.slow
    def test_a_run_resumes_exactly(self):
        given = THREE | {"split": "mine:Blocks", "schedule-rounds": 2, "local-steps": 1}
        train("run", given | {"num-server-rounds": 1})
        resumed = train("run", given | {"resume": True})
        assert checkpoint(resumed) == checkpoint(train("whole", given))


def test_without_the_extra_the_message_names_it(monkeypatch):
    monkeypatch.setattr(partitioners, "find_spec", lambda name: None)
    with pytest.raises(FadeError, match=r"\.\[datasets\]"):
        shards("flwr_datasets.partitioner:IidPartitioner")


@pytest.mark.slow
def test_flower_s_own_deal_as_they_say_and_call_nobody(monkeypatch):
    pytest.importorskip("flwr_datasets")
    for call in ("socket.socket.connect", "socket.getaddrinfo"):
        monkeypatch.setattr(call, lambda *arguments: pytest.fail("It called out"))
    name = "flwr_datasets.partitioner:{}Partitioner".format
    assert list(map(len, rows(name("Linear")))) == [900, 1800, 2700]
    two_each = shards(name("Pathological"), "num_classes_per_partition = 2")
    assert [len(set(shard.labels)) for shard in two_each] == [2, 2, 2]
    dirichlet = name("Dirichlet"), "alpha = 0.5"
    assert rows(*dirichlet) == rows(*dirichlet) != rows(*dirichlet, seed=1)
