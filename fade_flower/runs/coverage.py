"""Which layers a run has trained, from its metrics."""

from collections.abc import Mapping, Sequence
from typing import Any

from fade_flower.models.architecture import Part


def untrained_warnings(layers: Sequence[Part], lines: Sequence[Mapping[str, Any]]) -> list[str]:
    counts = (sum(line["layer_clients"][at] for line in lines) for at in range(len(layers)))
    pairs = zip(layers, counts, strict=True)
    if not (idle := [layer.name for layer, count in pairs if layer.trainable and not count]):
        return []
    return [
        f"No client trained the layer{'s' * (len(idle) > 1)} {', '.join(idle)} in any round, so "
        "the weights there are those of the start. Raise clients-per-round or num-server-rounds."
    ]
