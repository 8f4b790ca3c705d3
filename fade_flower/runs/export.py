"""A trained model as one file that needs nothing from this package."""

import logging
import warnings
from importlib.util import find_spec
from pathlib import Path

import torch

from fade_flower.errors import FadeError, missing_extra
from fade_flower.files import replacing
from fade_flower.runs.folder import RunFolder
from fade_flower.runs.trained import load_model, read_spec

TORCH_SUFFIXES = (".pt2", ".pt")


def export(folder: RunFolder, target: Path) -> str:
    """Write the format that the suffix names. Return the line of Python that loads it."""
    suffix = target.suffix.lower()
    if suffix not in (*TORCH_SUFFIXES, ".onnx"):
        raise FadeError(
            f"{target}: end the name in .pt2 (torch.export), .pt (TorchScript) or .onnx."
        )
    if target.exists():
        raise FadeError(f"{target} exists, and is never overwritten. Choose another name.")
    if suffix == ".onnx" and find_spec("onnxscript") is None:
        raise missing_extra("ONNX", "onnx")

    model = load_model(folder.path).requires_grad_(False)
    example = (torch.zeros(2, *read_spec(folder).shape),)
    any_batch = ({0: torch.export.Dim.DYNAMIC},)
    target.parent.mkdir(parents=True, exist_ok=True)
    # The exporters warn at length about their own internals.
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with (
        replacing(target) as draft,
        draft.open("wb") as file,
        warnings.catch_warnings(action="ignore"),
    ):
        if suffix == ".pt":
            # With frozen weights, torch's attention would take a path that has no gradient.
            traced = torch.jit.trace(model.requires_grad_(), example)  # type: ignore[no-untyped-call]
            torch.jit.save(traced, file)
            return f"torch.jit.load({str(target)!r})"
        program = torch.export.export(model, example, dynamic_shapes=any_batch)
        if suffix == ".pt2":
            torch.export.save(program, file)
            return f"torch.export.load({str(target)!r}).module()"
        names = {"input_names": ["pixels"], "output_names": ["logits"]}
        onnx = torch.onnx.export(program, dynamo=True, verbose=False, **names)  # type: ignore[arg-type]
        assert onnx is not None
        file.write(onnx.model_proto.SerializeToString())
        return f"onnxruntime.InferenceSession({str(target)!r})"
