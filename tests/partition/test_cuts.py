from itertools import combinations, pairwise

from hypothesis import given, settings
from hypothesis import strategies as st

from fade_flower.core.models.architecture import Span
from fade_flower.core.partition.cuts import fewest_that_fit, least_budget, most_even


@st.composite
def cost_tables(draw):
    """Any cost for any module: with heads and prefixes, a longer one need not cost more."""
    layers = draw(st.integers(1, 7))
    spans = [Span(*ends) for ends in combinations(range(layers + 1), 2)]
    return layers, {span: draw(st.integers(1, 6)) + span.stop - span.start for span in spans}


def every_cut(layers):
    for count in range(layers):
        for places in combinations(range(1, layers), count):
            yield tuple(Span(*ends) for ends in pairwise([0, *places, layers]))


@settings(max_examples=200)
@given(cost_tables(), st.integers(1, 13))
def test_the_search_equals_an_exhaustive_one(table, budget):
    layers, cost = table
    sizes = {cut: sorted((cost[m] for m in cut), reverse=True) for cut in every_cut(layers)}
    for count, cut in enumerate(most_even(layers, cost.get), start=1):
        assert sizes[cut] == min(s for s in sizes.values() if len(s) == count)
    assert least_budget(layers, cost.get) == min(s[0] for s in sizes.values())

    best = min(((len(s), s) for s in sizes.values() if s[0] <= budget), default=None)
    found = fewest_that_fit(layers, cost.get, budget)
    assert (found and (len(found), sizes[found])) == best
