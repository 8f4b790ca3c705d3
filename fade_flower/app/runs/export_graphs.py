"""A model as one file of weights and operators, which needs no class to load."""

import io
import logging
import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.export import ExportedProgram

from fade_flower.app.runs.exportable import Exportable, Exported


def as_torchscript(run: Exportable, target: str) -> Exported:
    # With frozen weights, torch's attention would take a path that has no gradient.
    model = run.model.requires_grad_()
    # Its own check wants the same graph without gradients, which a checkpoint does not give.
    traced = torch.jit.trace(model, run.example(), check_trace=False)  # type: ignore[no-untyped-call]
    run.check(traced)
    torch.jit.save(traced, file := io.BytesIO(), run.metadata())
    return Exported(
        {"": file.getvalue()}, f"torch.jit.load({target!r})", run.preprocessing.in_words()
    )


def _program(run: Exportable) -> ExportedProgram:
    any_batch = ({0: torch.export.Dim.DYNAMIC},)
    # Strict tracing, the default of torch 2.7, fails on a model that was cut.
    return torch.export.export(run.model, (run.example(),), dynamic_shapes=any_batch, strict=False)


def as_program(run: Exportable, target: str) -> Exported:
    torch.export.save(_program(run), file := io.BytesIO(), extra_files=run.metadata())
    code = f"torch.export.load({target!r}).module()"
    return Exported({"": file.getvalue()}, code, run.preprocessing.in_words())


def as_onnx(run: Exportable, target: str) -> Exported:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    program, aten = _program(run), torch.ops.aten
    pools = {aten.adaptive_max_pool1d.default, aten.adaptive_max_pool2d.default}
    if any(node.target in pools for node in program.graph.nodes):
        program = program.run_decompositions(dict.fromkeys(pools, _adaptive_max_pool))
    names = {"input_names": ["pixels"], "output_names": ["logits"]}
    onnx = torch.onnx.export(program, dynamo=True, verbose=False, **names)  # type: ignore[arg-type]
    assert onnx is not None
    onnx.model.metadata_props.update(run.metadata())
    code = f"onnxruntime.InferenceSession({target!r})"
    return Exported({"": onnx.model_proto.SerializeToString()}, code, run.preprocessing.in_words())


def _adaptive_max_pool(maps: Tensor, sizes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Return the maxima and their places, axis by axis, since ONNX has no uneven windows."""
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
