"""Setting examples aside for the test, for validation and for the server's public set."""

from dataclasses import dataclass, field
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from fade_flower.app.data import bounds
from fade_flower.app.data.bounds import TEST_BUCKETS, Bounds, Numbers, buckets_of
from fade_flower.app.data.content import Keys
from fade_flower.core.data.samples import Dataset, Pairs, Rows, Samples
from fade_flower.core.seeds import rng
from fade_flower.federation.data import splits
from fade_flower.federation.data.duplicates import Duplicates
from fade_flower.federation.data.limits import BUCKETS
from fade_flower.federation.settings import Settings

FEWEST_PUBLIC = 2


class Use(IntEnum):
    """Says what an example is used for.

    Copies whose classes would give them several uses all get the last.
    """

    NONE, TEST, VALIDATION, PUBLIC, TRAINING = range(5)


@dataclass(frozen=True)
class Sets:
    kept: Rows
    """The places, among the dataset's training examples, of those that clients train on."""
    validation: Samples
    test: Samples
    public: Samples | None
    bounds: Pairs = ()
    duplicates: Duplicates = field(default_factory=Duplicates)
    spared: int = 0
    """Examples in the test's buckets that train, since their client or class has no other."""


def set_aside(dataset: Dataset, settings: Settings, *, on_device: bool = False) -> Sets:
    """Return the sets. Those that the user has set aside are not drawn again."""
    has_public = settings.task.has_public_set and not on_device
    if dataset.keys is None or settings.hold_out == "position":
        return _by_position(dataset, settings, has_public)
    return _ByContent(dataset, dataset.keys, settings, on_device).sets(has_public)


class _ByContent:
    def __init__(self, dataset: Dataset, keys: Keys, settings: Settings, on_device: bool) -> None:
        self.dataset, self.settings, self.on_device = dataset, settings, on_device
        self.all_keys, self.keys = keys, keys[dataset.train.rows]
        self.buckets = buckets_of(self.keys)
        # A task that reads no labels treats all examples as one class.
        self.classes = len(dataset.spec.classes) if settings.task.reads_labels else 1
        self.labels = dataset.train.labels * settings.task.reads_labels
        self.test, self.validation = dataset.test, dataset.validation
        self.is_shared = np.isin(self.keys, self._keys_of(self.test, self.validation))
        if self.is_shared.all():  # Then those sets are copies of train/, and set nothing aside.
            self.test = self._without(self.test, self.keys)
            self.validation = self._without(self.validation, self.keys)
            self.is_shared[:] = False

    def sets(self, has_public: bool) -> Sets:
        limits = self._device_bounds() if self.on_device else self._bounds()
        uses = np.full(len(self.keys), Use.TRAINING)
        uses[self.buckets < limits.held[self.labels]] = Use.VALIDATION
        uses[is_tested := self.buckets < limits.test[self.labels]] = Use.TEST
        uses[self.is_shared] = Use.NONE
        if has_public:
            uses[self._public(np.flatnonzero(uses == Use.TRAINING))] = Use.PUBLIC
        distinct, copy_of = np.unique(self.keys, return_inverse=True)
        np.maximum.at(use_of_key := np.zeros(len(distinct), uses.dtype), copy_of, uses)
        # A class that one device cannot train on is left to the others.
        for groups in (self.dataset.owners, None if self.on_device else self.labels):
            if groups is not None:
                use_of_key[copy_of[self._spared(groups, use_of_key[copy_of])]] = Use.TRAINING
        uses = use_of_key[copy_of]

        def having(use: Use) -> Samples:
            return self.dataset.train[np.flatnonzero(uses == use)]

        trained = self.keys[self.is_shared & (uses == Use.TRAINING)]
        test, validation = (self._without(own, trained) for own in (self.test, self.validation))
        given = self.dataset.test, self.dataset.validation
        return Sets(
            np.flatnonzero(uses == Use.TRAINING),
            having(Use.VALIDATION) if validation is None else validation,
            having(Use.TEST) if test is None else test,
            having(Use.PUBLIC) if has_public else None,
            limits.pairs() * (len(self.dataset.spec.classes) // self.classes),
            Duplicates(
                repeated=len(self.keys) - len(distinct),
                not_trained_on=int((uses == Use.NONE).sum()),
                not_held_out=len(self._keys_of(*given)) - len(self._keys_of(test, validation)),
            ),
            spared=int((is_tested & (uses == Use.TRAINING)).sum()),
        )

    def _keys_of(self, *parts: Samples | None) -> Keys:
        rows = [part.rows for part in parts if part is not None]
        return self.all_keys[np.concatenate(rows)] if rows else self.all_keys[:0]

    def _without(self, own: Samples | None, keys: Keys) -> Samples | None:
        """Return the rest of a set of the user's. One that loses everything is to be drawn."""
        if not own:
            return own
        return own[np.flatnonzero(~np.isin(self._keys_of(own), keys))] or None

    def _usual(self) -> Bounds:
        share = self.settings.validation_share * (self.validation is None)
        return Bounds.usual(self.classes, TEST_BUCKETS * (self.test is None), share)

    def _bounds(self) -> Bounds:
        buckets, labels = self.buckets[~self.is_shared], self.labels[~self.is_shared]
        usual, spec = self._usual(), self.dataset.spec
        limits = bounds.fitted(usual, *bounds.ranges(buckets, labels, self.classes))
        if self.validation is None:
            limits = bounds.with_validation(limits, buckets, labels)
        if self.settings.is_private:  # A lowered bound would tell of an example that trains.
            limits = Bounds(*np.maximum(limits, usual))
        most = (
            Bounds.of(spec.held_out)
            if spec.held_out
            else bounds.earlier_bounds(spec.classes, self.settings)
        )
        if self.classes == 1:
            most = Bounds(*np.min(most, axis=1, keepdims=True))

        def has_any(first: Numbers, stop: Numbers) -> bool:
            return bool(((first[labels] <= buckets) & (buckets < stop[labels])).any())

        return bounds.capped(limits, most, has_any)

    def _device_bounds(self) -> Bounds:
        """Return the bounds that the server has agreed, less the sets that this device brings."""
        usual, agreed = self._usual(), self.dataset.spec.held_out
        if not (self.settings.data_is_on_devices and any(test for test, _ in agreed)):
            return usual
        test, held = Bounds.of(agreed)
        if self.test is not None:
            return Bounds(usual.test, np.minimum(usual.held, held))
        return Bounds(test, held if self.validation is None else test)

    def _public(self, rows: Rows) -> Rows:
        """Choose by other digits of the keys, so that the other sets' bounds do not matter."""
        buckets, share = buckets_of(self.keys[rows] // BUCKETS), self.settings.public_share
        bound = share * BUCKETS
        if round(share * len(rows)) >= FEWEST_PUBLIC:
            bound = max(bound, np.sort(buckets)[FEWEST_PUBLIC - 1] + 1)
        return rows[buckets < bound]

    def _spared(self, groups: Numbers, uses: NDArray[np.integer]) -> Rows:
        """Return an example of each class or client that would have nothing to train on."""
        rows = np.flatnonzero(~np.isin(groups, groups[uses == Use.TRAINING]))
        rows = rows[np.lexsort((self.keys[rows], -self.buckets[rows], -uses[rows]))]
        return rows[np.unique(groups[rows], return_index=True)[1]]


def _by_position(dataset: Dataset, settings: Settings, has_public: bool) -> Sets:
    """Draw an even share of each class, which suits data that never changes."""
    kept = np.arange(len(dataset.train))

    def drawn(share: float, purpose: str, seed: int) -> Samples:
        nonlocal kept
        owners = np.zeros_like(kept) if dataset.owners is None else dataset.owners[kept]
        labels = dataset.train.labels[kept] * settings.task.reads_labels
        is_held = splits.hold_out(labels, owners, share, rng(seed, purpose))
        held, kept = kept[is_held], kept[~is_held]
        return dataset.train[held]

    test, validation = dataset.test, dataset.validation
    if test is None:  # Runs that are compared must share their test set, whatever their seeds.
        test = drawn(TEST_BUCKETS / BUCKETS, "test", 0)
    if validation is None:
        validation = drawn(settings.validation_share, "validation", settings.seed)
    seen = 0
    if (keys := dataset.keys) is not None:
        seen = int(np.isin(keys[test.rows], keys[dataset.train.rows[kept]]).sum())
    public = drawn(settings.public_share, "public", settings.seed) if has_public else None
    return Sets(kept, validation, test, public, duplicates=Duplicates(trained_and_tested=seen))
