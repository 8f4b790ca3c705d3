"""Frozen weights, which a run folder holds once. Its checkpoints name them by their hash."""

import hashlib
from contextlib import suppress
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from fade_flower.core.files import NORMS
from fade_flower.core.models.architecture import KEPT, SERVER_STATE, Tensors
from fade_flower.errors import FadeError

FROZEN_FILE, DIGEST = "frozen.safetensors", f"{SERVER_STATE}frozen-sha256"


def digest_of(tensors: Tensors) -> torch.Tensor:
    """Return the tensors' hash.

    It is a tensor itself, since safetensors writes the keys of its metadata in no fixed order.
    """
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}\n".encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return torch.tensor(list(digest.digest()), dtype=torch.uint8)


def frozen_in(file: Path, checkpoint: Tensors) -> Tensors | None:
    """Return the tensors that the checkpoint leaves out, if this file has them unharmed."""
    with suppress(OSError, SafetensorError):
        tensors = load_file(file)
        if file.name != FROZEN_FILE:
            tensors = {name: t for name, t in tensors.items() if name not in checkpoint}
        if digest_of(tensors).equal(checkpoint[DIGEST]):
            return tensors
    return None


def find_frozen(path: Path, checkpoint: Tensors) -> Tensors:
    """Find the frozen tensors of the checkpoint at `path`, in a run folder or its `kept/round-N`.

    A whole model will do as their source.

    Raises FileNotFoundError.
    """
    if DIGEST not in checkpoint:
        return {}
    for folder in (path.parent, path.absolute().parent.parent.parent):
        for name in (FROZEN_FILE, "model.safetensors"):
            if found := frozen_in(folder / name, checkpoint):
                return found
    raise FileNotFoundError(f"its run's {FROZEN_FILE} is lost or damaged")


def with_frozen(path: Path, checkpoint: Tensors) -> Tensors:
    """Return the checkpoint at `path` whole, or raise FileNotFoundError."""
    return find_frozen(path, checkpoint) | {n: t for n, t in checkpoint.items() if n != DIGEST}


def of_its_round(path: Path, checkpoint: Tensors) -> Tensors:
    """Return the checkpoint at `path` with its round's own model, whichever the run would keep."""
    norms = path.with_name(NORMS)
    own = {name: tensor for name, tensor in checkpoint.items() if not name.startswith(KEPT)}
    try:
        return own | (load_file(norms) if norms.exists() else {})
    except SafetensorError:
        raise FadeError(f"{norms} is damaged. Restore it, or choose another round.") from None
