"""An option reaches a client as what it was, or is refused."""

import datetime
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import all_in, metrics, train

from fade_flower import FadeError
from fade_flower.core.options.as_json import MOST_VALUES
from fade_flower.core.options.choices import Choice
from fade_flower.core.options.sources import with_plain_keys
from fade_flower.core.options.values import options

SOURCE = """
import numpy as np, torch
from fade_flower.parts import Objective
from fade_flower.strategies import Fade

class Scaled(Objective):
    def __init__(self, parts=np.ones(1), factor=torch.ones(()), more=0):
        self.value = float(parts.sum()) * factor.square() + more
    def loss(self, model, inputs, labels):
        return 0 * model(inputs).sum() + self.value

class Mine(Fade):
    def choose_objective_options(self, server_round, client):
        return {"parts": np.arange(3), "factor": torch.tensor(2.0), "more": np.float32(0.5)}
"""


class Holder:
    def __init__(self, value):
        self.value = value


def arrived(value):
    choice = Choice("holder").with_options({"value": value}).with_options({})
    return choice.build("objective", {"holder": Holder}, Holder).value


@pytest.mark.parametrize(
    "value",
    [
        *(np.float32(0.1), np.float64(0.1), np.int64(2**60 + 1), np.True_, float("inf"), None),
        np.arange(6, dtype=np.float16).reshape(2, 3).T,
        np.zeros((0, 3), bool),
        np.array(3),
        torch.tensor([[0.1], [0.2]], dtype=torch.bfloat16),
        torch.tensor(7),
        {1: (2, [np.uint8(3)]), "@": {(1, 2): "text"}},
        datetime.date(2020, 1, 2),
    ],
    ids=repr,
)
def test_it_arrives_with_its_type_shape_and_values(value):
    assert (type(got := arrived(value)), repr(got)) == (type(value), repr(value))


@pytest.mark.parametrize(
    "value",
    [Path("a"), len, {1}, 1j, np.array(["a"]), np.ma.array([1]), [torch.ones(1).to_sparse()]],
    ids=range(7),
)
def test_what_cannot_travel_is_refused_by_its_name(value):
    with pytest.raises(FadeError, match="The option value holds a"):
        arrived(value)


def test_a_large_array_is_refused():
    with pytest.raises(FadeError, match="over the limit"):
        arrived(np.zeros(MOST_VALUES + 1))


def test_a_settings_options_take_numpys_numbers_and_refuse_arrays():
    given = {"attack-options": {"a": np.float32(0.5), "b": [np.int64(2)]}}
    assert options(with_plain_keys(given, "")["attack-options"]) == {"a": 0.5, "b": [2]}
    with pytest.raises(FadeError, match=r"model-options: .* no ndarray"):
        with_plain_keys({"model-options": {"a": np.ones(2)}}, "")


def test_an_objective_computes_with_what_the_strategy_chose():
    Path("mine.py").write_text(SOURCE)
    given = all_in(2, strategy="mine:Mine", objective="mine:Scaled", budgets="full")
    [line] = metrics(train("run", given | {"num-server-rounds": 1}))
    assert line["loss"] == pytest.approx((0 + 1 + 2) * 2**2 + 0.5)
