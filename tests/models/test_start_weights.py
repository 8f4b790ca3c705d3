import json
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
import transformers
from helpers import random_images, tiny, weights, write_tree
from safetensors.torch import save_file
from texts import save_encoder, write_table

from fade_flower import FadeError
from fade_flower.app.run_model.experiment import RunExperiment
from fade_flower.app.run_model.start_weights import read_start_weights
from fade_flower.core.data.samples import DataSpec
from fade_flower.core.models.architecture import Architecture, assemble


def published(name, **options):
    """A torchvision model in a file, with statistics that are not the defaults."""
    torch.manual_seed(0)
    model = getattr(torchvision.models, name)(**options)
    model(torch.randn(2, 3, 32, 32))
    save_file(model.state_dict(), "start.safetensors")
    return model.eval()


def fine_tuning(size, **changes):
    np.savez("a.npz", x=random_images(40, (size, size, 3)), y=np.arange(40) % 2)
    given = {"dataset": "folder", "data-dir": "a.npz", "model": "resnet18", "budgets": "full"}
    return RunExperiment(tiny(given | {"start-weights": "start.safetensors"} | changes))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["resnet18", "resnet34"])
def test_our_resnet_computes_what_torchvisions_does(tmp_path, name):
    theirs = published(name, num_classes=3)
    architecture = Architecture(name, DataSpec((3, 64, 64), ("a", "b", "c")), "batch")
    given = read_start_weights(tmp_path / "start.safetensors", architecture, [], [])
    ours = architecture.build().eval()
    ours.load_state_dict(ours.state_dict() | given.tensors)
    pixels = torch.rand(2, 3, 64, 64)
    standardise = torchvision.transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    assert given.left_out == []
    torch.testing.assert_close(ours(pixels), theirs(standardise(pixels)))


@pytest.mark.slow
def test_another_number_of_classes_is_listed_and_starts_fresh(log):
    theirs = published("resnet18")
    start = fine_tuning(64).start_tensors()
    assert torch.equal(start["layer4_1.block.body.conv2.weight"], theirs.layer4[1].conv2.weight)
    assert "fc.linear.weight: (1000, 512) in the file, (2, 512) in the model" in log.text


def test_any_other_mismatch_is_refused_until_the_layer_is_named(log):
    published("resnet18")
    said = r"(?s)stem\.conv1\.weight: \(64, 3, 7, 7\) in the file.*fresh-layers = 'stem'"
    with pytest.raises(FadeError, match=said):
        fine_tuning(32)
    fine_tuning(32, **{"fresh-layers": "stem"}).start_tensors()
    assert "stem starts fresh" in log.text


@pytest.mark.slow
def test_the_file_of_a_larger_model_is_refused():
    published("resnet34")
    with pytest.raises(FadeError, match=r"layer1_2\.block\.body\.bn1\.\w+: not in the model"):
        fine_tuning(64)


@pytest.mark.slow
def test_an_earlier_run_gives_its_layers_and_heads(learnt_run):
    start = RunExperiment(tiny({"start-weights": learnt_run, "seed": 5})).start_tensors()
    torch.testing.assert_close(start, weights(learnt_run), rtol=0, atol=0)


@pytest.mark.slow
def test_a_run_on_other_classes_gives_no_classifier(learnt_run, log):
    np.savez("a.npz", x=random_images(60, (28, 28)), y=np.arange(60) % 10)
    given = {"dataset": "folder", "data-dir": "a.npz", "start-weights": learnt_run}
    start, earlier = RunExperiment(tiny(given | {"seed": 1})).start_tensors(), weights(learnt_run)
    kept = {name.partition(".")[0] for name in start if torch.equal(start[name], earlier[name])}
    assert kept == {"conv1", "conv2", "conv3", "conv4", "conv5", "fc1"}
    assert "That run had other classes" in log.text


def saved_vit():
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 8}
    config = transformers.ViTConfig(**sizes, intermediate_size=32, image_size=16)
    transformers.AutoModelForImageClassification.from_config(config).save_pretrained("vit")
    Path("vit/preprocessor_config.json").write_text(json.dumps({"size": 16}))
    return {"model": "hf:vit"}


MODELS = {
    "shipped": dict,
    "timm": lambda: {"model": "timm:test_resnet", "pretrained": False, "image-size": 32},
    "two classifiers": lambda: {
        "model": "timm:deit_tiny_distilled_patch16_224",
        "model-options": "depth = 1, embed_dim = 12",
        "pretrained": False,
        "image-size": 16,
    },
    "hf": saved_vit,
    "text": lambda: {"model": save_encoder(), "dataset": "table", "text-length": 16},
}


def on_classes(classes, given):
    if given.get("dataset") == "table":
        rows = [(f"my {name} {n}", name) for name in classes for n in range(20)]
        data_dir = write_table(f"{classes}/train.csv", rows)
    else:
        data_dir = write_tree(classes, classes, shape=(16, 16, 3))
    few = {"num-clients": 2, "clients-per-round": 2, "budgets": "full", "split": "iid"}
    return RunExperiment(tiny({"dataset": "folder", "data-dir": data_dir} | few | given))


@pytest.mark.parametrize(
    ("model", "trainable", "classes"),
    [
        ("shipped", "all", "abde"),
        ("shipped", "lora", "abd"),
        pytest.param("timm", "lora", "abde", marks=pytest.mark.slow),
        pytest.param("two classifiers", "all", "abd", marks=pytest.mark.slow),
        pytest.param("hf", "lora", "abde", marks=pytest.mark.slow),
        pytest.param("text", "lora", "abde", marks=pytest.mark.slow),
    ],
)
def test_a_known_class_keeps_its_logit_wherever_it_now_stands(log, model, trainable, classes):
    given = MODELS[model]() | {"trainable": trainable}
    first = on_classes("bcd", given)
    before = first.start_tensors()
    for part in first.architecture.layers:  # In place of training.
        before |= {
            name: before[name] + torch.randn_like(before[name]) / 9 for name in part.trainable
        }
    Path("run").mkdir()
    save_file({name: t.contiguous() for name, t in before.items()}, "run/checkpoint.safetensors")
    Path("run/summary.json").write_text(json.dumps({"images": {"classes": ["B", "c", "d"]}}))
    later = on_classes(classes, given | {"start-weights": "run", "seed": 1})
    after = later.start_tensors()

    inputs = first.data.train.for_model(before)[:8].inputs(torch.device("cpu"))
    old = assemble(first.architecture.layers, before).eval()(inputs)
    new = assemble(later.architecture.layers, after).eval()(inputs)
    torch.testing.assert_close(new[:, [1, 2]], old[:, [0, 2]], rtol=1e-3, atol=1e-4)
    torch.testing.assert_close(new[:, 0], old.mean(1), rtol=1e-3, atol=1e-4)
    heads = [name for name in after if name.startswith("head@") and name.endswith("weight")]
    alike = [name for name in heads if after[name].shape[1] == before[name].shape[1]]
    assert alike
    assert all(after[name][[1, 2]].equal(before[name][[0, 2]]) for name in alike)
    assert log.text.count("starts fresh") == len(heads) - len(alike)
    for said in ("of the classifier: b, d\n", "get fresh rows: a", "that run's only: c\n"):
        assert said in log.text


def test_a_pickle_is_refused():
    torch.save({}, "start.pt")
    with pytest.raises(FadeError, match="Give a run folder or a safetensors file"):
        RunExperiment(tiny({"start-weights": "start.pt"}))
