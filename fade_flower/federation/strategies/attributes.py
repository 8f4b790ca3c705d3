"""The state of one of Flower's strategies, as tensors for a checkpoint.

Flower has no call for this. Its strategies keep their state in attributes: numbers, and arrays
alone or in a list, a dict or an ArrayRecord.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from flwr.app import Array, ArrayRecord

from fade_flower.core.models.architecture import Tensors

Named = dict[str, Any]
REBUILD: dict[str, Callable[[Named], object]] = {
    "number": lambda named: named[""].item(),
    "array": lambda named: named[""],
    "list": lambda named: list(named.values()),
    "dict": dict,
    "record": lambda named: ArrayRecord({name: Array(array) for name, array in named.items()}),
}


def _taken_apart(value: object) -> tuple[str, Named]:
    match value:
        case int() | float():
            return "number", {"": np.array(value)}
        case np.ndarray():
            return "array", {"": value}
        case ArrayRecord():
            return "record", {name: array.numpy() for name, array in value.items()}
        case list() if all(isinstance(item, np.ndarray) for item in value):
            return "list", {str(place): item for place, item in enumerate(value)}
        case dict() if all(isinstance(item, np.ndarray) for item in value.values()):
            return "dict", value
    return "", {}


def saved(strategy: object) -> Tensors:
    tensors = {}
    for attribute, value in vars(strategy).items():
        kind, named = _taken_apart(value)
        # Flower pairs arrays by their order, which a checkpoint does not keep.
        for place, (name, array) in enumerate(named.items()):
            tensors[f"{attribute}/{kind}/{place:06}/{name}"] = torch.tensor(array)
    return tensors


def changed(strategy: object, fresh: Tensors) -> Tensors:
    return {k: v for k, v in saved(strategy).items() if k not in fresh or not v.equal(fresh[k])}


def restore(strategy: object, tensors: Tensors) -> None:
    found = defaultdict[tuple[str, str], Named](dict)
    for key, tensor in sorted(tensors.items()):
        attribute, kind, _, name = key.split("/", 3)
        found[attribute, kind][name] = tensor.numpy().copy()
    for (attribute, kind), named in found.items():
        setattr(strategy, attribute, REBUILD[kind](named))
