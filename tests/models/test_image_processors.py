"""A model of transformers gets the pixels that its own image processor would give it."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers
from helpers import random_images, tiny
from PIL import Image

from fade_flower import FadeError
from fade_flower.app.run_model.layout import architecture_of
from fade_flower.core.data.samples import DataSpec
from fade_flower.core.models.backbones import library_of

pytestmark = pytest.mark.slow

SPEC = DataSpec((3, 16, 16), ("ant", "bee"))
SIZE = {"size": {"height": 16, "width": 16}, "do_center_crop": False}
UNEVEN = {"image_mean": [0.2, 0.4, 0.7], "image_std": [0.3, 0.5, 0.6]}


def save_model(processor, channels=3):
    sizes = {"embedding_size": 4, "hidden_sizes": [4], "depths": [1], "num_channels": channels}
    transformers.ResNetConfig(**sizes).save_pretrained("theirs")
    Path("theirs/preprocessor_config.json").write_text(json.dumps(processor))
    return {"model": "hf:theirs", "pretrained": False}


def of_kind(kind, **more):
    return {"image_processor_type": f"{kind}ImageProcessor"} | SIZE | more


@pytest.mark.parametrize(
    "processor",
    [
        of_kind("EfficientNet", **UNEVEN),
        of_kind("EfficientNet", rescale_offset=True, rescale_factor=1 / 127.5, include_top=False),
        of_kind("MobileViT"),
        of_kind("ViT"),
        of_kind("ViT", do_rescale=False, do_normalize=False),
        {"feature_extractor_type": "ViTFeatureExtractor", "size": 16} | UNEVEN,
    ],
    ids=["include-top", "offset", "bgr", "left-to-the-class", "bytes", "old-keys"],
)
def test_the_weights_get_the_pixels_that_their_processor_gives(processor):
    architecture = architecture_of(tiny(save_model(processor)), SPEC)
    [image], ours = random_images(1, (16, 16, 3)), architecture.build().eval()
    prepare = transformers.AutoImageProcessor.from_pretrained("theirs")
    expected = prepare(Image.fromarray(image), return_tensors="pt").pixel_values.float()
    seen = []
    first = next(each for each in ours.modules() if isinstance(each, torch.nn.Conv2d))
    first.register_forward_pre_hook(lambda module, inputs: seen.extend(inputs))
    ours(torch.tensor(image).permute(2, 0, 1)[None] / 255)
    torch.testing.assert_close(seen, [expected], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("channels", [1, 5])
def test_a_model_may_have_other_channels_than_three(channels):
    mean = [0.1, 0.2, 0.3, 0.4, 0.5][:channels]
    save_model(of_kind("ViT", image_mean=mean, image_std=[0.25] * channels), channels)
    found = library_of(f"hf:{Path('theirs').resolve()}", "").describe(SPEC)
    assert found.mean + found.std == pytest.approx([*mean, *[0.25] * channels], rel=1e-5)


def test_a_size_that_is_left_to_the_class_is_the_classs():
    save_model({"image_processor_type": "MobileViTImageProcessor"})
    assert library_of(f"hf:{Path('theirs').resolve()}", "").image_size() == (256, 256)


@pytest.mark.parametrize(
    ("processor", "said"),
    [
        (of_kind("ImageGPT", clusters=[[0, 0, 0], [1, 1, 1]]), "patches or tokens"),
        ({"image_processor_type": "Own", "auto_map": {"AutoImageProcessor": "a.B"}}, "never run"),
    ],
)
def test_a_processor_that_cannot_be_reproduced_is_refused(processor, said):
    with pytest.raises(FadeError, match=f"image processor of .* cannot be reproduced: .*{said}"):
        architecture_of(tiny(save_model(processor)), SPEC)


def test_a_processor_that_bends_the_values_is_refused(monkeypatch):
    def with_gamma(image, **options):
        return {"pixel_values": (torch.tensor(image).permute(2, 0, 1)[None] / 255) ** 1.01}

    monkeypatch.setattr(
        transformers.AutoImageProcessor, "from_pretrained", lambda *_, **__: with_gamma
    )
    with pytest.raises(FadeError, match="does more than to order, scale and shift"):
        architecture_of(tiny(save_model(SIZE)), SPEC)


def test_a_stored_run_and_one_that_starts_from_it_keep_its_pixels():
    settings = save_model(of_kind("MobileViT"))
    blueprint = architecture_of(tiny(settings), SPEC).backbone.blueprint
    earlier = replace(blueprint.description, mean=(0.1, 0.2, 0.3), is_bgr=False)
    stored = json.loads(replace(blueprint, description=earlier).written())
    del stored["description"]["is_bgr"]
    Path("run").mkdir()
    Path("run/blueprint.json").write_text(json.dumps(stored))
    reopened = architecture_of(tiny(settings), SPEC, json.dumps(stored))
    started = architecture_of(tiny(settings | {"start-weights": "run"}), SPEC)
    assert reopened.backbone.blueprint.description == earlier
    assert started.backbone.blueprint.description == earlier
