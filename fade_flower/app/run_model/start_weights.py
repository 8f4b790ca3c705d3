"""Starting from given weights: an earlier run's, or a safetensors file's."""

import json
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file

from fade_flower.app.data.names import key
from fade_flower.app.run_model.frozen_file import of_its_round, with_frozen
from fade_flower.core.files import kept_round, run_of
from fade_flower.core.models.architecture import Architecture, Part, Tensors, released
from fade_flower.core.models.graph import Graph
from fade_flower.core.models.lora import DOWN, UP, merged
from fade_flower.core.models.resnet import LARGE_IMAGE, our_name
from fade_flower.errors import FadeError, unknown_choice

# Not learnt, so other libraries' files often lack them. Adapters start as nothing.
OPTIONAL = (".standardise.mean", ".standardise.std", ".num_batches_tracked", DOWN, UP)
MOST_LISTED = 40
CHECKPOINT = "checkpoint.safetensors"


@dataclass(frozen=True)
class StartWeights:
    tensors: Tensors
    """Those to start from, under our names."""
    left_out: list[str]
    """For the user: all that did not match, in the layers that start fresh."""


def read_start_weights(
    source: Path, architecture: Architecture, heads: list[Part], fresh: list[str]
) -> StartWeights:
    """Refuses any mismatch, except in the `fresh` layers and in the classifier's size."""
    names = [layer.name for layer in architecture.layers]
    for name in fresh:
        if name not in names:
            raise FadeError(f"fresh-layers: {unknown_choice(name, names)}.")
    file, classes = _file_in(source), _run_classes(run_of(source) if source.is_dir() else source)
    given = _load(file, is_resnet=architecture.model in ("resnet18", "resnet34"))
    has_other_classes = classes not in (None, list(map(key, architecture.spec.classes)))
    taken: Tensors = {}
    left_out = ["That run had other classes"] if has_other_classes else []
    if source.is_dir() and classes is None:
        left_out.append("It has no readable summary.json, so its classes are taken to be ours")
    if source.is_dir() and file.name != CHECKPOINT:
        left_out.append("It has no readable checkpoint, so the heads start fresh")
    wrong, wrong_layers = [], []
    for layer in architecture.layers:
        found = _take(given, layer)
        faults = _faults(layer, found)
        is_resized = layer.name == names[-1] and _differs_only_in_classes(layer, found)
        if layer.name in fresh or is_resized or (layer.name == names[-1] and has_other_classes):
            left_out += [f"{layer.name} starts fresh", *(f"  {fault}" for fault in faults)]
        elif faults:
            wrong += faults
            wrong_layers.append(layer.name)
        else:
            taken |= found
    for head in heads:
        if (found := _take(given, head)) and (has_other_classes or _faults(head, found)):
            left_out.append(f"{head.name} starts fresh")
        else:
            taken |= found
    strays = [f"{name}: not in the model" for name in given]
    if wrong or (strays and not fresh):
        raise FadeError(_refusal(source, architecture.model, wrong + strays, wrong_layers))
    if not taken:
        raise FadeError(f"start-weights: nothing of {source} would be used.")
    return StartWeights(taken, left_out + strays)


def _run_classes(source: Path) -> list[str] | None:
    """A run folder says what its logits mean. A bare file does not."""
    try:
        return list(
            map(key, json.loads((source / "summary.json").read_bytes())["images"]["classes"])
        )
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _file_in(source: Path) -> Path:
    """Of a folder, the checkpoint. The model stands in for one that is lost or damaged."""
    if not source.is_dir():
        return source
    try:
        with safe_open(source / CHECKPOINT, "pt"):
            return source / CHECKPOINT
    except (OSError, SafetensorError):
        return source / "model.safetensors"


def _load(path: Path, *, is_resnet: bool) -> Tensors:
    try:
        tensors = with_frozen(path, load_file(path))
        tensors = merged(
            released(of_its_round(path, tensors) if kept_round(path.parent) else tensors)
        )
    except (OSError, SafetensorError) as error:
        raise FadeError(
            f"start-weights: cannot read {path}: {error}. Give a run folder or a safetensors file."
        ) from None
    # DataParallel puts "module." before every name.
    if all(name.startswith("module.") for name in tensors):
        tensors = {name.removeprefix("module."): tensor for name, tensor in tensors.items()}
    return {our_name(name) if is_resnet else name: tensor for name, tensor in tensors.items()}


def _take(given: Tensors, part: Part) -> Tensors:
    """Remove and return the tensors that lie in what this part holds."""
    model = part.skeleton
    owners = tuple(f"{p}." for p in (model.holds if isinstance(model, Graph) else model._modules))
    return {name: given.pop(name) for name in list(given) if f"{name}.".startswith(owners)}


def _faults(layer: Part, found: Tensors) -> list[str]:
    faults = [f"{name}: not in the model" for name in found if name not in layer.blanks]
    for name, blank in layer.blanks.items():
        if name not in found:
            faults += [] if name.endswith(OPTIONAL) else [f"{name}: not in the file"]
        elif found[name].shape != blank.shape:
            theirs, ours = tuple(found[name].shape), tuple(blank.shape)
            faults.append(f"{name}: {theirs} in the file, {ours} in the model")
        elif not found[name].float().isfinite().all():
            faults.append(f"{name}: not finite")
    return faults


def _differs_only_in_classes(layer: Part, found: Tensors) -> bool:
    if found.keys() != layer.blanks.keys():
        return False
    shapes = [(found[name].shape, blank.shape) for name, blank in layer.blanks.items()]
    return any(a != b for a, b in shapes) and all(a[1:] == b[1:] for a, b in shapes)


def _refusal(source: Path, model: str, faults: list[str], layers: list[str]) -> str:
    lines = [f"start-weights: {source} does not match {model}:"]
    lines += [f"  {fault}" for fault in islice(faults, MOST_LISTED)]
    if len(faults) > MOST_LISTED:
        lines.append(f"  and {len(faults) - MOST_LISTED} more")
    if layers == ["stem"]:
        lines.append(
            f"ImageNet's stem needs 3 channels and an image-size of {LARGE_IMAGE} or more."
        )
    if layers:
        lines.append(
            f"To train those layers from scratch, set fresh-layers = '{', '.join(layers)}'."
        )
    else:
        lines.append("The file is of a larger model. Choose that one, or remove these tensors.")
    return "\n".join(lines)
