"""A message as files, for a fresh process to read with no more memory than Flower would take."""

from collections.abc import Callable
from pathlib import Path

from flwr.app import Array, RecordDict
from pydantic import TypeAdapter

from fade_flower.models.architecture import Architecture, Part, Tensors, names_of
from fade_flower.updates.transforms import Float16
from fade_flower.wire.arrays import LAYOUT, Flat, flatten
from fade_flower.wire.messages import ARRAYS, PREFIX, EvalRequest, TrainRequest, pack


def write_message(
    folder: Path, header: TrainRequest | EvalRequest, tensors: Tensors, architecture: Architecture
) -> None:
    (folder / "header.json").write_text(header.model_dump_json(by_alias=True))
    groups: dict[str, tuple[Part, ...]] = {PREFIX: (), ARRAYS: architecture.layers}
    sent_as: Callable[[str], str] = str
    if isinstance(header, TrainRequest):
        [job] = header.jobs
        sent_as = job.sent_as
        groups = {
            PREFIX: job.prefix_parts(architecture) + job.suffix_parts(architecture),
            ARRAYS: job.trained_parts(architecture),
        }
    for group, parts in groups.items():
        sent = {sent_as(name): tensors[name] for name in names_of(parts)}
        halves = isinstance(header, TrainRequest) and header.settings.half_transfer
        flat = flatten(Float16().download(sent) if halves else sent)
        (folder / f"{group}.json").write_text(flat.layout)
        for kind, array in flat.arrays.items():
            (folder / f"{group}.{kind}").write_bytes(array.data)


def read_header(folder: Path) -> TrainRequest | EvalRequest:
    return TypeAdapter(TrainRequest | EvalRequest).validate_json(
        (folder / "header.json").read_bytes()
    )


def read_message(folder: Path) -> RecordDict:
    def read(group: str) -> Flat:
        layout = (folder / f"{group}.json").read_text()
        files = {kind: folder / f"{group}.{kind}" for kind in LAYOUT.validate_json(layout)}
        arrays = {
            kind: Array(kind, (), "numpy.ndarray", f.read_bytes()) for kind, f in files.items()
        }
        return Flat(arrays, layout)

    return pack(read_header(folder), **{group: read(group) for group in (PREFIX, ARRAYS)})
