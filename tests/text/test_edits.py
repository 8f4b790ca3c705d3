"""The search for typed edits, against a scorer that is made by hand."""

from random import Random

from hypothesis import given
from hypothesis import strategies as st

from fade_flower.methods.text.edits import searched, typos


def result(text, margin, edits=2, queries=50):
    """The edited text, and all that was asked."""
    search, asked = searched(text, edits, queries), []
    try:
        texts = next(search)
        while True:
            asked += texts
            texts = search.send(list(map(margin, texts)))
    except StopIteration as ending:
        return ending.value, asked


def test_it_edits_the_word_that_matters_and_stops_when_the_model_is_wrong():
    assert result("where is my card", lambda t: -1 if "card" in t else 1)[0] == "where is my"


def test_it_makes_no_more_edits_than_allowed():
    assert result("a b c d e", lambda text: -len(text), edits=2)[0] == "c d e"


@given(st.text(), st.integers(1, 30))
def test_it_keeps_to_its_queries_and_never_lowers_the_margin(text, queries):
    def margin(version):
        return -1 - sum(version.encode()) % 7

    found, asked = result(text, margin, queries=queries)
    assert len(asked) == len(set(asked)) <= queries + 1
    assert found in asked
    assert margin(found) >= margin(asked[0])


def test_the_typos_of_two_letters():
    assert typos("qa", Random(0)) == ["a", "qqa", "aq", "wa"]
