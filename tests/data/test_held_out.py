"""An example's set follows from its content."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from helpers import random_images, save_image, write_tree
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from fade_flower.app.data import bounds
from fade_flower.app.data.content import image_key, text_key
from fade_flower.app.data.held_out import set_aside
from fade_flower.app.data.loading import load_data, load_device_data
from fade_flower.app.data.reader import Reader
from fade_flower.core.data.images import Images
from fade_flower.core.data.samples import Dataset, DataSpec
from fade_flower.federation.data.duplicates import Duplicates
from fade_flower.federation.settings import Settings

CLASSES = ("a", "b", "c")
ON_DEVICES = Settings.read({"dataset": "folder"})
WITHOUT_LABELS = Settings.read({"strategy": "fedmkd"})
KEYS = st.integers(0, 999).map(lambda n: (n + 1) * 0x9E3779B97F4A7C15 % 2**64)
# An example is its key, its class and its client.
EXAMPLES = st.lists(st.tuples(KEYS, st.integers(0, 2), st.integers(0, 3)), min_size=1, max_size=60)


def dataset_of(examples, test=(), held_out=()):
    keys, labels, owners = zip(*examples, *test, strict=True)
    everything, count = (
        Images.of(np.zeros((len(keys), 1, 1), np.uint8), np.array(labels)),
        len(examples),
    )
    return Dataset(
        DataSpec((1, 1, 1), CLASSES, held_out),
        everything[:count],
        everything[count:] if test else None,
        owners=np.array(owners[:count]),
        keys=np.array(keys, np.uint64),
    )


def keys_by_set(dataset, run=ON_DEVICES, **options):
    """The keys that are trained on, those for validation, and those for the test."""
    sets = set_aside(dataset, run, **options)
    parts = dataset.train[sets.kept], sets.validation, sets.test
    return [set(dataset.keys[part.rows].tolist()) for part in parts]


def in_one_client(examples):
    return [(key, key % 3, 0) for key, _, _ in examples]


def test_the_lowest_buckets_are_held_out_and_small_classes_get_bounds_of_their_own():
    usual = [(bucket, 0, 0) for bucket in (0, 99, 100, 189, 190, 999)]
    small, lone = [(1640, 1, 0), (1370, 1, 0), (1800, 1, 0)], [(2030, 2, 0)]
    dataset = dataset_of(usual + small + lone)
    assert keys_by_set(dataset) == [{190, 999, 1640, 1800, 2030}, {100, 189}, {0, 99, 1370}]
    assert set_aside(dataset, ON_DEVICES).bounds == ((100, 190), (371, 371), (30, 30))
    private = Settings.read({"dp-epsilon": 1, "norm": "group"})
    assert keys_by_set(dataset, private) == keys_by_set(dataset)
    assert set_aside(dataset, private).bounds[2] == (100, 190)


@settings(max_examples=150)
@given(EXAMPLES, st.sampled_from([ON_DEVICES, WITHOUT_LABELS]), st.randoms())
def test_copies_share_a_set_and_everyone_trains_in_any_order(examples, run, random):
    examples += [(key, (label + 1) % 3, 3 - owner) for key, label, owner in examples[:3]]
    sets = set_aside(dataset := dataset_of(examples), run)
    parts = [dataset.train[sets.kept], sets.validation, sets.test, *filter(None, [sets.public])]
    assert sorted(np.concatenate([part.rows for part in parts])) == list(range(len(examples)))
    assert sum(len(set(dataset.keys[part.rows])) for part in parts) == len(set(dataset.keys))
    assert set(dataset.owners[sets.kept]) == set(dataset.owners)
    assert run is WITHOUT_LABELS or set(parts[0].labels) == set(dataset.train.labels)
    random.shuffle(examples)
    other_seed = run.model_copy(update={"seed": 7})
    assert keys_by_set(dataset_of(examples), other_seed) == keys_by_set(dataset, run)


@given(st.lists(st.integers(0, 999), min_size=15, max_size=15, unique=True), st.integers(3, 5))
def test_every_class_of_three_examples_or_more_is_tested(buckets, size):
    examples = [(bucket, at % 3, 0) for at, bucket in enumerate(buckets[: 3 * size])]
    sets = set_aside(dataset_of(examples), ON_DEVICES)
    assert set(sets.test.labels) == {0, 1, 2}
    assert len(sets.validation)


@settings(max_examples=150)
@given(EXAMPLES, EXAMPLES)
def test_more_examples_move_none_out_of_training(first, more):
    """Even without the first run's bounds, as long as none of them was lowered."""
    seeds = [(3000 + bucket + label, label, 0) for label in range(3) for bucket in (150, 990)]
    first = in_one_client(first) + seeds
    trained, _, _ = keys_by_set(dataset_of(first))
    assert trained <= keys_by_set(dataset_of(first + in_one_client(more)))[0]


@settings(max_examples=150)
@given(EXAMPLES, EXAMPLES, st.floats(0.01, 0.5))
def test_no_run_holds_out_what_the_one_before_it_trained_on(first, more, share):
    """Also for classes of one example, after removals, and with a larger validation-share."""
    lasting = [(3000, 0, 0), (3102, 0, 0), (3999, 0, 0)]
    earlier = dataset_of(in_one_client(first) + lasting)
    stored = set_aside(earlier, ON_DEVICES).bounds
    later = dataset_of(in_one_client(first[2:] + more) + lasting, held_out=stored)
    run = ON_DEVICES.model_copy(update={"validation_share": share})
    _, validation, test = keys_by_set(later, run)
    assert not keys_by_set(earlier)[0] & (validation | test)
    # Nodes are sent the bounds that the server found, and must find the same sets.
    sent = replace(later, spec=replace(later.spec, held_out=set_aside(later, run).bounds))
    assert keys_by_set(sent, run) == keys_by_set(later, run)


@settings(max_examples=100)
@given(st.lists(EXAMPLES, min_size=2, max_size=4))
def test_no_device_trains_on_what_another_holds_out(devices):
    held = [[*in_one_client(own + devices[0][:4]), (3999, 0, 0)] for own in devices]
    told = []
    for dataset in map(dataset_of, held):
        ranges = bounds.told_ranges(dataset.keys, dataset.train.labels, 3)
        told += [(CLASSES[label], ranges[label]) for label in set(dataset.train.labels)]
    agreed = bounds.agreed_bounds(told, CLASSES, ON_DEVICES)
    sets = [keys_by_set(dataset_of(own, held_out=agreed), on_device=True) for own in held]
    trained, validation, test = (set().union(*each) for each in zip(*sets, strict=True))
    assert not trained & (validation | test)
    for label in range(3):
        own = {key for examples in held for key, its, _ in examples if its == label}
        assert not own or own & trained
        assert len({key % 1000 // bounds.STEP for key in own}) < 2 or own & test


def test_what_the_users_test_set_shares_with_training_is_not_trained_on():
    train = [(key, key % 2, 0) for key in (50, 51, 500, 501, 600, 601)] + [(700, 2, 0), (800, 2, 0)]
    test = [(500, 0, 0), (601, 0, 0), (700, 2, 0), (800, 2, 0), (900, 1, 0)]
    dataset = dataset_of([*train, (500, 0, 0)], test)
    # The last class cannot spare both of its examples.
    assert keys_by_set(dataset) == [{501, 600, 800}, {50, 51}, {500, 601, 700, 900}]
    assert set_aside(dataset, ON_DEVICES).duplicates == Duplicates(1, 4, 1)
    assert keys_by_set(dataset_of(train, train)) == keys_by_set(dataset_of(train))
    by_position = ON_DEVICES.model_copy(update={"hold_out": "position", "validation_share": 0.01})
    assert set_aside(dataset_of(train, train), by_position).duplicates.trained_and_tested == 7


def test_keys_tell_other_content_apart_and_nothing_else():
    [image] = random_images(1, (4, 6, 3))
    changed, alpha = image.copy(), np.full((4, 6, 1), 254, np.uint8)
    changed[3, 5, 2] ^= 1
    others = image, changed, image.reshape(6, 4, 3), np.dstack([image, alpha]), image[..., :1]
    assert len(set(map(image_key, others))) == 5
    assert image_key(np.dstack([image, alpha + 1])) == image_key(image)
    assert (
        text_key("café au\r\nlait ") == text_key("cafe\u0301  au\nlait") != text_key("café aulait")
    )


def own(data_dir, **more):
    given = {"dataset": "folder", "data-dir": str(data_dir), "split": "iid"}
    return Settings.read(given | {"num-clients": 1, "clients-per-round": 1} | more)


def colours(data):
    """Each set's images, which in these tests are known by the value of their one colour."""
    parts = data.train, data.validation, data.test
    return [sorted(part.pixels()[:, 0, 0, 0].tolist()) for part in parts]


def test_names_formats_and_settings_move_no_image(tmp_path):
    greys = np.arange(100, 220, dtype=np.uint8).reshape(-1, 1, 1) * np.ones((40, 40), np.uint8)
    labels, lines = np.arange(120) % 2, ["file,label"]
    forms = [("RGB", "bmp"), ("P", "gif"), ("RGBA", "png"), ("LA", "png"), ("L", "tiff")]
    for at, (grey, label) in enumerate(zip(greys, labels, strict=True)):
        save_image(grey, tmp_path / f"plain/{label}/{at}.png")
        mode, suffix = forms[at % 5]
        name = f"{'xy'[at < 60]}/{999 - at}.{suffix}"  # In other classes, too.
        save_image(Image.fromarray(grey).convert(mode), tmp_path / "mixed" / name)
        lines.append(f"mixed/{name},{label}")
    (tmp_path / "table.csv").write_text("\n".join(lines))
    np.savez(tmp_path / "grey.npz", x=greys[::-1], y=labels)
    np.savez(tmp_path / "floats.npz", x=np.stack([greys] * 3, axis=1) / 255, y=labels)

    expected = colours(first := load_data(own(tmp_path / "plain")))
    assert min(map(len, expected)) > 5
    other_run = {"seed": 3, "image-size": 8, "channels": 3}
    for name in ("mixed", "grey.npz", "floats.npz"):
        assert colours(load_data(own(tmp_path / name, **other_run))) == expected
    assert colours(load_data(own(tmp_path / "table.csv", dataset="table"))) == expected
    on_device = load_device_data(
        str(tmp_path / "mixed"), 0, ON_DEVICES, DataSpec((1, 5, 5), ("x", "y"))
    )
    assert colours(on_device) == expected
    assert first.duplicates == Duplicates()


def test_a_large_jpeg_is_a_duplicate_of_its_png(tmp_path):
    write_tree(tmp_path / "train")
    save_image(random_images(1, (200, 200, 3))[0], photograph := tmp_path / "train/ant/photo.jpg")
    with Image.open(photograph) as image:
        save_image(image, tmp_path / "test/ant/copy.png")
    data = load_data(own(tmp_path, **{"image-size": 8}))
    assert data.duplicates == Duplicates(not_trained_on=1)
    assert len(data.train) + len(data.validation) == 30


def test_a_device_tells_only_of_its_small_classes_and_coarsely(tmp_path):
    images = random_images(104, (2, 2, 3))
    np.savez(tmp_path / "own.npz", x=images, y=[0] * 101 + [1] * 3)
    buckets = [int.from_bytes(image_key(image), "little") % 1000 for image in images[101:]]
    large, (low, high) = Reader().holdings(str(tmp_path / "own.npz"), {}).ranges
    assert large == (0, 999)
    assert (low % 50, high % 50) == (49, 0)
    assert 0 <= low - min(buckets) < 50
    assert 0 <= max(buckets) - high < 50


@pytest.mark.parametrize("name", ["", "model.safetensors"])
def test_start_weights_bring_their_runs_bounds(tmp_path, name):
    data_dir = write_tree(tmp_path / "images", count=40)
    Path(tmp_path, "summary.json").write_text(json.dumps({"held_out": {"BEE": [0, 0]}}))
    data = load_data(own(data_dir, **{"start-weights": str(tmp_path / name)}))
    assert {*data.test.labels, *data.validation.labels} == {0, 2}
