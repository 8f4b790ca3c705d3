"""Loading the model in a run folder, and checking that its code still computes the same."""

from collections.abc import Container
from contextlib import suppress
from os import PathLike
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from pydantic import TypeAdapter
from torch import nn

from fade_flower.app.code_digests import digests_of_named, forget_edited
from fade_flower.app.data.bounds import HELD_OUT
from fade_flower.app.run_model.layout import architecture_of, layout_in
from fade_flower.app.runs.folder import RunFolder
from fade_flower.app.runs.kept_rounds import folder_at
from fade_flower.app.runs.provenance import changed_modules, recorded_code
from fade_flower.core.data.samples import DataSpec
from fade_flower.core.models.architecture import Architecture, Tensors, assemble, names_of
from fade_flower.core.options.own_code import OWN_NAME
from fade_flower.core.seeds import rng, seeded_torch
from fade_flower.errors import FadeError
from fade_flower.federation.settings import Settings

OUTPUTS, ORIGIN = "model_outputs", "pretrained_weights"
PROBE_IMAGES, PROBE_LOGITS = 4, 16
# As a share of the largest logit. Processors round differently, by a few millionths of it.
TOLERANCE = 2e-4


def read_spec(folder: RunFolder) -> DataSpec:
    summary = folder.read_summary()
    bounds = list(summary.get(HELD_OUT, {}).values())
    return TypeAdapter(DataSpec).validate_python(summary["images"] | {"held_out": bounds})


def architecture_in(folder: RunFolder, settings: Settings) -> Architecture:
    return architecture_of(settings, read_spec(folder), layout_in(folder.path))


def check_tensors(folder: RunFolder, tensors: Tensors, architecture: Architecture) -> None:
    ours = {name: t.shape for layer in architecture.layers for name, t in layer.blanks.items()}
    theirs = {name: tensor.shape for name, tensor in tensors.items()}
    if differing := {name for name, _ in ours.items() ^ theirs.items()}:
        raise FadeError(
            f"model: {architecture.model} no longer matches {folder.model}, at {min(differing)}. "
            "Restore the code that the run was trained with."
        )


def outputs_record(
    architecture: Architecture, backbone: Tensors, server_round: int
) -> dict[str, Any]:
    """Return what an own model computes, for the summary.

    It uses only the saved weights, and noise.
    """
    if not OWN_NAME.fullmatch(architecture.model):
        return {}
    logits = _outputs(architecture, backbone)
    is_sound = np.isfinite(logits).all()
    return {OUTPUTS: {"round": server_round, "logits": logits.tolist()} if is_sound else None}


def check_model(folder: RunFolder, tensors: Tensors, architecture: Architecture, at: int) -> None:
    """Check by its outputs that the model's code still computes what it did.

    Where the outputs of round `at` are unknown, or follow chance, its source decides.
    """
    check_tensors(folder, tensors, architecture)
    if not OWN_NAME.fullmatch(model := architecture.model):
        return
    summary, now = folder.read_summary(), digests_of_named(model)
    edited = changed_modules(recorded_code(folder, {"model": now}).get("model", {}), now)
    is_same = not edited
    if (record := summary.get(OUTPUTS)) and record["round"] == at:
        found = _outputs(architecture, tensors)
        if _agree(found, record["logits"]):
            return
        is_same &= not _agree(found, _outputs(architecture, tensors, seed=1))
    if not is_same:
        raise FadeError(
            f"model: {model} does not compute what it did for the run in {folder.path}"
            f"{f': {edited} has changed' * bool(edited)}. "
            "Restore the code that the run was trained with, and any file that it reads."
        )


def _outputs(architecture: Architecture, tensors: Tensors, seed: int = 0) -> NDArray[np.float64]:
    """Return the model's first logits for noise of falling contrast.

    The noise is numpy's, whose draws are the same on every processor.
    """
    noise = rng(0, "probe").random((PROBE_IMAGES, *architecture.spec.shape))
    pixels = noise / np.arange(1, PROBE_IMAGES + 1).reshape(-1, 1, 1, 1)
    # This runs in every round, so frozen weights are read in place.
    frozen = {name for layer in architecture.layers for name in layer.frozen}
    model = assembled(architecture, tensors, shared=frozen)
    with suppress(Exception), seeded_torch(seed), torch.no_grad():
        logits = model(torch.tensor(pixels, dtype=next(model.parameters()).dtype))
        return np.array(logits[:, :PROBE_LOGITS].flatten().tolist())
    return np.array([np.nan])  # As of a layer that needs a GPU. The source then decides.


def _agree(found: NDArray[np.float64], known: ArrayLike) -> bool:
    largest = np.abs(known).max()
    return bool(np.isfinite(largest)) and np.allclose(found, known, 0, TOLERANCE * largest)


def assembled(
    architecture: Architecture, tensors: Tensors, shared: Container[str] = ()
) -> nn.Module:
    layers = architecture.layers
    # Copies, since safetensors maps the file into memory.
    own = {n: tensors[n] if n in shared else tensors[n].clone() for n in names_of(layers)}
    return assemble(layers, own).eval()


def load_model(run_dir: str | PathLike[str], round: int | None = None) -> nn.Module:
    """Return the run's model, or that of a `round` that it has kept, on the CPU and in eval mode.

    A model for images takes pixels in [0, 1]. A text model is of transformers' own class.
    """
    architecture, tensors = read_trained(folder_at(run_dir, round))
    if architecture.has_plain_inputs:
        return assembled(architecture, tensors)
    return architecture.backbone.original(tensors)


def read_trained(run: RunFolder | str | PathLike[str]) -> tuple[Architecture, Tensors]:
    folder = run if isinstance(run, RunFolder) else folder_at(run)
    settings = folder.read_settings()
    before, tensors = folder.model_round(), folder.read_model()
    # A run that is going may have replaced the file meanwhile.
    at = now if before in (0, now := folder.model_round()) else 0
    forget_edited()
    architecture = architecture_in(folder, settings)
    check_model(folder, tensors, architecture, at)
    return architecture, tensors
