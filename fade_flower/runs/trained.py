"""Loading the model in a run folder."""

from os import PathLike, fspath

from pydantic import TypeAdapter
from torch import nn

from fade_flower.data.images import ImageSpec
from fade_flower.errors import FadeError
from fade_flower.models.architecture import Architecture, Tensors, assemble, names_of
from fade_flower.runs.folder import RunFolder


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
