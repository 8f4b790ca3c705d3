"""An example's key puts it in one of 1,000 buckets, and its class's bounds say which set that is.

The lowest buckets are tested on, the next are for validation, and the rest are trained on. A class
has other bounds than the usual only if it is so small that those would leave a set without it.
More examples can only lower a bound that was raised, which moves nothing out of training. They can
raise a bound that was lowered, so a run never holds out more than the run that it starts from.
"""

import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import TypeAdapter

from fade_flower.app.data import names
from fade_flower.app.data.content import Keys
from fade_flower.core.data.samples import Pairs
from fade_flower.core.files import run_of
from fade_flower.federation.data.limits import BUCKETS, Bucket
from fade_flower.federation.settings import Settings

TEST_BUCKETS = 100
HELD_OUT = "held_out"
"""A run's summary has the two bounds of each class under this key."""
# One in 38,000 classes of this size has nothing in the usual test buckets.
LARGEST_SMALL_CLASS = 100
# A device tells of buckets only in steps of this, which are too coarse to single an example out.
STEP = 50
FULL_RANGE = 0, BUCKETS - 1

Numbers = NDArray[np.int64]


class Bounds(NamedTuple):
    """Holds for each class the first bucket that is not tested on, and the first to train on."""

    test: Numbers
    held: Numbers

    @classmethod
    def of(cls, pairs: Pairs) -> Self:
        return cls(*np.array(pairs, np.int64).T)

    @classmethod
    def usual(cls, classes: int, test: int, validation_share: float) -> Self:
        held = test + math.ceil(round(validation_share * (BUCKETS - test), 6))
        return cls(np.full(classes, test), np.full(classes, held))

    def pairs(self) -> Pairs:
        return tuple(zip(self.test.tolist(), self.held.tolist(), strict=True))


def buckets_of(keys: Keys) -> Numbers:
    return (keys % BUCKETS).astype(np.int64)


def ranges(buckets: Numbers, labels: Numbers, classes: int) -> tuple[Numbers, Numbers]:
    """Return each class's lowest and highest bucket. They are -1 for a class without examples."""
    lowest, highest = np.full(classes, BUCKETS), np.full(classes, -1)
    np.minimum.at(lowest, labels, buckets)
    np.maximum.at(highest, labels, buckets)
    return np.where(highest < 0, -1, lowest), highest


def fitted(usual: Bounds, lowest: Numbers, highest: Numbers) -> Bounds:
    """Return bounds under which each class's highest bucket trains, and its lowest is tested on."""
    is_tested = (lowest < highest) & (usual.test > 0)
    test = np.where(is_tested, np.maximum(usual.test, lowest + 1), usual.test)
    most = np.where(highest < 0, BUCKETS, highest)
    return Bounds(np.minimum(test, most), np.minimum(np.maximum(usual.held, test), most))


def with_validation(bounds: Bounds, buckets: Numbers, labels: Numbers) -> Bounds:
    """Give an empty validation set an example that training, or else the test, can spare."""
    test, held = bounds.test.copy(), bounds.held.copy()
    is_tested = buckets < test[labels]
    if (~is_tested & (buckets < held[labels])).any():
        return bounds
    _, highest = ranges(buckets, labels, len(test))
    if len(spare := np.flatnonzero(~is_tested & (buckets < highest[labels]))):
        row = spare[buckets[spare].argmin()]
        held[labels[row]] = buckets[row] + 1
    elif is_tested.sum() > 1:
        row = np.where(is_tested, buckets, -1).argmax()
        test[labels[row]] = buckets[row]
    return Bounds(test, held)


def capped(bounds: Bounds, most: Bounds, has_any: Callable[[Numbers, Numbers], bool]) -> Bounds:
    """Hold out no more than `most`, unless a set would then be empty.

    `has_any` says whether any example lies from its class's first bucket up to the second.
    """
    test = np.minimum(bounds.test, most.test)
    test = test if has_any(0 * test, test) else bounds.test
    held = np.maximum(test, np.minimum(bounds.held, most.held))
    return Bounds(test, held if has_any(test, held) else bounds.held)


def told_ranges(keys: Keys, labels: Numbers, classes: int) -> Pairs:
    """Return what a device says of each class: buckets that its examples are sure to reach."""
    lowest, highest = ranges(buckets_of(keys), labels, classes)
    lowest[lowest == highest.max()] = BUCKETS - 1  # The device may need that example to train on.
    pairs = zip(lowest.tolist(), highest.tolist(), strict=True)
    return tuple(
        FULL_RANGE if high < 0 else (low // STEP * STEP + STEP - 1, high // STEP * STEP)
        for low, high in pairs
    )


def agreed_bounds(
    told: Iterable[tuple[str, tuple[int, int]]], classes: Sequence[str], settings: Settings
) -> Pairs:
    """Return the bounds for all devices, which must be the same for copies to be in one set."""
    number = {names.key(name): at for at, name in enumerate(classes)}
    lowest, highest = np.full(len(classes), BUCKETS), np.full(len(classes), -1)
    for name, (low, high) in told:
        at = number[names.key(name)]
        lowest[at], highest[at] = min(lowest[at], low), max(highest[at], high)
    usual = Bounds.usual(len(classes), TEST_BUCKETS, settings.validation_share)
    most = earlier_bounds(classes, settings)
    return capped(fitted(usual, lowest, highest), most, lambda a, b: bool((a < b).any())).pairs()


def earlier_bounds(classes: Sequence[str], settings: Settings) -> Bounds:
    """Return the bounds of the resumed run, or else of the run that gives the start-weights."""
    own = stored_bounds(Path(settings.output_dir)) if settings.resume else {}
    stored = own or (stored_bounds(start_folder(settings)) if settings.start_weights else {})
    return in_order(stored, classes)


def in_order(stored: Mapping[str, tuple[int, int]], classes: Sequence[str]) -> Bounds:
    """Return the bounds of these classes. Any bucket of an unknown class may be held out."""
    known = {names.key(name): pair for name, pair in stored.items()}
    return Bounds.of(tuple(known.get(names.key(name), (BUCKETS, BUCKETS)) for name in classes))


def start_folder(settings: Settings) -> Path:
    """Return the folder that says where the start-weights came from, if they are a run's."""
    return run_of(Path(settings.start_weights))


def stored_bounds(folder: Path) -> dict[str, tuple[int, int]]:
    """Return a run's bounds. There are none if it is no run, or did not go by content."""
    try:
        stored = json.loads((folder / "summary.json").read_bytes())[HELD_OUT]
        return TypeAdapter(dict[str, tuple[Bucket, Bucket]]).validate_python(stored)
    except (OSError, ValueError, KeyError, TypeError):
        return {}
