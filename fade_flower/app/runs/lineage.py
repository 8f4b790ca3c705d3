"""A run's start-weights may have learnt from its data, which limits what the run can claim."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from fade_flower.app.data import bounds, names
from fade_flower.app.data.bounds import Bounds
from fade_flower.app.runs.fingerprint import FINGERPRINT
from fade_flower.app.runs.folder import RunFolder
from fade_flower.app.runs.privacy_claim import START, UNKNOWN_START
from fade_flower.errors import FadeError
from fade_flower.federation.experiment import Experiment
from fade_flower.federation.settings import Settings

Facts = Mapping[str, Any]
SPARED, TEST_FINGERPRINT = "spared", "test_fingerprint"


def start_facts(experiment: Experiment) -> dict[str, Any]:
    """Return the summary's record of the runs behind this one, and what later runs must know."""
    settings, data = experiment.settings, experiment.data
    # The count has no noise, so a private run withholds it.
    own = {SPARED: data.spared} if data and data.spared and not settings.is_private else {}
    known = {TEST_FINGERPRINT: data.test_fingerprint} if data and data.test_fingerprint else {}
    return own | known | ({START: _start_record(experiment)} if settings.start_weights else {})


def _start_record(experiment: Experiment) -> Facts:
    folder = RunFolder(bounds.start_folder(experiment.settings))
    with suppress(FadeError):  # A bare file says nothing of its past.
        return _record(experiment, folder, folder.read_summary(), folder.read_settings())
    return dict(UNKNOWN_START)


def _record(experiment: Experiment, folder: RunFolder, summary: Facts, then: Settings) -> Facts:
    fingerprint, before = experiment.fingerprint, summary.get(START, UNKNOWN_START)
    is_unchanged = bool(fingerprint) and fingerprint == summary.get(FINGERPRINT)
    is_same = is_unchanged or _is_same_place(then, experiment.settings)
    stored = bounds.stored_bounds(folder.path)
    classes = map(names.key, experiment.architecture.spec.classes)
    shares_classes = not {*classes}.isdisjoint(map(names.key, summary["images"]["classes"]))
    are_own = then.has_own_images and experiment.settings.has_own_images
    is_related = are_own and (is_same or shares_classes)
    may_know_test = before["may_know_test"] or _tests_on_trained(
        experiment, stored, is_unchanged, summary.get(TEST_FINGERPRINT)
    )
    spent = None
    if is_same and (privacy := summary.get("privacy")):
        earlier = before["privacy_spent"] or {"epsilon": 0, "delta": 0}
        spent = {key: privacy[key] + earlier[key] for key in earlier}
    return {
        "may_know_test": is_related and may_know_test,
        SPARED: is_related * (before[SPARED] + summary.get(SPARED, 0) * (not is_unchanged)),
        "trained_plainly": is_same and (before["trained_plainly"] or not then.is_private),
        "privacy_spent": spent,
        "is_all_counted": bool(spent) and (not then.start_weights or before["is_all_counted"]),
    }


def _is_same_place(then: Settings, now: Settings) -> bool:
    if not (then.has_own_images and now.has_own_images):
        return then.dataset.removesuffix("-sample") == now.dataset.removesuffix("-sample")
    if then.loads_dataset or now.loads_dataset:
        return then.dataset == now.dataset
    if not (then.data_dir and now.data_dir):  # The same devices cannot be told from others.
        return then.data_dir == now.data_dir
    first, second = Path(then.data_dir), Path(now.data_dir)
    return first.is_relative_to(second) or second.is_relative_to(first)


def _tests_on_trained(
    experiment: Experiment,
    stored: Mapping[str, tuple[int, int]],
    is_unchanged: bool,
    its_test: str | None,
) -> bool:
    """Say whether our test may hold what a run with these bounds, or with none, trained on."""
    spec, data = experiment.architecture.spec, experiment.data
    if not spec.held_out:  # Two runs that go by position agree only on the very same data.
        return bool(stored) or not is_unchanged
    test = Bounds.of(spec.held_out).test
    if test.any():
        return not stored or bool((test > bounds.in_order(stored, spec.classes).held).any())
    # The user's own test set is safe if that run had it too, and kept its copies out of training.
    if stored:
        is_another = data is not None and data.test_fingerprint != its_test
        return is_another or any(bound for bound, _ in stored.values())
    return data is not None and data.duplicates.not_trained_on > 0
