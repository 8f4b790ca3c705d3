import pytest
from helpers import ROOT


@pytest.mark.slow
def test_the_benchmark_of_the_host_times_every_stage_on_the_gpus_path(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    import host

    monkeypatch.setattr(host, "ROUNDS", 3)
    few = {"num-server-rounds": 3, "clients-per-round": 2, "local-steps": 1, "attack-steps": 1}
    times = host.measure(host.THIN | few)
    assert times.keys() == host.STAGES.keys()
    assert min(times.values()) > 0
