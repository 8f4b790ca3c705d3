"""Frozen weights as arrays that are named by their hash, so that a node can keep them.

A message lists all such arrays that it needs, and may leave out any that its node holds. For a
device that reads its weights from its disk, all that it reads there counts as frozen.
"""

import hashlib
from collections.abc import Mapping, Set
from typing import Annotated, NamedTuple

from flwr.app import Array, ConfigRecord, RecordDict
from pydantic import Field, TypeAdapter, ValidationError

from fade_flower.core.models.architecture import Tensors, is_unchanged
from fade_flower.core.updates.traffic import CHANGING
from fade_flower.federation.wire.arrays import LAYOUT, Flat, flatten

FROZEN, NAMES = "frozen", "frozen-names"
CACHED, LACKING = "cached", "lacking"
"""Under these keys, a reply says what a device's cache holds, and that a node could not do the
work."""
PIECES = "frozen-pieces"
"""With this record, they come so many bytes at a time, and stay on the device's disk."""
# Flower holds several copies of a message, so larger pieces would set a device's peak.
MOST_IN_A_PIECE = 128 * 2**20
MOST_CACHED = 2048
NAME = r"^[0-9a-f]{64}-[0-9]{1,12}$"
Cached = Annotated[frozenset[Annotated[str, Field(pattern=NAME)]], Field(max_length=MOST_CACHED)]
_CACHED = TypeAdapter[frozenset[str]](Cached)


def name_of(data: bytes) -> str:
    return f"{hashlib.sha256(data).hexdigest()}-{len(data)}"


def size_in(name: str) -> int:
    return int(name.rpartition("-")[2])


def names_in(content: RecordDict) -> dict[str, str]:
    """Return the names of the frozen arrays that a message needs, by their keys."""
    return {key: str(name) for key, name in content.config_records.get(NAMES, {}).items()}


def changing_in(content: RecordDict) -> set[str]:
    """Return the names of those that a later round replaces."""
    return {name for key, name in names_in(content).items() if key.startswith(CHANGING)}


def cached_in(reply: RecordDict) -> frozenset[str]:
    """Return the names of the arrays that a node says it holds.

    A node that says nothing sound is taken to hold nothing.
    """
    names = reply.config_records.get(CACHED, ConfigRecord()).get("names")
    try:
        return _CACHED.validate_python(names)
    except ValidationError:
        return frozenset()


class Named(NamedTuple):
    flat: Flat
    names: dict[str, str]
    """These are the names of its arrays, by their keys."""
    piece_bytes: int = 0


class _Layer(NamedTuple):
    tensors: Tensors
    flat: Flat
    names: dict[str, str]


class FrozenArrays:
    """Holds the frozen arrays on the server.

    A layer is copied and hashed once, unless a strategy changes it.
    """

    def __init__(self) -> None:
        self._layers: dict[str, _Layer] = {}

    def of(self, groups: Mapping[str, Set[str]], tensors: Tensors, planned: int = 0) -> Named:
        """Return the arrays of these groups of tensors, with their names.

        For a job that stores them, give the bytes that it is `planned` to take.
        """
        arrays: dict[str, Array] = {}
        layout, names = {}, {}
        for group, own in groups.items():
            layer = self._layer(group, {name: tensors[name] for name in sorted(own)})
            for kind, shapes in LAYOUT.validate_json(layer.flat.layout).items():
                key = f"{group}/{kind}"
                arrays[key], layout[key] = layer.flat.arrays[kind], shapes
                names[key] = layer.names[kind]
        # The last piece travels with the module, which is at most a third of what is planned.
        piece_bytes = min(planned // 2, MOST_IN_A_PIECE)
        return Named(Flat(arrays, LAYOUT.dump_json(layout).decode()), names, piece_bytes)

    def _layer(self, name: str, tensors: Tensors) -> _Layer:
        known = self._layers.get(name)
        if not (known and all(is_unchanged(t, known.tensors[n]) for n, t in tensors.items())):
            flat = flatten(tensors)
            known = _Layer(tensors, flat, {k: name_of(a.data) for k, a in flat.arrays.items()})
        self._layers[name] = known._replace(tensors=tensors)
        return known
