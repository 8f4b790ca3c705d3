"""Exports for a model's own class, each loaded by the very code that the command prints."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import safetensors.torch
import timm
import torch
import torchvision
import transformers
from helpers import random_images, save_image, train
from PIL import Image

from fade_flower import FadeError, load_model
from fade_flower.app.data.pictures import decoded
from fade_flower.app.runs.export import export
from fade_flower.app.runs.folder import RunFolder

pytestmark = pytest.mark.slow

CLASSES = ["ant", 'bee\'s "knees"', "猫"]
IMAGENET = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
OWN = """
import torch
from torch import nn

class Shift(nn.Module):
    def __init__(self, by):
        super().__init__()
        self.register_buffer("by", torch.tensor(by), persistent=False)
    def forward(self, x): return x - self.by

def layers(channels, classes, by):
    return [Shift(by), nn.Conv2d(channels, 4, 9, 9), nn.Flatten(), nn.LazyLinear(classes)]

class Skips(nn.Module):
    def __init__(self, channels, classes, by):
        super().__init__()
        self.shift, self.stem, self.mix = Shift(by), nn.Conv2d(channels, 4, 3), nn.Conv2d(4, 4, 1)
        self.unused, self.head = nn.Linear(1, 1), nn.Linear(4, classes)
    def forward(self, x):
        x = self.stem(self.shift(x))
        return self.head((x + self.mix(x)).mean((2, 3)))
"""


@pytest.fixture
def trained(script):
    """A round in which all that trains has moved, adapters too, but for scalars."""
    script(lambda call, name, tensor: tensor + 0.1 * torch.rand(tensor.shape) * bool(tensor.ndim))

    def run_of(model, shape=(32, 32, 3), **more):
        np.savez("a.npz", x=random_images(12, shape), y=CLASSES * 4)
        settings = {"model": model, "dataset": "folder", "data-dir": "a.npz", "split": "iid"}
        settings |= {"num-clients": 1, "clients-per-round": 1, "num-server-rounds": 1}
        settings |= {"image-size": f"{shape[0]}x{shape[1]}", "budgets": "full", "epsilon": 0}
        run = train("run", settings | {"pretrained": False, "strategy": "fedavg"} | more, nodes=1)
        Path("a.npz").unlink()
        return RunFolder(run)

    return run_of


def loaded(run, target, **modules):
    names = {each.__name__: each for each in (json, safetensors, timm, torch, torchvision)}
    exec(export(run, target).code, names := names | modules)
    return names["model"], names.get("prepare")


def metadata(path):
    with safetensors.safe_open(path, "pt") as file:
        return [json.loads(file.metadata()[key]) for key in ("classes", "preprocessing")]


def assert_same_logits(run, model, shape=(3, 32, 32), statistics=([0], [1])):
    pixels = torch.rand(4, *shape)
    mean, std = (torch.tensor(each).view(-1, 1, 1) for each in statistics)
    found, expected = model((pixels - mean) / std), load_model(run.path)(pixels)
    # A logit near zero is a difference of large sums, and is rounded as the largest is.
    rounding = 1e-5 * expected.abs().max().item()
    assert expected.std(dim=0).min() > 10 * rounding
    torch.testing.assert_close(getattr(found, "logits", found), expected, rtol=0, atol=rounding)


def assert_prepares_as_we_do(prepare, statistics, shape=(3, 32, 32)):
    """To two levels of 255, away from the sides that a crop cuts."""
    coarse = Image.fromarray(random_images(1, (8, 12, shape[0]))[0].squeeze())
    save_image(coarse.resize((144, 96)), "photo.png")
    ours = torch.tensor(decoded("photo.png", shape).pixels).permute(2, 0, 1).expand(3, -1, -1) / 255
    mean, std = (torch.tensor(each).view(-1, 1, 1) for each in statistics)
    theirs = prepare(Image.open("photo.png").convert("RGB")) * std + mean
    torch.testing.assert_close(theirs, ours, rtol=0, atol=2.01 / 255)


@pytest.mark.parametrize(
    ("model", "settings", "shape", "statistics"),
    [
        ("timm:resnet10t", {"model-options": "channels = [8, 8, 8, 8]"}, (3, 32, 32), IMAGENET),
        (
            "timm:test_vit",
            {"model-options": "depth = 1", "trainable": "lora"},
            *((1, 32, 48), ([0.5] * 3, [0.5] * 3)),
        ),
    ],
)
def test_timm_loads_the_file_and_the_folder(trained, model, settings, shape, statistics):
    run = trained(model, (*shape[1:], shape[0]), **settings)
    assert_same_logits(run, loaded(run, "a.safetensors")[0], shape, statistics)
    classes, steps = metadata("a.safetensors")
    assert classes == CLASSES
    assert (steps["channels"], steps["height"], steps["width"]) == shape
    assert (steps["mean"], steps["std"], steps["includes_normalization"]) == (*statistics, False)

    theirs, prepare = loaded(run, "it's out.v1/")
    assert theirs.pretrained_cfg["label_names"] == CLASSES
    assert_same_logits(run, theirs, shape, statistics)
    assert_prepares_as_we_do(prepare, statistics, shape)
    wrapped = transformers.AutoModelForImageClassification.from_pretrained("it's out.v1")
    assert wrapped.config.id2label == dict(enumerate(CLASSES))
    assert_same_logits(run, wrapped, shape, statistics)


def test_transformers_loads_the_file_and_the_folder_and_graphs_standardise_inside(trained):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "patch_size": 8, "image_size": 16}
    transformers.ViTConfig(**sizes, num_hidden_layers=1, num_attention_heads=2).save_pretrained("b")
    statistics = [0.25, 0.5, 0.75], [0.5, 0.25, 0.125]
    steps = dict(zip(("image_mean", "image_std"), statistics, strict=True))
    Path("b/preprocessor_config.json").write_text(json.dumps(steps))
    run = trained("hf:b", trainable="lora")
    shutil.rmtree("b")
    Path("out").mkdir()
    for target in ("a.safetensors", "out/"):
        theirs, prepare = loaded(run, target, transformers=transformers)
        assert theirs.config.id2label == dict(enumerate(CLASSES))
        assert_same_logits(run, theirs, statistics=statistics)
    assert_prepares_as_we_do(lambda x: prepare(x, return_tensors="pt").pixel_values[0], statistics)

    for target in ("a.pt", "a.pt2"):
        assert_same_logits(run, eval(export(run, target).code))
    export(run, "a.onnx")
    session = onnxruntime.InferenceSession("a.onnx")
    assert_same_logits(run, lambda x: torch.tensor(session.run(None, {"pixels": x.numpy()})[0]))
    steps = json.loads(session.get_modelmeta().custom_metadata_map["preprocessing"])
    assert (steps["mean"], steps["std"], steps["includes_normalization"]) == (*statistics, True)


@pytest.mark.parametrize("kind", ["MobileViT", "PPLCNet"])
def test_a_model_that_takes_bgr_is_exported_with_a_processor_that_gives_it(trained, kind):
    if not hasattr(transformers, f"{kind}ImageProcessor"):
        pytest.skip("this version of transformers lacks the processor")
    transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1]).save_pretrained("b")
    getattr(transformers, f"{kind}ImageProcessor")().save_pretrained("b")
    run, [image] = trained("hf:b"), random_images(1, (32, 32, 3))
    theirs, prepare = loaded(run, "out/", transformers=transformers)
    found = theirs(**prepare(Image.fromarray(image), return_tensors="pt")).logits
    expected = load_model(run.path)(torch.tensor(image).permute(2, 0, 1)[None] / 255)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert json.loads(Path("out/preprocessing.json").read_text())["channel_order"] == "BGR"


def test_a_model_whose_modules_return_sizes_goes_to_torchscript(trained):
    sizes = {"embed_dim": 4, "depths": [1, 1], "num_heads": [1, 1], "window_size": 4}
    transformers.SwinConfig(image_size=32, **sizes).save_pretrained("b")
    run = trained("hf:b")
    assert_same_logits(run, eval(export(run, "a.pt").code))


def test_torchvision_loads_the_file_and_has_no_folder(trained):
    run = trained("torchvision:squeezenet1_1", trainable="from=features.12")
    assert_same_logits(run, loaded(run, "a.safetensors")[0], statistics=IMAGENET)
    with pytest.raises(FadeError, match=r"(?s)only timm and transformers.*\.safetensors"):
        export(run, "out/")
    assert not Path("out").exists()


@pytest.mark.parametrize("name", ["layers", "Skips"])
def test_a_users_own_class_loads_the_file(trained, name):
    Path("mine.py").write_text(OWN)
    run = trained(f"mine:{name}", trainable="lora", **{"model-options": "by = 0.5"})
    import mine

    assert_same_logits(run, loaded(run, "a.safetensors", mine=mine)[0])
    assert metadata("a.safetensors")[1]["includes_normalization"]


def test_weights_that_their_class_would_misread_are_not_written(trained):
    Path("mine.py").write_text(OWN)
    # The round moves this buffer, which the class does not save.
    run = trained("mine:layers", **{"model-options": "by = [0.5]"})
    with pytest.raises(FadeError, match="does not give the run's logits"):
        export(run, "a.safetensors")
    assert not Path("a.safetensors").exists()
