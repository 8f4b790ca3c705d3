import math
from pathlib import Path

import pytest
import torch
from helpers import checkpoint, metrics, tiny, train, weights

from fade_flower import FadeError, load_model
from fade_flower.app.run_model.experiment import RunExperiment

PREAMBLE = """
import torch
from torch import nn

class Flat(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("gain", torch.tensor(2.0), persistent=False)
    def forward(self, x):
        return self.gain * x.view(len(x), -1)

class Pair(nn.Module):
    def forward(self, x):
        return x, x

class Squeeze(nn.Module):
    def forward(self, x):
        return x.squeeze()

class Loose(nn.Identity):
    def __init__(self):
        super().__init__()
        self.mean = torch.zeros(1)
"""
FLAT_LIST = """
def build(channels, num_classes):
    relu = nn.ReLU()
    return [
        nn.Conv2d(channels, 4, 3), nn.BatchNorm2d(4), relu, nn.MaxPool2d(2),
        nn.Conv2d(4, 4, 3), nn.ReLU6(),
        nn.Conv2d(4, 4, 3), nn.GELU(),
        nn.Conv2d(4, 4, 3), nn.Tanh(), Flat(), nn.Dropout(),
        nn.LazyLinear(16), relu,
        nn.Linear(16, num_classes),
    ]
"""
MINE = {"model": "mine:build"}


def write(source):
    Path("mine.py").write_text(PREAMBLE + source)


def test_a_flat_list_is_cut_before_each_weight_and_features_keep_their_range():
    write(FLAT_LIST)
    experiment = RunExperiment(tiny(MINE))
    assert [layer.name for layer in experiment.architecture.layers] == [
        "0",
        "4",
        "6",
        "8",
        "12",
        "14",
    ]
    inf = math.inf
    bounds = [features.bounds for features in experiment.costs.features]
    assert bounds == [(0, 1), (0, inf), (0, 6), (-inf, inf), (-inf, inf), (0, inf), (-inf, inf)]


@pytest.mark.slow
def test_dropout_and_view_train_alike_on_any_nodes_and_load_again():
    write(FLAT_LIST)
    first, second = train("a", MINE, nodes=1), train("b", MINE, nodes=3)
    assert checkpoint(first) == checkpoint(second)
    model = load_model(first)
    assert len(model) == 15
    assert torch.equal(model[14].weight, weights(first)["14.weight"])
    assert model[10].gain == 2


def test_view_also_works_on_the_reference_path():
    write(FLAT_LIST)
    run = train("a", MINE | {"fast-path": False, "budgets": "cuts=4", "clients-per-round": 6})
    assert [line["failed_clients"] for line in metrics(run)] == [[], []]


def test_a_model_that_changed_since_its_run_is_named():
    write("def build(): return [nn.Flatten(), nn.Linear(784, 10)]")
    run = train("a", MINE | {"budgets": "full"})
    import mine

    mine.build = lambda: [torch.nn.Flatten(), torch.nn.Linear(784, 10, bias=False)]
    with pytest.raises(FadeError, match=r"no longer matches .* at 1\.bias"):
        load_model(run)


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("def build(): return nn.Linear(784, 10)", "its forward fails on 1x28x28 inputs"),
        ("def build(): return 5", "(?s)gives a int, .*returns an nn.Sequential"),
        ("def build(): return [torch.relu]", "its list holds a builtin"),
        ("def build(): return [nn.Flatten()]", "no weights to train"),
        ("build = nn.Sequential()", "a model, not a function"),
        ("def built(): pass", "no function 'build'. Did you mean 'built'"),
        ("def build(width): pass", "(?s)'width'.*may take any of these arguments: channels"),
        ("def build(): return 1 / 0", r"ZeroDivisionError: division by zero \(line 24\)"),
        ("import absent", "cannot import mine: ModuleNotFoundError"),
        (
            "def build(): return [nn.Flatten(), nn.Linear(99, 10)]",
            "layer 1 fails on 1x28x28 inputs",
        ),
        ("def build(): return [nn.Flatten(), nn.Linear(784, 7)]", r"\(7,\), but the data has 10"),
        ("def build(): return [nn.Conv2d(1, 1, 1), Pair()]", "gives a tuple, not one tensor"),
        ("def build(): return [Loose(), nn.Linear(28, 10)]", "0.mean is neither a parameter"),
        ("def build(): return [nn.Linear(28, 28)] * 2", "share weights"),
        ("def build(): return [nn.Conv2d(1, 10, 28), Squeeze()]", "does not have the batch"),
        ("def build(): return [nn.Linear(28, 10), nn.Softmax(1)]", "ends in a Softmax"),
        ("def build(): return [nn.ReLU(True), nn.Linear(28, 10)]", "overwrites its input"),
        ("def build(): return [nn.Linear(2, 2) for _ in range(129)]", "over the limit of 128"),
    ],
)
def test_unusable_models_say_how_to_write_them(source, said):
    write(source)
    with pytest.raises(FadeError, match=said):
        RunExperiment(tiny(MINE))
