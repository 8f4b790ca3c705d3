import os
import sys

import pytest
from helpers import ROOT

pytestmark = pytest.mark.skipif(
    sys.platform != "linux", reason="The benchmark reads Linux's memory counters."
)


def test_a_program_that_is_quicker_than_the_first_weighing_is_weighed(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from support import stopwatch

    monkeypatch.setattr(stopwatch, "SECONDS_BETWEEN_WEIGHINGS", 600)
    program = "import time; held = b'x' * 50_000_000; print(flush=True); time.sleep(60)"
    log = tmp_path / "log"
    timing = stopwatch.time_rounds([sys.executable, "-c", program], os.environ, log, 1, log)
    assert max(size for _, size in timing.memory) > 50_000_000


@pytest.mark.slow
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
