"""A dataset as a run sees it: a shard for each client, a validation set and a test set."""

from dataclasses import dataclass
from functools import partial

from fade_flower.data import splits
from fade_flower.data.images import Images, ImageSpec, Rows
from fade_flower.data.published import load_published
from fade_flower.seeds import rng
from fade_flower.settings import Settings


@dataclass(frozen=True)
class FederatedData:
    spec: ImageSpec
    train: Images
    shard_rows: list[Rows]
    validation: Images
    test: Images

    def shard(self, client: int) -> Images:
        return self.train[self.shard_rows[client]]


def load_data(settings: Settings) -> FederatedData:
    dataset = load_published(settings.dataset, settings.data_dir)
    kept, held = splits.hold_out(
        dataset.train.labels, settings.validation_share, rng(settings.seed, "validation")
    )
    train = dataset.train[kept]
    splits.check_enough(len(train), settings.num_clients)
    split = {
        "skew": splits.skew,
        "iid": splits.iid,
        "dirichlet": partial(splits.dirichlet, alpha=settings.dirichlet_alpha),
    }[settings.split]
    owners = split(train.labels, settings.num_clients, rng(settings.seed, "split"))
    shard_rows = splits.shards(owners, settings.num_clients)
    return FederatedData(dataset.spec, train, shard_rows, dataset.train[held], dataset.test)
