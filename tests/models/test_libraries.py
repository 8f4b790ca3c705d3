"""Models from timm, torchvision and transformers, held to those libraries' own classes."""

import hashlib
import json
import shutil
from pathlib import Path

import huggingface_hub
import pytest
import timm
import torch
import torchvision
import transformers
from helpers import checkpoint, metrics, summary, tiny, train, write_tree
from safetensors.torch import load_file, save_file

from fade_flower import FadeError, load_model
from fade_flower.app.report.model_card import write_model_card
from fade_flower.app.run_model.experiment import RunExperiment
from fade_flower.app.run_model.layout import architecture_of
from fade_flower.app.runs.folder import RunFolder
from fade_flower.app.runs.trained import read_trained
from fade_flower.core.data.samples import DataSpec
from fade_flower.core.models import libraries
from fade_flower.core.models.architecture import assemble
from fade_flower.core.partition.features import trace_features
from fade_flower.core.training.fast.rewrites import FoldedConv, folded, ready_to_attack
from fade_flower.core.training.slices import SlicedConv, in_slices

pytestmark = pytest.mark.slow

SPEC = DataSpec((3, 32, 32), ("ant", "bee", "cat"))
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
HALVES = (0.5,) * 3, (0.5,) * 3
SMALL_VIT = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 8}
HF_CONFIGS = {
    "vit": transformers.ViTConfig(**SMALL_VIT, intermediate_size=32, image_size=32),
    "dinov2": transformers.Dinov2Config(**SMALL_VIT, image_size=48, drop_path_rate=0.2),
    "resnet": transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[2, 2]),
}
RESNET = {"model": "timm:resnet18.a1_in1k", "model-options": "channels = [8, 8, 16, 16]"}


def standardised(pixels, statistics):
    mean, std = (torch.tensor(each).view(3, 1, 1) for each in statistics)
    return (pixels - mean) / std


def save_hf(kind, folder="theirs"):
    """A classifier, or for DINOv2 a bare encoder, as the hub has them."""
    auto = "AutoModel" if kind == "dinov2" else "AutoModelForImageClassification"
    model = getattr(transformers, auto).from_config(HF_CONFIGS[kind])
    model.save_pretrained(folder)
    size = {"height": 32, "width": 32} if kind == "vit" else {"shortest_edge": 32}
    steps = {"image_mean": HALVES[0], "image_std": HALVES[1], "size": size}
    Path(folder, "preprocessor_config.json").write_text(json.dumps(steps))
    return model.eval()


def photographs():
    folder = write_tree("images", count=16)
    quick = {"num-clients": 2, "clients-per-round": 2, "budgets": "2-modules", "attack-steps": 1}
    return {"dataset": "folder", "data-dir": folder, "split": "iid", "local-steps": 1} | quick


@pytest.fixture
def hub(monkeypatch):
    """Serves random weights for `RESNET`, until its file is deleted."""
    save_file(
        timm.create_model("resnet18", channels=[8, 8, 16, 16]).state_dict(), "hub.safetensors"
    )
    file = Path("hub.safetensors").resolve()
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_: str(file.resolve(True)))
    return file


@pytest.mark.parametrize(
    ("model", "options", "statistics", "layer", "features"),
    [
        ("timm:resnet18", "channels = [8, 8, 16, 16]", IMAGENET, "layer2.1", (8, 4, 4)),
        ("timm:test_convnext", "drop_path_rate = 0.1", HALVES, "stages.1.blocks.1", (32, 4, 4)),
        ("timm:test_efficientnet", "", IMAGENET, "blocks.1", (24, 8, 8)),
        ("timm:test_vit", "", HALVES, "blocks.3", (5, 64)),
        (
            "timm:swin_tiny_patch4_window7_224",
            "embed_dim = 6, depths = [2, 2], num_heads = [1, 1], window_size = 2",
            *(IMAGENET, "layers.0.blocks.1", (6, 8, 8)),
        ),
        (
            "timm:densenet121",
            "growth_rate = 4, block_config = [2, 2]",
            *(IMAGENET, "features.transition1", (8, 4, 4)),
        ),
        ("torchvision:mobilenet_v3_small", "", IMAGENET, "features.3", (24, 4, 4)),
        ("hf:vit", "", HALVES, "embeddings", (17, 16)),
        ("hf:dinov2", "", HALVES, "dinov2.encoder.layer.0", (17, 16)),
        ("hf:resnet", "", HALVES, "resnet.encoder.stages.0.layers.1", (8, 8, 8)),
    ],
)
def test_a_cut_model_is_the_librarys_own_on_plain_pixels(
    model, options, statistics, layer, features
):
    if model.startswith("hf:"):
        save_hf(model[3:], model[3:])
    settings = tiny({"model": model, "model-options": options, "pretrained": False})
    architecture = architecture_of(settings, SPEC)
    [place] = (at for at, part in enumerate(architecture.layers) if part.name.endswith(layer))
    assert trace_features(architecture)[place + 1].shape == features

    tensors = architecture.build().state_dict()
    for name, tensor in tensors.items():  # So that no block is switched off by a scale of zero.
        tensor += 0.1 * torch.rand(tensor.shape) if name.endswith(("weight", "gamma")) else 0
    ours, theirs = assemble(architecture.layers, tensors), architecture.backbone.original(tensors)
    assert type(theirs).__module__.startswith(("timm.", "torchvision.", "transformers."))
    assert ours.state_dict().keys() == theirs.state_dict().keys()
    pixels = torch.rand(3, *SPEC.shape)
    expected = theirs(standardised(pixels, statistics))
    expected = getattr(expected, "logits", expected)
    torch.testing.assert_close(ours.eval()(pixels), expected)
    quick = ready_to_attack(ours)(pixels.to(memory_format=torch.channels_last))
    torch.testing.assert_close(quick, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("model", ["timm:resnet18", "hf:resnet"])
def test_the_fast_paths_reach_every_convolution_of_a_resnet(model, float64):
    save_hf("resnet", "resnet")
    options = RESNET["model-options"] if model.startswith("timm") else ""
    settings = tiny({"model": model, "model-options": options, "pretrained": False})
    plain = architecture_of(settings, SPEC).build()

    def count(model, kind):
        return sum(isinstance(module, kind) for module in model.modules())

    def gradients(model):
        return torch.autograd.grad(model(pixels).square().sum(), list(plain.parameters()))

    pixels = torch.rand(4, *SPEC.shape).to(memory_format=torch.channels_last)
    convolutions = count(plain, torch.nn.Conv2d)
    assert count(folded(plain), FoldedConv) == count(in_slices(plain), SlicedConv) == convolutions
    torch.testing.assert_close(gradients(in_slices(plain)), gradients(plain))


def test_a_run_starts_from_the_hubs_weights_and_then_needs_no_hub(hub):
    settings = RESNET | photographs() | {"image-size": 32}
    start, theirs = RunExperiment(tiny(settings)).start_tensors(), load_file(hub)
    assert all(start[name].equal(theirs[name]) for name in theirs if not name.startswith("fc."))
    assert start["fc.weight"].shape == (3, 16)
    assert start["fc.weight"].equal(RunExperiment(tiny(settings)).start_tensors()["fc.weight"])
    other = RunExperiment(tiny(settings | {"seed": 1})).start_tensors()
    assert not start["fc.weight"].equal(other["fc.weight"])

    whole = train("whole", settings)
    run = train("halves", settings | {"num-server-rounds": 1, "schedule-rounds": 2})
    origin = {
        "source": "https://huggingface.co/timm/resnet18.a1_in1k",
        "sha256": hashlib.sha256(hub.read_bytes()).hexdigest(),
    }
    hub.unlink()
    train(run, settings | {"resume": True})
    assert checkpoint(run) == checkpoint(whole)
    assert summary(run)["pretrained_weights"] == origin
    assert origin["sha256"] in write_model_card(RunFolder(run)).read_text()
    assert [line["failed_clients"] for line in metrics(run)] == [[], []]
    model = timm.create_model("resnet18", num_classes=3, channels=[8, 8, 16, 16]).eval()
    model.load_state_dict(load_file(run / "model.safetensors"))
    pixels = torch.rand(2, *SPEC.shape)
    torch.testing.assert_close(load_model(run)(pixels), model(standardised(pixels, IMAGENET)))
    with pytest.raises(FadeError, match=r"cannot get model\.safetensors of timm/resnet18"):
        train("another", settings)


def test_a_folders_model_sets_the_image_size_and_may_go_once_the_run_has_begun():
    save_hf("vit")
    settings = {"model": "hf:theirs", "trainable": "lora"} | photographs()
    run = train("a", settings | {"num-server-rounds": 1})
    assert summary(run)["images"]["shape"] == [3, 32, 32]
    shutil.rmtree("theirs")
    train(run, {"resume": True, "num-server-rounds": 2}, base={})
    architecture, tensors = read_trained(run)
    architecture.backbone.original(tensors).save_pretrained("ours")
    again = transformers.AutoModelForImageClassification.from_pretrained("ours")
    assert again.config.id2label == dict(enumerate(SPEC.classes))
    pixels = torch.rand(2, *SPEC.shape)
    torch.testing.assert_close(again(2 * pixels - 1).logits, load_model(run)(pixels))


@pytest.mark.parametrize("kind", ["vit", "dinov2"])
def test_a_transformer_takes_grey_images_of_another_size(kind):
    theirs = save_hf(kind).base_model
    grey = DataSpec((1, 16, 24), SPEC.classes)
    architecture = architecture_of(tiny({"model": "hf:theirs"}), grey)
    pixels = torch.rand(2, *grey.shape)
    colour = 2 * pixels.repeat(1, 3, 1, 1) - 1
    options = {"interpolate_pos_encoding": True} if kind == "vit" else {}
    expected = theirs(colour, **options).last_hidden_state[:, 0]
    torch.testing.assert_close(architecture.build().eval()[:-1](pixels)[:, :16], expected)


def test_torchvisions_weights_are_read_from_its_cache_and_only_as_tensors(monkeypatch):
    monkeypatch.setenv("TORCH_HOME", ".")
    monkeypatch.setattr(torch.hub, "download_url_to_file", lambda *_, **__: pytest.fail("fetched"))
    theirs = torchvision.models.squeezenet1_1().state_dict()
    url = torchvision.models.SqueezeNet1_1_Weights.DEFAULT.url
    file = Path("hub/checkpoints", url.rpartition("/")[2])
    file.parent.mkdir(parents=True)
    torch.save(theirs, file)
    architecture = architecture_of(tiny({"model": "torchvision:squeezenet1_1"}), SPEC)
    assert architecture.build().state_dict()["features.0.weight"].equal(theirs["features.0.weight"])
    assert architecture.backbone.origin.source == url
    torch.save(theirs | {"more": Path()}, file)
    with pytest.raises(FadeError, match="Weights only load failed"):
        architecture.build()


def test_under_privacy_the_pretrained_statistics_stay_as_they_are(hub):
    run = train("a", RESNET | photographs() | {"image-size": 32, "dp-noise-multiplier": 0.01})
    ours, theirs = load_file(run / "model.safetensors"), load_file(hub)
    assert all(ours[name].equal(theirs[name]) for name in theirs if "running" in name)
    assert not ours["bn1.weight"].equal(theirs["bn1.weight"])


def edit_config(**changes):
    path = Path("theirs/config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("settings", "spoil", "said"),
    [
        ({"model": "timm:resnat18"}, None, "Did you mean 'resnet18'"),
        ({"model": "timm:resnet18.a1_in2k"}, None, "timm has no image classifier"),
        ({"model": "timm:hf-hub:timm/resnet18.a1_in1k"}, None, "timm has no image classifier"),
        ({"model": "torchvision:fcn_resnet50"}, None, "torchvision has no image classifier"),
        ({"model": "timm:resnet18", "model-options": "deep = 1"}, None, "cannot make.*deep"),
        ({"model": "timm:resnet18", "model-options": "checkpoint-path = 'a'"}, None, "not yours"),
        ({"model": "timm:resnet18", "norm": "group"}, None, "norm: .* its own norms"),
        ({"model": "cnn7", "pretrained": True}, None, "pretrained: "),
        ({"model": "cnn7", "model-options": "a = 1"}, None, "model-options: "),
        ({"model": "hf:./absent"}, None, "there is no folder"),
        ({"model-options": "hiden-size = 8"}, None, "Did you mean 'hidden_size'"),
        ({"model-options": "num_hidden_layers = 3"}, None, r"theirs has no vit\..*2"),
        ({"model-options": "hidden_size = 8"}, None, "theirs"),
        ({}, lambda: Path("theirs/model.safetensors").unlink(), "pickled weights are never read"),
        ({}, lambda: Path("theirs/model.safetensors").write_text("cut"), "cannot read .*theirs"),
        ({}, lambda: Path("theirs/config.json").write_text("{"), r"cannot read .*config\.json"),
        ({}, lambda: edit_config(model_type="own", auto_map={"AutoConfig": "a.B"}), "never run"),
        ({}, lambda: edit_config(model_type="gpt2"), "not an image classifier"),
    ],
)
def test_a_model_that_cannot_be_had_is_refused_with_the_reason(settings, spoil, said):
    save_hf("vit")
    if spoil:
        spoil()
    with pytest.raises(FadeError, match=said):
        architecture_of(tiny({"model": "hf:theirs"} | settings), SPEC).build()


def test_a_missing_library_names_its_extra(monkeypatch):
    monkeypatch.setattr(libraries.base, "find_spec", lambda name: None)
    with pytest.raises(FadeError, match=r'pip install ".\[timm\]"'):
        architecture_of(tiny({"model": "timm:resnet18"}), SPEC)


@pytest.mark.parametrize(
    ("model", "size"),
    [
        ("timm:resnet18.a1_in1k", 224),
        pytest.param("hf:microsoft/resnet-50", 224, marks=pytest.mark.lengthy),
        pytest.param("hf:facebook/dinov2-small", 224, marks=pytest.mark.lengthy),
        pytest.param("hf:google/vit-base-patch16-224", 224, marks=pytest.mark.lengthy),
    ],
)
def test_real_weights_give_the_features_that_their_library_does(model, size):
    library, _, name = model.partition(":")
    try:
        repository = f"timm/{name}" if library == "timm" else name
        huggingface_hub.hf_hub_download(repository, "model.safetensors")
    except Exception as error:
        pytest.skip(f"the hub cannot be reached: {error}")
    ours = architecture_of(tiny({"model": model}), DataSpec((3, size, size), SPEC.classes))
    assert ours.backbone.library.image_size() == (size, size)
    pixels = torch.rand(1, 3, size, size)
    inputs = standardised(pixels, HALVES if "vit" in name else IMAGENET)
    if library == "timm":
        expected = timm.create_model(name, pretrained=True, num_classes=0).eval()(inputs)
    else:
        output = transformers.AutoModel.from_pretrained(name)(inputs)
        expected = output.last_hidden_state[:, 0] if "vit" in name else output.pooler_output
    found = ours.build().eval()[:-1](pixels)
    torch.testing.assert_close(found[:, : expected.shape[1]], expected, rtol=1e-4, atol=1e-4)
