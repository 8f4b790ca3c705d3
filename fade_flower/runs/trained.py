"""The model in a run folder: loading it, and testing it again."""

from os import PathLike, fspath

from pydantic import TypeAdapter
from torch import nn

from fade_flower.data.federated import load_data
from fade_flower.data.images import ImageSpec
from fade_flower.errors import FadeError
from fade_flower.evaluation.accuracy import evaluate, standard_attack
from fade_flower.hardware import pick_device
from fade_flower.models.architecture import Architecture, Tensors, assemble, names_of
from fade_flower.runs.folder import RunFolder
from fade_flower.settings import Settings
from fade_flower.training.update import ready_to_attack


def read_spec(folder: RunFolder) -> ImageSpec:
    return TypeAdapter(ImageSpec).validate_python(folder.read_summary()["images"])


def check_tensors(folder: RunFolder, tensors: Tensors, architecture: Architecture) -> None:
    ours = {name: t.shape for layer in architecture.layers for name, t in layer.blanks.items()}
    theirs = {name: tensor.shape for name, tensor in tensors.items()}
    if differing := {name for name, _ in ours.items() ^ theirs.items()}:
        raise FadeError(
            f"model: {architecture.model} no longer matches {folder.model}, at {min(differing)}. "
            "Restore the code that the run was trained with."
        )


def load_model(run_dir: str | PathLike[str]) -> nn.Module:
    """The run's backbone, on the CPU and in eval mode: pixels in [0, 1] to logits."""
    folder = RunFolder(fspath(run_dir))
    settings = folder.read_settings()
    tensors = folder.read_tensors(folder.model)
    architecture = Architecture(settings.model, read_spec(folder), settings.norm)
    check_tensors(folder, tensors, architecture)
    layers = architecture.layers
    # Copies, since safetensors maps the file into memory.
    return assemble(layers, {name: tensors[name].clone() for name in names_of(layers)}).eval()


def evaluate_run(folder: RunFolder, settings: Settings, steps: int) -> dict[str, object]:
    device, attack = pick_device(settings.device), standard_attack(settings.radius, steps)
    model = ready_to_attack(load_model(folder.path).to(device))
    data = load_data(settings, read_spec(folder))
    images = data.test.sample(settings.test_samples)
    score = evaluate(model, images, attack, device)
    warnings = score.warnings()
    if folder.read_summary()["data_fingerprint"] != data.fingerprint:
        warnings.append(
            "These are not the images that the run had. Unless they have a test/ folder of "
            "their own, the model may have been trained on some of those tested."
        )
    return {"dataset": settings.dataset, **score.report(attack), "warnings": warnings}
