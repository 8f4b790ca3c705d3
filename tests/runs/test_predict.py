import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, random_images, save_image, summary, train
from PIL import Image

from fade_flower import FadeError, load_model, predict
from fade_flower.app.data import own, pictures
from fade_flower.app.data.inputs import Inputs
from fade_flower.app.data.published import load_published
from fade_flower.app.runs import prediction
from fade_flower.app.runs.folder import RunFolder
from fade_flower.app.runs.trained import read_spec

OWN = {"dataset": "folder", "split": "iid", "num-clients": 2, "clients-per-round": 2}
OWN |= {"num-server-rounds": 1, "budgets": "full"}


@pytest.fixture
def run():
    """Trained on the published sample by the first release, with FedBN."""
    return shutil.copytree(ROOT / "tests/runs/format-1", "run")


def assert_are_the_models(found, run, pixels):
    logits = load_model(run)(torch.tensor(pixels).permute(0, 3, 1, 2) / 255)
    classes = summary(run)["images"]["classes"]
    assert [each.label for each in found] == [classes[at] for at in logits.argmax(1)]
    expected = logits.softmax(1).amax(1).tolist()
    assert [each.probability for each in found] == pytest.approx(expected, abs=1e-6)


def pixels_of(inputs, run):
    return np.stack([each.pixels for each in Inputs(inputs, read_spec(RunFolder(run)).shape)])


@pytest.mark.slow
@pytest.mark.parametrize("channels", [1, 3])
def test_files_are_prepared_as_the_cached_training_images(channels):
    noise, exif = random_images(1, (200, 300, 4))[0], Image.Exif()
    exif[0x0112] = 6
    for name, first in (("ant", 0), ("bee", 1)):
        save_image(noise[..., first : first + 3], f"a/{name}/{name}1.jpg")  # Large enough to draft.
        save_image(noise[first:, :, :3], f"a/{name}/{name}2.JPEG", exif=exif)
        save_image(noise[..., first].astype(np.uint16) * 257, f"a/{name}/{name}3.png")
        save_image(noise[first:], f"a/{name}/{name}4.png")
        save_image(noise[:9, :7, first], f"a/{name}/{name}10.bmp")
    run = train("run", OWN | {"data-dir": "a", "image-size": "12x16", "channels": channels})
    cached = own.load_own(own.open_source("a"), read_spec(RunFolder(run))).train.pixels()
    moved = Path("a").rename("moved")
    np.testing.assert_array_equal(pixels_of([str(moved)], run), cached)
    found = predict(run, moved)
    assert [Path(each.input).stem for each in found[:5]] == [f"ant{n}" for n in (1, 2, 3, 4, 10)]
    assert_are_the_models(found, run, cached)


@pytest.mark.slow
@pytest.mark.parametrize("channels", [3, 5])
def test_a_run_from_arrays_takes_arrays_and_files(channels):
    images = random_images(12, (14, 20, channels))
    np.savez("a.npz", x=images, y=["ant", "bee"] * 6)
    run = train("run", OWN | {"data-dir": "a.npz", "image-size": 8})
    cached = own.load_own(own.open_source("a.npz"), read_spec(RunFolder(run))).train.pixels()
    Path("a.npz").unlink()
    np.savez("lone.npz", images[:2].transpose(0, 3, 1, 2) / 255)
    np.savez("named.npz", x_test=images[2:3], y_test=[0])
    found = predict(run, ["lone.npz", Path("named.npz")])
    names = ["lone.npz:arr_0[0]", "lone.npz:arr_0[1]", "named.npz:x_test[0]"]
    assert [each.input for each in found] == names
    assert_are_the_models(found, run, cached[:3])
    save_image(images[0, ..., :3], "a.png")
    if channels == 3:
        np.testing.assert_array_equal(pixels_of(["a.png"], run), cached[:1])
    else:
        with pytest.raises(FadeError, match=r"a\.png: the model takes 5 channels"):
            predict(run, "a.png")


def test_a_published_sets_images_get_its_classes_a_batch_at_a_time(run, monkeypatch):
    pixels = load_published("fashion-mnist-sample", "").test[:7].pixels()
    for number, image in enumerate(pixels):
        save_image(image.repeat(3, axis=2), f"a/{number}.png")
    monkeypatch.setattr(prediction, "BATCH_PIXELS", 3 * 28 * 28)
    assert_are_the_models(predict(run, "a"), run, pixels)

    read, decoded = [], pictures.decoded
    monkeypatch.setattr(pictures, "FILES_A_THREAD", 3)
    monkeypatch.setattr(pictures, "decoded", lambda *given: read.append(0) or decoded(*given))
    counts = [len(read) for _ in prediction.predictions(run, ["a"])]
    assert counts == [3, 3, 3, 6, 6, 6, 7]


def test_every_bad_input_is_named_and_the_rest_are_classified(run, fade, log):
    save_image(random_images(1)[0], "a/good.png")
    Path("a/cut.png").write_bytes(Path("a/good.png").read_bytes()[:99])
    Path("a/gone.jpg").symlink_to("nowhere")
    for name in ("a/notes.txt", "a/._good.png", "a/phone.heic", "text.npz"):
        Path(name).write_text("no image")
    Path("empty").mkdir()
    np.savez("signed.npz", x=np.full((1, 4, 4), -1.0))
    given = ["absent.png", "empty", "text.npz", "signed.npz", "a"]
    error, printed = fade("predict", run, *given, "--json")
    assert [row["input"] for row in json.loads(printed)] == ["a/good.png"]
    title, *lines = error.splitlines()
    assert title == "Error: Cannot classify 7 of the inputs:"
    named = {line.split(":")[0].strip() for line in lines}
    assert named == {*given[:4], "a/cut.png", "a/gone.jpg", "a/phone.heic"}
    assert log.messages == [
        summary(run)["model_note"],
        "Skipped these files, which are not images: a/notes.txt",
    ]


def test_files_that_may_not_be_what_they_seem_get_a_warning(run, log):
    first, second = map(Image.fromarray, random_images(2))
    first.save("film.gif", append_images=[second])
    save_image(np.full((4, 4), 4095, np.uint16), "scan.png")
    assert len(predict(run, "film.gif", "scan.png")) == 2
    assert "Only the first frame of film.gif" in log.text
    assert "scan.png are nearly black" in log.text


def test_odd_names_keep_to_one_line_of_three_columns(run, fade):
    names = ["a\tb\nc.png", os.fsdecode(b"caf\xe9.png"), "e\x1b[2J.png", "猫 [red].png"]
    for name in names:
        save_image(random_images(1)[0], name)
    found = predict(run, *names)
    assert [each.input for each in found] == names
    shown = [r"a\tb\nc.png", r"caf\xe9.png", r"e\x1b[2J.png", names[3]]
    _, label, probability = found[0]
    lines = "".join(f"{name}\t{label}\t{probability:.4f}\n" for name in shown)
    assert fade("predict", run, *names) == (0, lines)
    rows = json.loads(fade("predict", run, *names[:2], "--json")[1])
    same = {"label": label, "probability": pytest.approx(probability)}
    assert rows == [{"input": names[0], **same}, {"input": shown[1], **same}]
    assert "\x1b" not in fade("predict", run, "\x1b[2J.png")[0]


def test_logits_that_are_not_finite_name_no_class(run):
    folder = RunFolder(run)
    tensors = {name: tensor.clone() for name, tensor in folder.read_model().items()}
    tensors["fc2.linear.bias"][0] = torch.inf
    folder.save_model(tensors, folder.model_round())
    save_image(random_images(1)[0], "a.png")
    with pytest.raises(FadeError, match=r"a\.png: the model's logits for it are not finite"):
        predict(run, "a.png")


def test_an_encoder_is_refused(run, fade):
    folder = RunFolder(run)
    folder.write_settings(folder.read_settings().model_copy(update={"strategy": "fedmkd"}))
    error, printed = fade("predict", run, "a.png", "--json")
    assert "fedmkd trains an encoder, which names no classes" in error
    assert not printed
