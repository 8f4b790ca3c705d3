import pytest

from fade_flower.core.options.budgets import parse_size
from fade_flower.errors import did_you_mean
from fade_flower.federation.settings.choices import MODELS, STRATEGIES
from fade_flower.federation.settings.schema import FIELDS


@pytest.mark.parametrize(
    ("word", "choices", "meant"),
    [
        ("learing-rate", FIELDS, "learning-rate"),
        ("batchsize", FIELDS, "batch-size"),
        ("ResNet-18", MODELS, "resnet18"),
        ("dogs", ["Cat", "Dog"], "Dog"),
    ],
)
def test_a_slip_gets_a_hint(word, choices, meant):
    assert did_you_mean(word, choices) == f" Did you mean {meant!r}?"


@pytest.mark.parametrize(
    ("word", "choices"),
    [
        *((word, FIELDS) for word in ("scheduler", "lr", "dropout", "num-workers", "gpu")),
        *((word, MODELS) for word in ("resnet50", "vgg19", "mobilenet")),
        *((word, STRATEGIES) for word in ("fedadam", "fedsgd", "fedyogi")),
        ("bird", ["cat", "dog"]),
        ("any", []),
    ],
)
def test_another_word_gets_no_hint(word, choices):
    assert did_you_mean(word, choices) == ""


@pytest.mark.parametrize("typed", ["3.7MiB", "1.3GiB", "50.1MiB", "64MB", "1.5GB", "1.2345MiB"])
def test_a_budget_is_shown_as_it_was_typed(typed):
    assert str(parse_size(typed)) == typed
