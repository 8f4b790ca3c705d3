"""Layers that simulated nodes keep between messages, so that they travel only when they change.

Flower may serve a node from any process. So only what all nodes got is kept, and a process that
lacks it asks for the message again, whole.
"""

import uuid
from collections.abc import Mapping, Set

from flwr.app import Array

from fade_flower.core.models.architecture import Tensors

Labels = dict[str, str]
"""Each tensor to keep has a word that changes when its values do."""


class SentLayers:
    """Records on the server what every node was last sent."""

    def __init__(self) -> None:
        self._last: dict[str, tuple[str, bytes]] = {}

    def renew(self, arrays: Mapping[str, Array], common: Set[str]) -> tuple[Labels, set[str]]:
        """Label the tensors that all nodes now need. Also return those that they already hold."""
        last, label = self._last, uuid.uuid4().hex[:12]
        # A round replaces the bytes that it changes, and passes on the others.
        held = {name for name in common if name in last and last[name][1] is arrays[name].data}
        self._last = {n: last[n] if n in held else (label, arrays[n].data) for n in sorted(common)}
        return {name: label for name, (label, _) in self._last.items()}, held


class LayerCache:
    """Keeps the layers in a process that serves nodes."""

    def __init__(self) -> None:
        self._labels: Labels = {}
        self._tensors: Tensors = {}

    def complete(self, sent: Tensors, labels: Labels) -> Tensors | None:
        """Return a message's tensors with those that were left out, or None if some are lacking."""
        left_out = labels.keys() - sent.keys()
        if any(self._labels.get(name) != labels[name] for name in left_out):
            return None
        # Copies, since a view would keep the whole of an old message alive.
        whole = sent | {name: self._tensors[name].clone() for name in left_out}
        self._labels, self._tensors = labels, {name: whole[name] for name in labels}
        return whole
