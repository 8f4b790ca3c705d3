"""The model in a run folder: loading it, and testing it again."""

from os import PathLike, fspath

from pydantic import TypeAdapter
from torch import nn

from fade_flower.data.federated import load_data
from fade_flower.data.images import ImageSpec
from fade_flower.errors import FadeError
from fade_flower.evaluation.accuracy import evaluate, standard_attack
from fade_flower.hardware import pick_device
from fade_flower.models.architecture import Architecture, assemble, names_of
from fade_flower.runs.folder import RunFolder
from fade_flower.settings import Settings
from fade_flower.training.update import ready_to_attack


def read_spec(folder: RunFolder) -> ImageSpec:
    return TypeAdapter(ImageSpec).validate_python(folder.read_summary()["images"])


def load_model(run_dir: str | PathLike[str]) -> nn.Module:
    """The run's backbone, on the CPU and in eval mode: pixels in [0, 1] to logits."""
    folder = RunFolder(fspath(run_dir))
    settings = folder.read_settings()
    tensors = folder.read_tensors(folder.model)
    layers = Architecture(settings.model, read_spec(folder), settings.norm).layers
    expected = {name: blank.shape for layer in layers for name, blank in layer.blanks.items()}
    if {name: tensor.shape for name, tensor in tensors.items()} != expected:
        raise FadeError(f"{folder.model} does not hold the tensors of {settings.model}.")
    # Copies, since safetensors maps the file into memory.
    return assemble(layers, {name: tensors[name].clone() for name in names_of(layers)}).eval()


def evaluate_run(folder: RunFolder, settings: Settings, steps: int) -> dict[str, object]:
    device, attack = pick_device(settings.device), standard_attack(settings.radius, steps)
    model = ready_to_attack(load_model(folder.path).to(device))
    images = load_data(settings).test.sample(settings.test_samples)
    return {"dataset": settings.dataset, **evaluate(model, images, attack, device).report(attack)}
