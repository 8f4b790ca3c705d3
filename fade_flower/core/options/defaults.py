"""What a client's optimiser takes for the options that the user left alone.

`docs/recipes.md` says how the values were tuned.
"""

from collections.abc import Mapping
from contextlib import suppress

from fade_flower.core.options import values
from fade_flower.core.options.fields import Scalar

Given = Mapping[str, object]
"""Options that have not been checked yet."""

# Under the server's Adam the rate matters only to differential privacy, whose clip it must reach.
SGD_RATE, ONE_STEP_RATE = 0.25, 0.5
LONGEST_STEP, UNCLIPPED_RATE = 0.25, 0.07
ADAM_RATES = {"adamw": 0.001, "relative-adamw": 0.03}


def filled_in(given: Given, more: Given) -> dict[str, object]:
    """Return the given options, with `more` wherever they are missing or `auto`."""
    return {**given, **{key: v for key, v in more.items() if values.is_auto(given.get(key))}}


def number_in(given: Given, key: str, otherwise: float = 0) -> float:
    with suppress(ValueError):  # The option itself says what is wrong.
        return values.number(given.get(key))
    return otherwise


def for_the_optimiser(
    given: Given, *, clips: bool = True, is_one_step: bool = False
) -> dict[str, Scalar]:
    """Return its rate, clip and momentum. A lower rate is clipped less, so its step is as long."""
    name = values.plain_name(given.get("optimizer"))
    if rate := ADAM_RATES.get("adamw" if ":" in name else name):
        return {"learning-rate": rate, "gradient-clip": 0, "momentum": 0.9}
    if not clips:
        return {"learning-rate": UNCLIPPED_RATE, "gradient-clip": 0, "momentum": 0.9}
    rate = _sgd_rate(given, ONE_STEP_RATE if is_one_step else SGD_RATE)
    clip = max(1, round(LONGEST_STEP / (number_in(given, "learning-rate") or rate), 2))
    has_one_step = number_in(given, "local-steps") == 1 and not number_in(given, "local-epochs")
    is_stateless = has_one_step and is_one_step
    return {"learning-rate": rate, "gradient-clip": clip, "momentum": 0.9 * (not is_stateless)}


def _sgd_rate(given: Given, usual: float) -> float:
    """Return the default learning rate of SGD.

    The high rate is safe only under its clip, and without a strong pull on the weights.
    """
    clip = number_in(given, "gradient-clip", 1)
    if not clip or number_in(given, "proximal-mu") > 1:
        return UNCLIPPED_RATE
    return usual if clip <= 1 else max(UNCLIPPED_RATE, LONGEST_STEP / clip)
