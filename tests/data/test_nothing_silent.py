"""Whatever is left out of a user's data, or may be misread, is refused or warned of."""

import io
import os
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from helpers import random_images, save_image, write_tree
from PIL import Image

from fade_flower import FadeError
from fade_flower.app.data import own, pictures
from fade_flower.app.data.loading import load_data, load_device_data
from fade_flower.app.runs.resuming import new_settings
from fade_flower.core.data.samples import DataSpec

OWN = {"dataset": "folder", "num-clients": 2, "clients-per-round": 2, "split": "iid"}
X, Y = random_images(30), np.arange(30) % 3
LATIN_1 = os.fsdecode(b"caf\xe9")


def load(path, **changes):
    return load_data(new_settings(OWN | {"data-dir": path} | changes))


def on_device(path):
    spec = DataSpec((3, 12, 12), ("ant", "bee", "cat"))
    return load_device_data(str(Path(path).resolve()), 0, new_settings(OWN), spec)


def ramp(bits):
    return np.linspace(0, 2**bits - 1, 144).reshape(12, 12).astype(np.uint16)


def save_colour_of_16_bits(values, path):
    """Pillow reads such a PNG, but cannot write one."""
    rows = b"".join(b"\0" + row.repeat(3).astype(">u2").tobytes() for row in values)
    header = b"IHDR" + struct.pack(">2I5B", 12, 12, 16, 2, 0, 0, 0)
    chunks = (
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in (header, b"IDAT" + zlib.compress(rows), b"IEND")
    )
    Path(path).write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(chunks))


WRITERS = [(save_image, "png"), (save_image, "tif"), (save_colour_of_16_bits, "png")]


@pytest.mark.parametrize("bits", [10, 12])
@pytest.mark.parametrize(("save", "suffix"), WRITERS)
def test_few_bits_in_16_are_refused_among_8_bit_images(log, bits, save, suffix):
    write_tree("a")
    save(ramp(bits), f"a/bee/scan.{suffix}")
    with pytest.raises(FadeError, match=r"1 of the 1 16-bit .* nearly black.*bee/scan.*by 16"):
        load("a")
    assert len(on_device("a").train.store) == 30
    assert f"scan.{suffix} (its 16 bits are nearly black" in log.text


@pytest.mark.parametrize(
    ("read", "bits", "warnings"),
    [(load, 12, 2), (load, 14, 2), (load, 16, 0), (on_device, 14, 2), (on_device, 16, 0)],
)
def test_a_dark_16_bit_file_is_warned_of_also_from_the_cache(log, read, bits, warnings):
    write_tree("a")
    for number, depth in enumerate((16, bits, 16)):
        save_image(ramp(depth), f"a/bee/scan{number}.png")
    read("a"), read("a")
    assert log.text.count("1 of the 3 16-bit images") == log.text.count("scan1.png") == warnings


def test_images_decoded_before_a_check_existed_meet_it(monkeypatch):
    save_image(ramp(12), f"{write_tree('a')}/bee/scan.png")
    with monkeypatch.context() as before:
        before.setattr(own, "DECODER_VERSION", own.DECODER_VERSION - 1)
        before.setattr(own.QualityCheck, "notes", lambda self: [])
        load("a")
    with pytest.raises(FadeError, match="nearly black"):
        load("a")


def test_a_tiff_that_says_12_bits_is_scaled_by_that():
    # Width, height, bits, compression, black is 0, and the strip's place and length.
    tags = {256: 2, 257: 1, 258: 12, 259: 1, 262: 1, 273: 8, 279: 3}
    table = b"".join(struct.pack("<2H2I", tag, 4, 1, value) for tag, value in tags.items())
    Path("a.tif").write_bytes(b"II*\0\x0c\0\0\0\xff\xf8\x00\0\x07\0" + table + bytes(4))
    assert pictures.decoded("a.tif", (1, 1, 2)).pixels.ravel().tolist() == [0xFF, 0x80]


@pytest.mark.parametrize("value", [-1000, 70_000])
def test_values_beyond_16_bits_are_not_clipped(value):
    save_image(np.full((12, 12), value, np.int32), f"{write_tree('a')}/ant/scan.tif")
    with pytest.raises(FadeError, match=rf"scan\.tif: its pixels run from {value}"):
        load("a")


def test_tidy_data_with_one_night_picture_gets_no_warning(log):
    save_image(X[0] // 32, f"{write_tree('a')}/ant/night.png")
    np.savez("a.npz", x=X, y=Y, x_test=X[:, ::-1] / 255, y_test=Y)
    load("a"), load("a.npz")
    assert "WARNING" not in log.text


@pytest.mark.parametrize(
    ("arrays", "said"),
    [
        ({"x_eval": X, "y_eval": Y}, "Skipped x_eval, y_eval in"),
        ({"x_train_val": X, "ids": Y}, "Skipped x_train_val, ids in"),
        ({"x_test": X // 32, "y_test": Y}, "30 of the 30 test images"),
        ({"x": X // 4}, "30 of the 30 train images"),
        ({"x": np.concatenate([X[:15], X[15:] / 255])}, "15 of the 30 train images"),
        ({"y": np.eye(4)[Y]}, "has no image of class 3"),
        ({"x_val": X, "y_val": Y % 2}, "has no image of '2'"),
    ],
)
def test_arrays_that_are_unused_or_dark_are_warned_of(log, arrays, said):
    np.savez("a.npz", **{"x": X, "y": Y} | arrays)
    load("a.npz")
    assert said in log.text


@pytest.mark.parametrize(
    ("arrays", "said"),
    [
        ({"train_images": X}, "x and train_images are both for the train set"),
        ({"x_val": X, "y_val": Y, "y_valid": Y}, "y_val and y_valid are both"),
        ({"x": X // 32, "x_test": X, "y_test": Y}, "30 train images .* nearly black"),
        ({"y": [b"caf\xe9", b"dog"] * 15}, r"in y of .* caf\\xe9 has a name that is not UTF-8"),
        ({"y": [LATIN_1, "dog"] * 15}, r"caf\\xe9 has a name that is not UTF-8"),
    ],
)
def test_ambiguous_arrays_are_refused(arrays, said):
    np.savez("a.npz", **{"x": X, "y": Y} | arrays)
    with pytest.raises(FadeError, match=said):
        load("a.npz")


def test_labels_may_be_utf_8_bytes():
    np.savez("a.npz", x=X, y=["caf\u00e9".encode(), b"dog"] * 15)
    assert load("a.npz").spec.classes == ("caf\u00e9", "dog")


@pytest.mark.parametrize("read", [load, on_device])
@pytest.mark.parametrize("folder", ["train/bird", "test/cat"])
@pytest.mark.parametrize("files", [[], ["scan.dcm"]])
def test_a_class_without_images_is_named(log, read, folder, files):
    write_tree("a/train"), write_tree("a/test", ["ant", "bee"])
    Path("a", folder).mkdir()
    for name in files:
        Path("a", folder, name).touch()
    read("a")
    assert f"which hold no images: {Path('a', folder).resolve()}" in log.text


def test_an_empty_client_loose_images_and_further_frames_are_named(log):
    write_tree("a/x/train"), write_tree(f"a/{LATIN_1}"), Path("a/z").mkdir()
    save_image(X[0], "a/top.png"), save_image(X[0], f"a/x/{LATIN_1}.png")
    more = [Image.fromarray(X[1])]
    save_image(X[0], f"a/{LATIN_1}/ant/stack.tif", save_all=True, append_images=more)
    assert len(load("a", split="by-folder").shard_rows) == 2
    for said in ("Skipped 2 files", "a/z", r"several, such as", r"caf\xe9/ant/stack.tif"):
        assert said.encode() in log.text.encode()


def test_images_beside_an_npz_are_named(log):
    save_image(X[0], "a/extra.png"), np.savez("a/all.npz", x=X, y=Y)
    load("a")
    assert "extra.png" in log.text


def test_a_class_must_be_named_in_utf_8_and_a_file_need_not(log):
    save_image(X[0] // 2, f"{write_tree('a')}/ant/{LATIN_1}.png")
    assert len(load("a").train.store) == 31
    write_tree("a", [LATIN_1], seed=1)
    with pytest.raises(FadeError, match=r"the class caf\\xe9 has a name that is not UTF-8"):
        load("a")
    assert len(on_device("a").train.store) == 31
    assert r"caf\xe9 (its name is not UTF-8)" in log.text


def test_all_unreadable_images_are_named_at_once():
    write_tree("a")
    Path("a/ant/empty.jpg").touch(), Path(f"a/cat/{LATIN_1}.png").write_text("?")
    os.truncate("a/bee/3.png", 200), Path("a/cat/gone.png").symlink_to("nowhere")
    with pytest.raises(FadeError, match="Cannot read 4 images") as refusal:
        load("a")
    for name in ("empty.jpg: no known", r"caf\xe9.png", "bee/3.png", "gone.png"):
        assert name in str(refusal.value)


def test_an_image_that_exhausts_memory_says_so(monkeypatch):
    save_image(X[0], "a.png")
    monkeypatch.setattr(pictures, "as_seen", lambda *given: bytearray(2**60))
    with pytest.raises(FadeError, match=r"a\.png: it is too large for the memory"):
        pictures.decoded("a.png", (3, 12, 12))


@pytest.mark.parametrize(("name", "end"), [("a.csv", "file."), ("a.tar.gz", "Unpack it.")])
def test_only_an_archive_is_to_be_unpacked(name, end):
    Path(name).touch()
    with pytest.raises(FadeError) as refusal:
        load(name)
    assert str(refusal.value).endswith(end)


@pytest.mark.parametrize(
    ("where", "flags"),
    [(".", ["--out", LATIN_1]), (".", ["--set", f"data-dir={LATIN_1}"]), (LATIN_1, [])],
)
def test_a_run_refuses_a_path_that_it_cannot_record(fade, monkeypatch, where, flags):
    Path(LATIN_1).mkdir()
    monkeypatch.chdir(where)
    error, _ = fade("run", "--runtime", "local", *flags)
    assert r"caf\xe9 has a name that is not UTF-8" in error


@pytest.mark.parametrize("words", [["report"], ["evaluate"], ["join"], ["run", "--fleet"]])
def test_a_renamed_folder_is_not_called_damaged(fade, words):
    Path(LATIN_1).mkdir()
    assert r"caf\xe9 has a name that is not UTF-8" in fade(*words, LATIN_1)[0]


def test_a_path_is_printed_as_its_own_bytes(fade, monkeypatch):
    monkeypatch.setattr("sys.stdout", printed := io.TextIOWrapper(io.BytesIO(), "utf-8"))
    assert fade("new", LATIN_1)[0] == 0
    printed.flush()
    assert b"Made caf\xe9" in printed.buffer.getvalue()
