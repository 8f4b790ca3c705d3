"""A library's model as a description for devices, held to the library's own modules."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import timm
import torch
import transformers
from helpers import ROOT, all_in, checkpoint, tiny, train, write_tree
from texts import of_text

from fade_flower import FadeError
from fade_flower.app.run_model.layout import architecture_of
from fade_flower.core.data.samples import DataSpec
from fade_flower.core.models import libraries
from fade_flower.core.models.architecture import assemble
from fade_flower.core.models.blueprint import Blueprint
from fade_flower.core.partition.costs import Costs
from fade_flower.core.training.memory_plan import PLAIN
from fade_flower.core.training.norms import norm_momentum

pytestmark = pytest.mark.slow

SPEC = DataSpec((3, 32, 32), ("ant", "bee", "cat"))
RESNET = {"model": "timm:resnet18", "model-options": "channels = [8, 8, 16, 16]"}
VIT = {"model": "timm:vit_tiny_patch16_224", "model-options": "depth = 3, drop_path_rate = 0.5"}
# Its norms are a subclass of BatchNorm, with an activation.
EFFICIENTNET = {"model": "timm:test_efficientnet", "model-options": "drop_path_rate = 0.5"}
FRESH = {"pretrained": False}


def swin():
    sizes = {"embed_dim": 8, "depths": [2, 2], "num_heads": [1, 2], "window_size": 2}
    transformers.SwinConfig(image_size=32, **sizes).save_pretrained("swin")
    return {"model": f"hf:{Path('swin').resolve()}"}


def pair(given):
    settings = tiny(FRESH | given)
    theirs = architecture_of(settings, SPEC)
    assert Blueprint.read(theirs.portable_blueprint).tree
    return theirs, architecture_of(settings, SPEC, theirs.portable_blueprint)


@pytest.mark.parametrize(
    "given",
    [
        lambda: VIT | {"trainable": "lora"},
        lambda: EFFICIENTNET,
        lambda: {"model": "torchvision:mobilenet_v3_small"},
        swin,
    ],
)
def test_a_described_model_trains_bit_for_bit_as_the_librarys_does(given):
    theirs, ours = pair(given())
    tensors, pixels, results = theirs.build().state_dict(), torch.rand(7, *SPEC.shape), []
    for architecture in (theirs, ours):
        model = assemble(architecture.layers, {n: t.clone() for n, t in tensors.items()}).train()
        torch.manual_seed(0)
        with norm_momentum(model, 0.7):
            (logits := model(pixels)).square().sum().backward()
        gradients = {n: p.grad for n, p in model.named_parameters() if p.requires_grad}
        with torch.autocast("cpu", torch.bfloat16):
            results.append((logits, gradients, model.state_dict(), model.eval()(pixels[:1])))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    classes = {type(each) for layer in ours.layers for each in layer.skeleton.modules()}
    homes = {each.forward.__module__.partition(".")[0] for each in classes}
    assert homes == {"torch", "fade_flower"}


def test_a_described_model_takes_no_more_memory_than_the_planner_traced():
    theirs, ours = (Costs(architecture, tiny(FRESH | VIT)) for architecture in pair(VIT))
    assert ours.memory(ours.whole, PLAIN) <= theirs.memory(theirs.whole, PLAIN)


def test_blocks_that_are_alike_are_described_once():
    few, many = (pair(VIT | {"model-options": f"depth = {depth}"})[1] for depth in (2, 6))
    few, many = few.backbone.blueprint.tree, many.backbone.blueprint.tree
    assert (len(few.nodes), few.programs) == (len(many.nodes), many.programs)


@pytest.mark.parametrize(
    "given",
    [
        lambda: EFFICIENTNET | {"budgets": "2-modules", "norm-sharing": "local"},
        lambda: RESNET | {"strategy": "heterofl", "budgets": "50%:full, 50%:3-modules"},
        of_text,
    ],
)
def test_devices_give_the_bits_of_a_simulation_without_making_the_librarys_model(
    given, monkeypatch
):
    images = {"dataset": "folder", "data-dir": write_tree("images", shape=(32, 32, 3))}
    run = given() if given is of_text else FRESH | images | {"image-size": 32} | given()
    run |= all_in(2, num_server_rounds=1, local_steps=1)

    def without_library(app, message, context):
        with monkeypatch.context() as patch:
            patch.setattr(libraries.base, "find_spec", lambda name: None)
            return app(message, context)

    devices = [{"partition-id": client} for client in range(2)]
    deployed = train("deployed", run, nodes=devices, through=without_library)
    assert checkpoint(deployed) == checkpoint(train("simulated", run))
    assert "tree" not in json.loads((deployed / "blueprint.json").read_text())


def test_a_described_model_imports_no_library_and_no_compiler():
    given = FRESH | VIT | {"trainable": "lora"}
    Path("written").write_text(pair(given)[0].portable_blueprint)
    source = f"""
import sys, torch
from fade_flower.app.run_model.layout import architecture_of
from fade_flower.core.data.samples import DataSpec
from fade_flower.core.models.architecture import assemble, blanks_of
from fade_flower.federation.settings import Settings
spec = DataSpec({SPEC.shape}, {SPEC.classes})
layers = architecture_of(Settings.read({given}), spec, sys.stdin.read()).layers
tensors = {{name: torch.rand(blank.shape) for name, blank in blanks_of(layers).items()}}
assemble(layers, tensors)(torch.rand(2, *spec.shape)).sum().backward()
print(*sys.modules)
"""
    with Path("written").open() as written:
        printed = subprocess.check_output([sys.executable, "-c", source], cwd=ROOT, stdin=written)
    heavy = {"timm", "torchvision", "transformers", "huggingface_hub", "torch._dynamo", "sympy"}
    assert not heavy & set(printed.decode().split())


def test_a_model_that_its_description_would_change_keeps_its_library(monkeypatch, caplog):
    plain = timm.layers.Mlp.forward

    def forward(self, tokens):
        return plain(self, tokens) * (2 if tokens.shape[0] == 1 else 1)

    monkeypatch.setattr(timm.layers.Mlp, "forward", forward)
    architecture = architecture_of(tiny(FRESH | VIT), SPEC)
    assert architecture.portable_blueprint == architecture.blueprint
    assert architecture.device_libraries == ["timm"]
    assert "Devices need timm" in caplog.text
    assert "blocks.0 differs in eval mode" in caplog.text


def doubling(tree):
    """Each module holds the one before it twice."""
    bare = tree["nodes"][-1] | {"tensors": {}, "children": {}}
    tree["nodes"] = [bare, *(bare | {"children": {"a": at, "b": at}} for at in range(60))]


@pytest.mark.parametrize(
    "damage",
    [
        lambda tree: tree["nodes"][0].update(base="DataParallel"),
        lambda tree: tree["nodes"][0].update(subclass="os.system; x"),
        lambda tree: tree["nodes"][0]["attributes"].update(forward=1),
        lambda tree: tree["nodes"][0]["attributes"].update(_forward_hooks={"dict": []}),
        lambda tree: tree["nodes"][0]["attributes"].update(__deepcopy__=1),
        lambda tree: tree["nodes"][0]["children"].update(loop=0),
        lambda tree: tree["constants"][0].update(shape=[2**20, 2**20]),
        lambda tree: tree["constants"][0].update(shape=[4]),
        lambda tree: tree["programs"][0]["steps"][0].update(call="torch.load", is_module=False),
        doubling,
    ],
)
def test_a_description_can_name_no_code_and_is_bounded(damage, written):
    blueprint = json.loads(written)
    damage(blueprint["tree"])
    with pytest.raises(FadeError, match=r"description of the model is wrong|is damaged"):
        architecture_of(tiny(FRESH | VIT), SPEC, json.dumps(blueprint))


@pytest.fixture(scope="module")
def written():
    return pair(VIT)[0].portable_blueprint
