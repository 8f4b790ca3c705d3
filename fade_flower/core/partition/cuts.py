"""Choosing where to cut, given what each possible module costs."""

from collections.abc import Callable, Iterator

from fade_flower.core.models.architecture import Span

Partition = tuple[Span, ...]


def most_even(layers: int, memory: Callable[[Span], int]) -> Iterator[Partition]:
    """Yield the most even cut into one module, then into two, and so on up to one for each layer.

    Most even means the smallest largest module; on a tie the smallest second largest, and so on.
    Adding a module to two cuts keeps that order between them, so the best cut of the first
    layers is all that needs remembering.
    """
    best: dict[int, tuple[list[int], Partition]] = {0: ([], ())}
    for modules in range(1, layers + 1):
        best = {
            stop: min(
                (
                    sorted([*sizes, memory(Span(start, stop))], reverse=True),
                    (*cut, Span(start, stop)),
                )
                for start, (sizes, cut) in best.items()
                if start < stop
            )
            for stop in range(modules, layers + 1)
        }
        yield best[layers][1]


def fewest_that_fit(layers: int, memory: Callable[[Span], int], budget: int) -> Partition | None:
    """Return the most even of the cuts that fit with the fewest modules."""
    if least_budget(layers, memory) > budget:
        return None
    return next(cut for cut in most_even(layers, memory) if max(map(memory, cut)) <= budget)


def packed_greedily(layers: int, fits: Callable[[Span], bool]) -> Partition | None:
    """Cut so that each module in turn is as long as it can be, while the rest can still fit."""
    rest: dict[int, Partition] = {layers: ()}
    for start in reversed(range(layers)):
        if stops := [stop for stop in rest if fits(Span(start, stop))]:
            rest[start] = (Span(start, max(stops)), *rest[max(stops)])
    return rest.get(0)


def least_budget(layers: int, memory: Callable[[Span], int]) -> int:
    """Return the least budget that any cut fits.

    That is not always the cut with one layer to a module: a head or a cut can cost more than it
    saves.
    """
    least = [0]
    for stop in range(1, layers + 1):
        least.append(min(max(least[start], memory(Span(start, stop))) for start in range(stop)))
    return least[layers]
