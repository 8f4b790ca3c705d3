import numpy as np
import pytest
import torch
import torchvision
from helpers import random_images, tiny, weights
from safetensors.torch import save_file

from fade_flower import FadeError
from fade_flower.app.run_model.experiment import RunExperiment
from fade_flower.app.run_model.start_weights import read_start_weights
from fade_flower.core.data.samples import DataSpec
from fade_flower.core.models.architecture import Architecture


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


def test_a_pickle_is_refused():
    torch.save({}, "start.pt")
    with pytest.raises(FadeError, match="Give a run folder or a safetensors file"):
        RunExperiment(tiny({"start-weights": "start.pt"}))
