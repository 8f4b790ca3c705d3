"""Code that lives in `__main__`, as a notebook's cells do."""

import linecache
import sys
from pathlib import Path
from types import ModuleType

import pytest
import torch
from helpers import TINY, summary

import fade_flower
from fade_flower import FadeError
from fade_flower.app.code_digests import digests_of_named
from fade_flower.core.options.own_code import by_names

CELL = """
import torch
from torch import nn
WIDTH = 8
class Net(nn.Sequential):
    def __init__(self, classes):
        super().__init__(nn.Flatten(), nn.Linear(64, WIDTH), nn.ReLU(), nn.Linear(WIDTH, classes))
def build(channels, classes):
    return Net(classes)
def load():
    return torch.utils.data.TensorDataset(torch.rand(90, 1, 8, 8), torch.arange(90) % 3)
"""
SMALL = TINY | {"budgets": "full", "num-server-rounds": 1, "split": "iid"}


@pytest.fixture
def cell(monkeypatch):
    """Run a cell as IPython does, which keeps its source in `linecache`."""
    monkeypatch.setitem(sys.modules, "__main__", main := ModuleType("__main__"))

    def run(source):
        name = f"<cell {hash(source)}>"
        monkeypatch.setitem(linecache.cache, name, (0, None, source.splitlines(True), name))
        exec(compile(source, name, "exec"), vars(main))
        return main

    return run


def test_a_run_takes_a_cells_functions_and_notices_when_they_change(cell):
    main = cell(CELL)
    run = fade_flower.run(SMALL, out="run", model=main.build, dataset=main.load, nodes=2)
    assert summary(run)["model"] == "__main__:build"
    assert fade_flower.load_model(run)(torch.rand(1, 1, 8, 8)).shape == (1, 3)
    cell("def unrelated(): ...")
    fade_flower.run(out=run, resume=True, num_server_rounds=2)
    cell(CELL.replace("nn.ReLU()", "nn.ReLU(inplace=False)"))
    with pytest.raises(FadeError, match="model: __main__:build has changed"):
        fade_flower.run(out=run, resume=True, num_server_rounds=3)


def test_what_cannot_be_named_or_sent_is_refused(cell):
    main = cell(CELL)
    with pytest.raises(FadeError, match="model: other processes cannot import __main__"):
        fade_flower.run(SMALL, model=main.build, runtime="ray")
    for thing, words in ((main.Net(3), "not a Net"), (lambda: 0, "<lambda>")):
        with pytest.raises(FadeError, match=words):
            fade_flower.run(SMALL, model=thing)


@pytest.mark.slow
def test_a_comparison_of_a_cells_code_stays_in_this_process(cell):
    main, given = cell(CELL), {k: v for k, v in SMALL.items() if k != "strategy"}
    rows = fade_flower.compare(
        "fedavg", out="c", seeds=2, jobs=2, test="pgd", model=main.build, dataset=main.load, **given
    )
    assert [row["seeds"] for row in rows] == [2]


@pytest.mark.parametrize(
    ("old", "new", "counts"),
    [
        ("WIDTH = 8", "WIDTH = 9", True),
        ("share = 0.5", "share = 0.6", True),
        ("x + 1", "x + 2", True),
        ("loss = 3", "loss = 4", False),
        ("# A note.", "# Another.", False),
    ],
)
def test_what_a_cells_class_uses_counts_as_its_code(cell, old, new, counts):
    source = """WIDTH = 8
loss = 3
class Mine:
    share = 0.5
    @staticmethod
    def helper(x):
        loss = x + 1  # A note.
        return loss * WIDTH
"""
    cell(source)
    before = digests_of_named("__main__:Mine")
    cell(source.replace(old, new))
    assert (digests_of_named("__main__:Mine") != before) == counts


def test_an_object_is_refused_with_what_to_give_and_loggers_may_be_a_list():
    with pytest.raises(FadeError, match=r"^dataset: .* give a function or a class .* not a range"):
        by_names({"dataset": range(3)})
    assert by_names({"loggers": ["wandb", Path]}) == {"loggers": f"wandb, {Path.__module__}:Path"}
