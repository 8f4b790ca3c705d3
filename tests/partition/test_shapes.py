import pytest
from helpers import tiny

from fade_flower.app.data.loading import load_spec
from fade_flower.core.models.architecture import Architecture
from fade_flower.core.partition import costs, passes, shapes
from fade_flower.core.training.memory_plan import MemoryPlan


@pytest.mark.slow
@pytest.mark.parametrize("model", ["cnn7-small", "vit-small"])
def test_remembering_results_changes_no_cost(monkeypatch, model):
    settings = tiny({"model": model})
    architecture = Architecture(model, load_spec(settings), settings.norm)
    monkeypatch.setattr(passes, "_traces_of", lambda architecture: passes.Traces())
    monkeypatch.setattr(shapes, "_results", {})

    def figures():
        fresh, sliced = costs.Costs(architecture, settings), MemoryPlan(2, sliced=True)
        return fresh.memory(fresh.whole, sliced), fresh.flops(fresh.whole, sliced)

    with monkeypatch.context() as forgetful:
        forgetful.setattr(shapes, "MOST_REMEMBERED", 0)
        expected = figures()
    assert not shapes._results
    assert figures() == expected
    assert shapes._results
