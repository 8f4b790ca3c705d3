import os
import shutil
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from helpers import checkpoint, random_images, save_image, summary, train, write_tree
from PIL import Image

from fade_flower import FadeError
from fade_flower.app.data import arrays, pictures, tree
from fade_flower.app.data.device_folders import write_device_folders
from fade_flower.app.data.loading import load_data, load_device_data
from fade_flower.app.runs.resuming import new_settings

OWN = {"dataset": "folder", "num-clients": 2, "clients-per-round": 2, "split": "iid"}


def load(path, **changes):
    changes = {key.replace("_", "-"): value for key, value in changes.items()}
    base = {"dataset": "folder"} if changes.get("split") == "by-folder" else OWN
    return load_data(new_settings({**base, "data-dir": str(path), **changes}))


def read(pixels, name="x.png", shape=(3, 4, 6), **options):
    save_image(pixels, name, **options)
    return pictures.decoded(name, shape).pixels


@pytest.mark.slow
def test_a_messy_folder_trains_the_same_model_as_a_tidy_one():
    grey = random_images(36, (12, 12))
    accented = "caf\u00e9"
    for number, pixels in enumerate(grey):
        role, label = "train" if number < 30 else "test", ("ant", "bee", accented)[number % 3]
        save_image(pixels, f"tidy/{role}/{label}/img{number}.png")
        image = Image.fromarray(pixels)
        messy, suffix = [
            (image.convert("RGB"), "BMP"),
            (image.convert("RGBA"), "PNG"),
            (image.convert("P"), "gif"),
            (Image.fromarray(pixels.astype(np.uint16) * 257), "png"),
            (image.convert("LA"), "Tiff"),
        ][number % 5]
        spelling = unicodedata.normalize("NFD", label.upper()) if role == "test" else label.title()
        save_image(messy, f"messy/export/{role.title()}/{spelling}/IMG{number:03}.{suffix}")
    litter = [".DS_Store", "Train/Ant/Thumbs.db", "Train/Ant/._IMG000.png", "Train/notes.txt"]
    litter += [
        "Train/.ipynb_checkpoints/a.png",
        "__MACOSX/Train/Ant/a.png",
        "Train/Bee/@eaDir/a.jpg",
    ]
    for name in litter:
        Path("messy/export", name).parent.mkdir(parents=True, exist_ok=True)
        Path("messy/export", name).write_text("not an image")
    Path("messy/export/Train/New Folder").mkdir()
    Path("messy/export/Train/Ant/loop").symlink_to(Path("messy/export/Train/Ant").resolve())

    runs = [train(f"{name}-run", OWN | {"data-dir": name}) for name in ("tidy", "messy")]
    assert summary(runs[1])["images"] == {
        "shape": [1, 12, 12],
        "classes": ["Ant", "Bee", "Caf\u00e9"],
    }
    assert checkpoint(runs[0]) == checkpoint(runs[1])


def test_photographs_are_turned_upright():
    pixels, exif = random_images(1, (4, 6, 3))[0], Image.Exif()
    exif[0x0112] = 6  # To be shown turned clockwise.
    assert np.array_equal(read(np.rot90(pixels), exif=exif), pixels)
    with pictures.opened("x.png") as image:
        assert pictures.upright_size(image) == (4, 6)


def test_transparency_is_white_and_other_sizes_are_cropped_not_squeezed():
    assert (read(np.zeros((4, 6, 4), np.uint8)) == 255).all()
    wide = np.zeros((8, 60, 3), np.uint8)
    wide[:, 18:42] = 200
    assert (read(wide) == 200).all()


def test_the_size_is_the_typical_one_and_large_photographs_shrink():
    write_tree("a", shape=(10, 14, 3))
    save_image(random_images(1, (90, 30, 3))[0], "a/ant/odd.jpg")
    assert load("a").spec.shape == (3, 10, 14)
    assert load("a", image_size=8, channels=1).train.pixels().shape[1:] == (8, 8, 1)
    assert load(write_tree("b", count=3, shape=(300, 448, 3))).spec.shape == (3, 150, 224)


def test_by_position_sets_are_disjoint_and_the_test_set_ignores_the_seed():
    write_tree("a", count=20)
    first, second = (load("a", seed=seed, hold_out="position") for seed in (0, 1))
    assert sorted([*first.train.rows, *first.validation.rows, *first.test.rows]) == list(range(60))
    assert first.test.rows.tolist() == second.test.rows.tolist()
    assert first.validation.rows.tolist() != second.validation.rows.tolist()


def test_numbers_sort_as_numbers_and_a_class_may_be_called_train():
    assert load(write_tree("a", ["10", "2", "1"])).spec.classes == ("1", "2", "10")
    assert load(write_tree("b", ["train", "car", "test"])).spec.classes == ("car", "test", "train")


@pytest.mark.parametrize(("train", "test"), [("a/training_set", "a/test_set"), ("a", "a/test")])
def test_other_ways_to_set_a_test_set_aside(train, test):
    write_tree(train)
    write_tree(test, count=2, seed=1)
    data = load("a")
    assert (data.spec.classes, len(data.test)) == (("ant", "bee", "cat"), 6)


def test_train_and_test_without_classes_are_not_classes():
    with pytest.raises(FadeError, match="has no folders of classes"):
        load(write_tree("a", ["train", "test"]))


def test_a_rare_class_keeps_its_only_image():
    write_tree("a", ["bee", "cat"], count=30)
    write_tree("a", ["ant"], count=1)
    assert all(0 in load("a", seed=seed, validation_share=0.5).train.labels for seed in range(3))


def test_uneven_client_folders_are_pointed_out(log):
    write_tree("a/x/train", count=4)
    write_tree("a/x/test", count=1)
    write_tree("a/y", count=4)
    before = load("a", split="by-folder").fingerprint
    assert "The test set has nothing from 1 of 2 clients, such as y" in log.text
    Path("a/y/ant/3.png").rename("a/x/train/ant/3.jpeg")
    assert load("a", split="by-folder").fingerprint != before
    save_image(random_images(1)[0], "a/loose/0.png")
    with pytest.raises(FadeError, match=r"the client .*loose has no classes"):
        load("a", split="by-folder")


def test_images_are_decoded_once_until_a_file_changes(monkeypatch):
    before = load(write_tree("a"))
    assert isinstance(before.train.store, np.memmap)
    with monkeypatch.context() as patch:
        patch.setattr(Image, "open", None)
        assert load("a").fingerprint == before.fingerprint

    # Same size and same modification time, as after `cp -p`.
    file, times = Path("a/ant/0.png"), Path("a/ant/0.png").stat()
    shutil.copyfile("a/bee/1.png", file)
    os.utime(file, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert np.array_equal(load("a").train.store[0], np.asarray(Image.open("a/bee/1.png")))


def test_each_top_folder_is_a_client_and_classes_are_agreed():
    write_tree("a/site10", ["cat"], count=4)
    write_tree("a/site2/train", ["Bee", "cat"], count=3, seed=1)
    write_tree("a/test", ["bee", "cat"], count=1, seed=2)
    write_tree("a/val", ["cat"], count=1, seed=3)
    data = load("a", split="by-folder")
    assert data.spec.classes == ("Bee", "cat")
    assert [np.bincount(data.shard(c).labels).tolist() for c in data.shard_rows] == [[3, 3], [0, 4]]
    with pytest.raises(FadeError, match="has 2 clients' folders with images, not 3"):
        load("a", split="by-folder", num_clients=3)
    with pytest.raises(FadeError, match="set split = 'by-folder'"):
        load("a")


@pytest.mark.parametrize("channels", [1, 3, 5])
def test_device_folders_hold_exactly_the_simulated_shards(channels):
    np.savez("a.npz", x=random_images(60, (8, 8, channels)), y=["a/b", "c", ".."] * 20)
    whole = load("a.npz", split="skew")
    folders = write_device_folders(whole, Path("devices").resolve())
    assert sorted(path.name for path in Path().iterdir()) == ["a.npz", "devices"]
    for client, folder in enumerate(folders):
        own = load_device_data(str(folder), client, new_settings(OWN), whole.spec)
        assert np.array_equal(own.shard(client).pixels(), whole.shard(client).pixels())
        assert np.array_equal(own.shard(client).labels, whole.shard(client).labels)
        assert np.array_equal(own.test.pixels(), whole.test[client::2].pixels())


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (
            lambda: Path("a/train/ant/bad.jpg").write_text("?"),
            r"image .*ant/bad\.jpg: no known format",
        ),
        (lambda: os.truncate("a/train/bee/3.png", 200), r"image .*bee/3\.png: .*truncated"),
        (lambda: write_tree("a/test", ["bees"]), "class 'bees', .* Did you mean 'bee'"),
        (lambda: Path("a/test").mkdir(), "test set .* holds no images"),
        (lambda: shutil.rmtree("a/train"), "found no training images"),
        (lambda: shutil.rmtree("a/train/bee"), "only the class 'ant'"),
        (lambda: write_tree("a/train", ["Q", "q"]), "'Q' and 'q' .* would count as one"),
        (lambda: shutil.rmtree("a"), "does not exist"),
    ],
)
def test_unusable_folders_say_why(spoil, said):
    write_tree("a/train", ["ant", "bee"])
    spoil()
    with pytest.raises(FadeError, match=said):
        load("a")


@pytest.mark.parametrize(
    ("module", "limit", "said"),
    [(tree, "MAX_IMAGES", "holds over 20 files"), (pictures, "MAX_PIXELS", "over 20 pixels")],
)
def test_limits_are_refused(monkeypatch, module, limit, said):
    monkeypatch.setattr(module, limit, 20)
    with pytest.raises(FadeError, match=said):
        load(write_tree("a"))


def test_a_full_disk_is_foreseen(monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=100)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(FadeError, match="Lower image-size"):
        load(write_tree("a"))


PIXELS, LABELS = random_images(30, (6, 8, 3)), np.arange(30) % 3


@pytest.mark.parametrize(
    "content",
    [
        {"x_train": PIXELS, "y_train": LABELS[:, None]},
        {"train_images": PIXELS / 254.9999, "train_labels": LABELS.astype(float)},
        {"X": PIXELS.astype(np.float32), "Y": np.eye(3)[LABELS]},
        {"images": PIXELS.transpose(0, 3, 1, 2), "labels": LABELS.astype(str), "ids": LABELS},
        {"x": np.asfortranarray(PIXELS.astype(">i4")), "y": LABELS + 1},
    ],
    ids=["keras", "unit-floats", "one-hot", "channels-first", "fortran"],
)
def test_arrays_as_people_save_them(monkeypatch, content):
    monkeypatch.setattr(arrays, "BLOCK_BYTES", 1000)
    np.savez_compressed("a.npz", **content)
    data = load("a.npz")
    assert data.spec.shape == (3, 6, 8)
    assert np.array_equal(data.train.store, PIXELS)
    assert np.array_equal(data.train.labels, LABELS[data.train.rows])


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ({"arr_0": PIXELS, "arr_1": LABELS}, "holds arr_0, arr_1. Name the arrays x_train"),
        ({"x": PIXELS, "y": LABELS[1:]}, "30 images for 29 labels"),
        ({"x": PIXELS / 128 - 1, "y": LABELS}, "not yet standardised"),
        ({"x": PIXELS * np.nan, "y": LABELS}, "runs from nan"),
        ({"x": PIXELS.reshape(30, -1), "y": LABELS}, r"has shape \(30, 144\)"),
        ({"x": PIXELS, "y": ["*", "/", "+"] * 10}, "'\\*' and '/' .* would count as one"),
        ({"x": PIXELS // 16, "y": LABELS}, "nearly black"),
        ({"x": PIXELS, "y": LABELS / 2}, "not whole numbers"),
        ({"x": PIXELS, "y": LABELS.astype(object)}, "Python objects"),
    ],
)
def test_unusable_arrays_say_why(content, said):
    np.savez("a.npz", **content)
    with pytest.raises(FadeError, match=said):
        load("a.npz")
