"""`fade fleet publish`, and `fade predict` with what it writes."""

import shutil
import sys
import zipfile
from pathlib import Path

import psutil
import pytest
import torch
from helpers import ROOT, random_images, save_image, train
from safetensors.torch import load_file, save_file
from texts import of_text

from fade_flower import FadeError, load_model, predict
from fade_flower.app.runs import prediction
from fade_flower.app.runs.published import PublishedModel
from fade_flower.fleet import kit
from fade_flower.fleet.device.models import Models
from fade_flower.fleet.folders import DeviceFolder, ServerFolder
from fade_flower.fleet.publications import Published

DEVICE, MODEL = Path("f/device-0"), Path("f/device-0/state/model")


@pytest.fixture
def run():
    return shutil.copytree(ROOT / "tests/runs/format-1", Path("run"))


@pytest.fixture
def publish(fade, monkeypatch):
    """Publish a run, and let the device take it. Return the names of its files."""
    kit.create(Path("f").resolve(), ["localhost"], 1, devices=1)
    monkeypatch.setattr("fade_flower.core.disks.is_memory", lambda folder: False)

    def call(*words):
        assert fade("fleet", "publish", "f", *words)[0] == 0
        published = Published(ServerFolder.find(Path("f")))
        models = Models(DeviceFolder.read(DEVICE, {"memory-limit": "40GiB"}))
        models.accept(published.signed())
        models.install(models.publication.model, lambda asked: published.piece(**dict(asked)))
        return sorted(each.name for each in MODEL.iterdir())

    return call


@pytest.fixture
def photos():
    for number, pixels in enumerate(random_images(5)):
        save_image(pixels, f"photos/{number}.png")
    return "photos"


def assert_same(found, expected):
    assert [each[:2] for each in found] == [each[:2] for each in expected]
    assert [each[2] for each in found] == pytest.approx([each[2] for each in expected], abs=1e-5)


def test_a_device_predicts_as_the_run_does(run, publish, photos):
    with pytest.raises(FadeError, match="no model has reached this device"):
        predict(DEVICE, photos)
    assert publish(run) == ["model.json", "weights.safetensors"]
    assert load_file(MODEL / "weights.safetensors").keys() == load_model(run).state_dict().keys()
    expected = predict(run, photos)
    shutil.rmtree(run)
    assert_same(predict(DEVICE, photos), expected)
    assert_same(predict(MODEL, photos), expected)


@pytest.mark.slow
def test_a_device_classifies_texts_without_the_encoders_folder(publish):
    run = train("run", of_text() | {"num-server-rounds": 1, "trainable": "lora"})
    publish(run)
    shutil.rmtree("encoder")
    assert_same(predict(DEVICE, "lost card", "fee"), predict(run, "lost card", "fee"))


@pytest.mark.slow
def test_an_export_travels_with_each_later_model_until_it_is_dropped(run, publish):
    assert "export.pt" in publish(run, "--export", "pt")
    pixels = torch.rand(3, 1, 28, 28)
    torch.testing.assert_close(torch.jit.load(MODEL / "export.pt")(pixels), load_model(run)(pixels))
    assert "export.pt" in publish(run)
    assert "export.pt" not in publish(run, "--export", "none")


@pytest.mark.slow
def test_a_model_of_ones_own_brings_its_code(publish, photos):
    Path("parts").mkdir()
    Path("parts/middle.py").write_text("from torch.nn import Tanh as Middle")
    Path("mine.py").write_text(
        "from torch import nn\nfrom parts.middle import Middle\ndef build(classes):\n"
        "    return [nn.Flatten(), nn.Linear(784, 8), Middle(), nn.Linear(8, classes)]"
    )
    Path("unrelated.py").touch()
    run = train("run", {"model": "mine:build", "num-server-rounds": 1, "budgets": "full"})
    publish(run)
    expected = predict(run, photos)
    assert "unrelated.py" not in zipfile.ZipFile(MODEL / "code.zip").namelist()
    shutil.rmtree("parts")
    Path("mine.py").write_text("")
    del sys.modules["mine"].build, sys.modules["parts.middle"]
    assert_same(predict(DEVICE, photos), expected)


def test_a_low_limit_makes_the_batches_smaller(run, publish, photos, monkeypatch, log):
    publish(run)
    sizes, logits = [], prediction._logits
    monkeypatch.setattr(prediction, "_logits", lambda m, b: sizes.append(len(b)) or logits(m, b))
    predict(MODEL, photos)
    assert "limit" not in log.text
    file = DEVICE / "device.toml"
    file.write_text(file.read_text().replace('memory-limit = "auto"', 'memory-limit = "50MiB"'))
    predict(DEVICE, photos)
    assert sizes == [5, 1, 1, 1, 1, 1]
    assert "above the limit of 50MiB" in log.text


def test_the_weights_leave_the_memory_after_use_and_outlast_their_folder(run, publish):
    publish(run)
    model, weights = PublishedModel.read(MODEL).model(), str(MODEL.resolve())
    before = model(pixels := torch.rand(2, 1, 28, 28))
    assert [m.rss for m in psutil.Process().memory_maps() if m.path.startswith(weights)] == [0]
    shutil.rmtree(weights)
    assert model(pixels).equal(before)


@pytest.mark.parametrize("name", ["model.json", "weights.safetensors"])
def test_a_damaged_model_is_named(run, publish, photos, name):
    publish(run)
    (MODEL / name).write_bytes((MODEL / name).read_bytes()[:-9])
    with pytest.raises(FadeError, match="is damaged"):
        predict(DEVICE, photos)


def test_bad_requests_publish_nothing(run, publish, fade):
    assert "has no published model" in fade("fleet", "rollback", "f")[0]
    assert "is not a run folder" in fade("fleet", "publish", "f", "nothing")[0]
    assert "--export: choose" in fade("fleet", "publish", "f", run, "--export", "zip")[0]
    kit.create(Path("other").resolve(), ["localhost"], 1, devices=1)
    key = "--key", Path("other", kit.SIGNING_KEY)
    assert "not among the signers" in fade("fleet", "publish", "f", run, *key)[0]
    tensors = load_file(run / "model.safetensors")
    save_file({name: each * torch.nan for name, each in tensors.items()}, "nan")
    Path("nan").replace(run / "model.safetensors")
    assert "diverged" in fade("fleet", "publish", "f", run)[0]
    shutil.rmtree("f/authority")
    assert "signing.key is not here" in fade("fleet", "publish", "f", run)[0]
    assert [each.name for each in Path("f/server/published").iterdir()] in ([], [".lock"])
