"""Starting from given weights: an earlier run's, or a safetensors file's."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file

from fade_flower.app.data.names import key, listed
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
    """The run starts from these tensors, which have our names."""
    left_out: list[str]
    """These lines tell the user what became of the classes, and what starts fresh."""


def read_start_weights(
    source: Path, architecture: Architecture, heads: list[Part], fresh: list[str]
) -> StartWeights:
    """Read the weights that a run starts from.

    Refuses any mismatch, except in the `fresh` layers and in the classifier's size.
    """
    names = [layer.name for layer in architecture.layers]
    for name in fresh:
        if name not in names:
            raise FadeError(f"fresh-layers: {unknown_choice(name, names)}.")
    file, classes = _file_in(source), _run_classes(run_of(source) if source.is_dir() else source)
    given = _load(file, is_resnet=architecture.model in ("resnet18", "resnet34"))
    ours = architecture.spec.classes
    rows = _Rows(ours if classes is None else classes, ours)
    taken: Tensors = {}
    left_out = []
    if source.is_dir() and classes is None:
        left_out.append("It has no readable summary.json, so its classes are taken to be ours")
    if source.is_dir() and file.name != CHECKPOINT:
        left_out.append("It has no readable checkpoint, so the heads start fresh")
    wrong, wrong_layers = [], []
    for layer in architecture.layers:
        found, is_lost = _take(given, layer), False
        if layer.name == names[-1]:
            moved = rows.moved(layer, found)
            found = moved or found
            is_lost = moved is None or _differs_only_in_classes(layer, found)
        faults = _faults(layer, found)
        if layer.name in fresh or is_lost:
            left_out += [f"{layer.name} starts fresh", *(f"  {fault}" for fault in faults)]
        elif faults:
            wrong += faults
            wrong_layers.append(layer.name)
        else:
            taken |= found
    for head in heads:
        moved = rows.moved(head, found := _take(given, head))
        if moved and not _faults(head, moved):
            taken |= moved
        elif found:
            left_out.append(f"{head.name} starts fresh")
    strays = [f"{name}: not in the model" for name in given]
    if wrong or (strays and not fresh):
        raise FadeError(_refusal(source, architecture.model, wrong + strays, wrong_layers))
    if not taken:
        raise FadeError(f"start-weights: nothing of {source} would be used.")
    notes = rows.notes(is_kept=not taken.keys().isdisjoint(architecture.layers[-1].blanks))
    return StartWeights(taken, notes + left_out + strays)


class _Rows:
    """Finds each of our classes, by its name, among the rows of an earlier run's classifiers."""

    def __init__(self, theirs: Sequence[str], ours: Sequence[str]) -> None:
        self.theirs, self.ours = theirs, ours
        place = {key(name): row for row, name in enumerate(theirs)}
        self.rows = [place.get(key(name), len(theirs)) for name in ours]
        """A new class has the number after their last."""
        self.are_same = list(map(key, theirs)) == list(map(key, ours))
        self.kept = [name for name in ours if key(name) in place]

    def notes(self, *, is_kept: bool) -> list[str]:
        if self.are_same or not (self.kept and is_kept):
            return [] if self.are_same else ["That run had other classes"]
        kept = set(map(key, self.kept))
        groups = {
            "These classes keep their rows of the classifier": self.kept,
            "These are new, and get fresh rows": [n for n in self.ours if key(n) not in kept],
            "These were that run's only": [n for n in self.theirs if key(n) not in kept],
        }
        return [f"{text}: {listed(own, MOST_LISTED)}" for text, own in groups.items() if own]

    def moved(self, part: Part, found: Tensors) -> Tensors | None:
        """Return the tensors with their rows in our order, or None if they cannot be made to fit.

        A fresh row is the mean of theirs. Its logit is then never the highest, so the model begins
        with the answers that it ended with.
        """
        if self.are_same:
            return found
        counts, blanks = ((len(self.theirs),), (len(self.ours),)), part.blanks
        names = {
            n for n in found.keys() & blanks if (found[n].shape[:1], blanks[n].shape[:1]) == counts
        }
        # A hidden layer may happen to be as wide as there are classes.
        if any(blanks[name].shape[1:2] == counts[1] for name in names & part.classifier):
            names &= part.classifier
        moved = dict(found)
        for name in names:
            given = found[name].float()
            moved[name] = torch.cat([given, given.mean(0, keepdim=True)])[self.rows]
        return moved if self.kept and names and not _faults(part, moved) else None


def _run_classes(source: Path) -> list[str] | None:
    """Return the classes of an earlier run, or None.

    A run folder says what its logits mean. A bare file does not.
    """
    try:
        summary = json.loads((source / "summary.json").read_bytes())
        return list(map(str, summary["images"]["classes"]))
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _file_in(source: Path) -> Path:
    """Return the source if it is a file, or else its checkpoint.

    The model stands in for one that is lost or damaged.
    """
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
