"""A Flower Datasets partitioner as the `split`. It sees labels and numbers, never an image.

The rows are first shuffled with the run's seed, so that the seed also affects a partitioner that
takes none.
"""

import inspect
import warnings
from importlib.util import find_spec
from typing import Any

import numpy as np

from fade_flower.core.options import values
from fade_flower.core.options.choices import build
from fade_flower.core.options.own_code import import_own, with_place
from fade_flower.core.seeds import rng
from fade_flower.errors import FadeError, missing_extra
from fade_flower.federation.data.splits import Labels, Owners
from fade_flower.federation.settings import Settings

NOBODY = -1


def partitioned(labels: Labels, clients: Owners | None, settings: Settings) -> Owners:
    """Return each image's owner, or NOBODY. `clients` are those of a table's client column."""
    packages = {"datasets"} | {"flwr_datasets"} & {settings.split.partition(".")[0]}
    if not all(map(find_spec, packages)):
        raise missing_extra("split: a partitioner", "datasets")
    # Some, such as IidPartitioner, take no seed and cut the rows in the order that they come.
    order = rng(settings.seed, "split").permutation(len(labels))
    columns = {"row": order, "label": labels[order]}
    if clients is not None:
        columns["client"] = clients[order]
    owners = _owners(columns, settings)
    # Every node deals for itself, and so does a run that resumes.
    if not np.array_equal(owners, _owners(columns, settings)):
        raise FadeError(
            f"split: {settings.split} deals differently each time. "
            "Give it an argument `seed`, and draw from that alone."
        )
    return owners


def _owners(columns: dict[str, Labels], settings: Settings) -> Owners:
    owners = np.full(len(columns["row"]), NOBODY)
    for client, rows in enumerate(_partitions(columns, settings)):
        if (owners[rows] != NOBODY).any():
            raise FadeError(f"split: {settings.split} gives an image to several clients.")
        owners[rows] = client
    return owners


def _partitions(columns: dict[str, Labels], settings: Settings) -> list[list[int]]:
    import datasets

    name, partitioner = settings.split, _partitioner(settings, list(columns))
    try:
        # Its warnings are of draws that it repeats, and of images left out, which the run counts.
        with warnings.catch_warnings(action="ignore"):
            partitioner.dataset = datasets.Dataset.from_dict(columns)
            count = partitioner.num_partitions
            found = [list(partitioner.load_partition(each)["row"][:]) for each in range(count)]
    except Exception as error:
        reason = with_place(error, name.partition(":")[0])
        raise FadeError(f"split: {name} cannot deal these images: {reason}") from None
    if count != settings.num_clients:
        raise FadeError(
            f"num-clients: {name} makes {count} partitions, not {settings.num_clients}. "
            f"Set num-clients to {count}."
        )
    return found


def _partitioner(settings: Settings, columns: list[str]) -> Any:
    kind = import_own("split", settings.split, "class")
    if not hasattr(kind, "load_partition"):
        raise FadeError(f"split: {settings.split} is no partitioner: it lacks load_partition.")
    options = values.options(settings.split_options)
    ours = {"num_partitions": settings.num_clients, "seed": settings.seed}
    for key, setting in (("num_partitions", "num-clients"), ("seed", "seed")):
        if options.get(key, ours[key]) != ours[key]:
            raise FadeError(f"split-options: leave {key} out, and set {setting} instead.")
    if options.get("partition_by", "label") not in columns:
        raise FadeError(
            "split-options: partition_by is 'label' or, where client-column is set, 'client'."
        )
    if "distribution_array" in options:  # TOML has only lists.
        options["distribution_array"] = np.array(options["distribution_array"])
    accepted = inspect.signature(kind).parameters
    filled = {k: v for k, v in (ours | {"partition_by": "label"}).items() if k in accepted}
    return build("split", settings.split, filled | options, {}, object)
