import gc
from contextlib import suppress

from fade_flower.app.garbage import few_full_collections


def test_full_collections_are_put_off_and_come_back_even_after_an_error():
    usual = gc.get_threshold()
    with suppress(KeyError), few_full_collections():
        *young, full = gc.get_threshold()
        raise KeyError
    assert young == list(usual[:2])
    assert full > usual[2]
    assert gc.get_threshold() == usual
