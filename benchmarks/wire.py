"""Messages as files, for a fresh process to read with no more memory than Flower would take."""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path

from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict
from pydantic import TypeAdapter

from fade_flower.core.models.architecture import Architecture, Tensors, names_of
from fade_flower.core.updates.traffic import cached_groups
from fade_flower.core.updates.transforms import transforms_for
from fade_flower.federation.server.delivery import next_piece
from fade_flower.federation.wire.arrays import flatten
from fade_flower.federation.wire.frozen import FROZEN, FrozenArrays, names_in
from fade_flower.federation.wire.messages import EvalRequest, TrainRequest, pack

Request = TrainRequest | EvalRequest


def packed(
    header: Request, tensors: Tensors, architecture: Architecture, planned: int
) -> RecordDict:
    """As the server would for a device, which is `planned` to take so many bytes."""
    parts, trained, trainable = architecture.layers, architecture.layers, frozenset[str]()
    if isinstance(header, TrainRequest):
        [job] = header.jobs
        parts, trained = job.parts(architecture), job.trained_parts(architecture)
        trainable, stores, prefix = (
            job.trainable(architecture),
            job.memory_plan.stores,
            job.sent_as(""),
        )
        frozen = {name: tensors[name] for part in parts for name in part.frozen}
        for transform in transforms_for(header.settings.sharing):
            tensors = transform.download(tensors, bases={}) | frozen
    else:
        stores, prefix = header.memory_plan.stores, ""
    groups = {} if prefix else cached_groups(parts, trainable, stored=stores)
    cached, own = set().union(*groups.values()), set(names_of(trained))
    rest = [name for name in names_of(parts) if name not in cached]
    return pack(
        header,
        FrozenArrays().of(groups, tensors, planned * stores),
        prefix=flatten({prefix + name: tensors[name] for name in rest if name not in own}),
        arrays=flatten({prefix + name: tensors[name] for name in rest if name in own}),
    )


def write_messages(
    folder: Path, header: Request, tensors: Tensors, architecture: Architecture, planned: int = 0
) -> None:
    """All that a device with an empty cache is sent for this request."""
    (folder / "header.json").write_text(header.model_dump_json(by_alias=True))
    shutil.rmtree(folder / "messages", ignore_errors=True)
    whole, held, is_last = packed(header, tensors, architecture, planned), set[str](), False
    while not is_last:
        content, is_last = next_piece(whole, held) if FROZEN in whole else (whole, True)
        (place := folder / "messages" / f"{len(held):05}").mkdir(parents=True)
        held |= {name for key, name in names_in(content).items() if key in content[FROZEN]}
        keys = {group: list(arrays) for group, arrays in content.array_records.items()}
        configs = {name: dict(record) for name, record in content.config_records.items()}
        (place / "records.json").write_text(json.dumps([keys, configs]))
        for group, arrays in content.array_records.items():
            for number, array in enumerate(arrays.values()):
                (place / f"{group}-{number}").write_bytes(array.data)


def read_header(folder: Path) -> Request:
    return TypeAdapter(Request).validate_json((folder / "header.json").read_bytes())


def read_messages(folder: Path) -> Iterator[RecordDict]:
    for place in sorted((folder / "messages").iterdir()):
        keys, configs = json.loads((place / "records.json").read_text())
        content = RecordDict({name: ConfigRecord(record) for name, record in configs.items()})
        for group, own in keys.items():
            files = {key: place / f"{group}-{number}" for number, key in enumerate(own)}
            content[group] = ArrayRecord(
                {key: Array("", (), "numpy.ndarray", f.read_bytes()) for key, f in files.items()}
            )
        yield content
