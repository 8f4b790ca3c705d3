"""From nodes' readings to figures, counting once what several have read from one sensor.

Under `evaluate-beside`, a sensor that the nodes also read cannot tell validation from training, so
all its joules count as computing.
"""

from collections import defaultdict
from collections.abc import Sequence

from fade_flower.methods.energy.meter import Reading
from fade_flower.methods.energy.totals import Figure


def by_node(heard: Sequence[tuple[int, Reading | None]]) -> dict[int, list[Figure]]:
    """Return a figure for each reply, by node.

    Readings that overlap share what their sensor drew, by their lengths.
    """
    by_sensor = defaultdict[str, list[Reading]](list)
    for reading in (reading for _, reading in heard if reading):
        by_sensor[reading.sensor].append(reading)
    watts = {sensor: _watts_of_each(group) for sensor, group in by_sensor.items()}
    figures = defaultdict[int, list[Figure]](list)
    for node, own in heard:
        if own and (each := watts[own.sensor]):
            figures[node].append(Figure(each * own.seconds, f"measured ({own.source})"))
        else:
            figures[node].append(Figure())
    return dict(figures)


def _watts_of_each(group: list[Reading]) -> float | None:
    if not (sound := [reading for reading in group if reading.joules]):
        return None
    watts = sum(r.joules or 0 for r in sound) / sum(r.seconds for r in sound)
    overlap = reached = 0.0
    for reading in sorted(group, key=lambda reading: reading.began):
        overlap += min(reading.seconds, max(0, reached - reading.began))
        reached = max(reached, reading.began + reading.seconds)
    return watts * (1 - overlap / sum(reading.seconds for reading in group))


def total(figures: Sequence[Figure]) -> Figure:
    """Add the figures up. The sum is unknown if any part is."""
    if not (figures and all(figure.joules for figure in figures)):
        return Figure()
    sources = " and ".join(sorted({figure.source for figure in figures}))
    return Figure(sum(figure.joules or 0 for figure in figures), sources)
