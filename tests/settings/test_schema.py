import tomllib

import pytest
from helpers import ROOT
from hypothesis import given
from hypothesis import strategies as st

from fade_flower import FadeError
from fade_flower.app.data.published import CATALOGUE, SAMPLE
from fade_flower.core.models.backbones import SHIPPED
from fade_flower.core.options.budgets import Bytes, Cuts, Modules, parse_size, size_text
from fade_flower.federation.settings import Settings, choices
from fade_flower.federation.settings.schema import DEFAULTS
from fade_flower.federation.strategies import choice


@pytest.mark.parametrize(
    ("key", "typed", "meant"),
    [
        ("epsilon", "8/255", 8 / 255),
        ("epsilon", " 8 / 255 ", 8 / 255),
        ("epsilon", 0, 0.0),
        ("num-server-rounds", "5", 5),
        ("num-server-rounds", 5.0, 5),
        ("learning-rate", "1e-2", 0.01),
        ("validation-share", "15%", 0.15),
        ("model", " CNN7_Small ", "cnn7-small"),
        ("model", "./models/mine.py:build", "models.mine:build"),
        ("fast-path", "False", False),
        ("feature-epsilon", "0.5, conv3: 1/4", "0.5, conv3: 0.25"),
        ("head-decay", "conv2:0.1", "auto, conv2: 0.1"),
        ("budgets", "2 modules", "100%:2-modules"),
        ("budgets", "0.25: Full, 3/4 : 64 MB,", "25%:full, 75%:64MB"),
    ],
)
def test_values_are_read_as_meant(key, typed, meant):
    assert Settings.read({key: typed}).written()[key] == meant


@pytest.mark.parametrize(
    ("typed", "budget"),
    [
        ("64MiB", Bytes(64 * 1024 * 1024)),
        ("64 mib", Bytes(64 * 1024 * 1024)),
        ("64Mi", Bytes(64 * 1024 * 1024)),
        ("64 MB", Bytes(64_000_000)),
        ("1.5g", Bytes(1_500_000_000)),
        ("1000B", Bytes(1000)),
        ("3-modules", Modules(3)),
        ("cuts=conv2+conv4", Cuts(("conv2", "conv4"))),
    ],
)
def test_budgets(typed, budget):
    assert Settings.read({"budgets": typed}).budgets.shares == ((1, budget),)


@given(st.integers(1, 2**45))
def test_sizes_survive_writing_and_needs_round_up(size):
    assert parse_size(str(Bytes(size))).size == size
    assert size <= parse_size(size_text(size)).size <= size * 1.01 + 2**17


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"num-client": 5}, "num-client: no such setting. Did you mean 'num-clients'"),
        ({"model": "vgg-11"}, "model: 'vgg-11' is unknown. Did you mean 'vgg11'"),
        ({"model": "mine.py"}, "model: .*my_model:build"),
        ({"learning-rate": float("nan")}, "learning-rate: nan is not a finite"),
        ({"learning-rate": "0,05"}, "learning-rate: '0,05' is not a number"),
        ({"learning-rate": True}, "learning-rate: True is not a number"),
        ({"num-clients": "1.000"}, "num-clients: '1.000' is ambiguous"),
        ({"num-clients": 2.5}, "num-clients: 2.5 is not a whole number"),
        ({"num-clients": 10**9}, "num-clients: should be less than or equal to 1000000"),
        ({"clients-per-round": 101}, "clients-per-round: 101 is more .* Choose 100 or fewer"),
        ({"batch-size": 1}, "batch-size: should be greater than or equal to 2"),
        ({"epsilon": 8}, "epsilon: .*did you mean 8/255"),
        ({"epsilon": "1/0"}, "epsilon: '1/0' is not a number"),
        ({"feature-epsilon": "0,06"}, "feature-epsilon: .*point for decimals"),
        ({"head-decay": -1}, "head-decay: -1 is negative"),
        ({"budgets": "20%:full, 70%:2-modules"}, "budgets: the shares add up to 90%"),
        ({"budgets": "120%:full, -20%:2-modules"}, "budgets: a share is negative"),
        ({"budgets": "100%:ful"}, "budgets: 'ful' is not a budget. Did you mean 'full'"),
        ({"budgets": "100%:64"}, "budgets: '64' is not a size"),
        ({"budgets": "100%:1,5 GB"}, "budgets: .*point for decimals"),
        ({"budgets": "auto"}, "budgets: 'auto' is for a device"),
        ({"data-dir": "images"}, "data-dir: the shipped sample would not use it"),
        ({"data-dir": "C:\temp"}, "data-dir: .*single quotes"),
        ({"split": "by-folder"}, "split: this choice needs dataset = 'folder'"),
        ({"dataset": "folder", "image-size": 5000}, "image-size: each side must be from 1 to 1024"),
        ({"seed": -1, "norm": "bach"}, "(?s)seed: .*\nnorm: .*'batch'"),
    ],
)
def test_wrong_settings_are_named(given, said):
    with pytest.raises(FadeError, match=said):
        Settings.read(given)


def test_written_settings_read_back_equal():
    settings = Settings.read(
        {
            "dataset": "folder",
            "image-size": "48 x 64",
            "budgets": "1/3:full, 1/3:1.5g, 1/3:cuts=conv1",
            "feature-epsilon": "4/255, conv2: 3/255",
        }
    ).resolved()
    assert settings.image_size == (48, 64)
    assert Settings.read(settings.written()) == settings


def test_the_radius_follows_the_dataset():
    assert Settings().radius == 0.15
    assert Settings.read({"dataset": "cifar10"}).radius == 8 / 255


def test_every_choice_has_its_code():
    assert set(choices.MODELS) == set(SHIPPED)
    assert set(choices.STRATEGIES) == set(choice.SHIPPED)
    assert set(choices.DATASETS) == {*CATALOGUE, SAMPLE, "folder", "table"}


def test_pyproject_lists_every_default():
    pyproject = tomllib.loads((ROOT / "pyproject.toml").read_text())
    assert pyproject["tool"]["flwr"]["app"]["config"] == DEFAULTS
