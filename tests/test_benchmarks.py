import sys

import pytest
from helpers import ROOT


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="The benchmark reads Linux's memory counters.")
@pytest.mark.parametrize(
    "rival",
    ["plain loop", "ceiling", pytest.param("stock Flower, 1 at once", marks=pytest.mark.lengthy)],
)
def test_a_rival_in_the_speed_benchmark_finishes_its_rounds(rival, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    import speed

    monkeypatch.setitem(speed.SIZES["cpu"], "cnn7", (2, 1))
    monkeypatch.setattr(speed, "BATCH", 2)
    assert len(speed.measure(rival, "cnn7", "cpu")["rounds"]) == 2
