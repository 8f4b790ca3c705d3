"""A trained model as one file that needs nothing from this package."""

import io
import logging
import math
import re
import warnings
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from fade_flower.errors import FadeError, missing_extra
from fade_flower.files import write_whole
from fade_flower.runs.folder import RunFolder
from fade_flower.runs.trained import load_model, read_spec

MAX_REASON = 300


def export(folder: RunFolder, target: Path) -> str:
    """Write the format that the suffix names. Return the line of Python that loads it."""
    suffix = target.suffix.lower()
    if suffix not in FORMATS:
        raise FadeError(
            f"{target}: end the name in .pt2 (torch.export), .pt (TorchScript) or .onnx."
        )
    if target.exists():
        raise FadeError(f"{target} exists, and is never overwritten. Choose another name.")
    if suffix == ".onnx" and find_spec("onnxscript") is None:
        raise missing_extra("ONNX", "onnx")

    model = load_model(folder.path).requires_grad_(False)
    example = torch.zeros(2, *read_spec(folder).shape)
    convert, how_to_load = FORMATS[suffix]
    # The exporters warn at length about their own internals.
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            content = convert(model, example)
    except Exception as error:
        others = " or ".join(other for other in FORMATS if other != suffix)
        raise FadeError(
            f"The model cannot be exported as {suffix}: {_reason(error)}\nTry {others}."
        ) from None
    target.parent.mkdir(parents=True, exist_ok=True)
    write_whole(target, content)
    return how_to_load.format(repr(str(target)))


def _as_torchscript(model: nn.Module, example: Tensor) -> bytes:
    # With frozen weights, torch's attention would take a path that has no gradient.
    traced = torch.jit.trace(model.requires_grad_(), example)  # type: ignore[no-untyped-call]
    torch.jit.save(traced, file := io.BytesIO())
    return file.getvalue()


def _program(model: nn.Module, example: Tensor) -> ExportedProgram:
    return torch.export.export(model, (example,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))


def _as_program(model: nn.Module, example: Tensor) -> bytes:
    torch.export.save(_program(model, example), file := io.BytesIO())
    return file.getvalue()


def _as_onnx(model: nn.Module, example: Tensor) -> bytes:
    program, aten = _program(model, example), torch.ops.aten
    pools = {aten.adaptive_max_pool1d.default, aten.adaptive_max_pool2d.default}
    if any(node.target in pools for node in program.graph.nodes):
        program = program.run_decompositions(dict.fromkeys(pools, _adaptive_max_pool))
    names = {"input_names": ["pixels"], "output_names": ["logits"]}
    onnx = torch.onnx.export(program, dynamo=True, verbose=False, **names)  # type: ignore[arg-type]
    assert onnx is not None
    return bytes(onnx.model_proto.SerializeToString())


def _adaptive_max_pool(maps: Tensor, sizes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The maxima and their places, axis by axis: ONNX has no pool with uneven windows."""
    sides = maps.shape[-len(sizes) :]
    places = torch.arange(sides.numel()).view(sides).expand_as(maps)
    for axis in range(-1, -len(sizes) - 1, -1):
        side, size, best = sides[axis], sizes[axis], []
        for cell in range(size):
            start, stop = cell * side // size, math.ceil((cell + 1) * side / size)
            best.append(start + maps.narrow(axis, start, stop - start).argmax(axis, keepdim=True))
        chosen = torch.cat(best, axis)
        maps, places = maps.gather(axis, chosen), places.gather(axis, chosen)
    return maps, places


def _reason(error: BaseException) -> str:
    """The innermost error, after the operator if any of the errors around it names one."""
    texts = [str(error)]
    while cause := error.__cause__:
        texts.append(str(error := cause))
    operator = re.search(r"(?:ops\.|op=')(\w+\.\w+)", "\n".join(reversed(texts)))
    first_line = texts[-1].strip().partition("\n")[0][:MAX_REASON] or type(error).__name__
    return f"it fails at the operator {operator[1]}. {first_line}" if operator else first_line


FORMATS: dict[str, tuple[Callable[[nn.Module, Tensor], bytes], str]] = {
    ".pt2": (_as_program, "torch.export.load({}).module()"),
    ".pt": (_as_torchscript, "torch.jit.load({})"),
    ".onnx": (_as_onnx, "onnxruntime.InferenceSession({})"),
}
