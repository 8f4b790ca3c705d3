"""These helpers write messages as files for `memory.py`. They are not run directly.

A fresh process reads the files with no more memory than Flower would take.
"""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path

import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict
from pydantic import TypeAdapter

from fade_flower.core.models.architecture import Architecture, Tensors, blanks_of, names_of, under
from fade_flower.core.updates.traffic import base_groups, cached_groups, matrices_of
from fade_flower.core.updates.transforms import BASE, lacking_bases, transforms_for
from fade_flower.federation.server.delivery import next_piece
from fade_flower.federation.server.replies import most_bytes
from fade_flower.federation.wire.arrays import flatten
from fade_flower.federation.wire.frozen import FROZEN, FrozenArrays, names_in, size_in
from fade_flower.federation.wire.messages import EvalRequest, TrainRequest, pack
from fade_flower.federation.wire.outbox import OUTBOX, Manifest, ask_for_pieces, fetch_request

Request = TrainRequest | EvalRequest


def packed(
    header: Request, tensors: Tensors, architecture: Architecture, planned: int
) -> RecordDict:
    """As the server would for a device, which is `planned` to take so many bytes."""
    if isinstance(header, EvalRequest):
        parts, stores = architecture.layers, header.memory_plan.stores
        groups = cached_groups(parts, matrices_of(parts if stores else ()))
        rest = [name for name in names_of(parts) if name not in set().union(*groups.values())]
        named = FrozenArrays().of(groups, tensors, planned * stores)
        return pack(header, named, arrays=flatten({name: tensors[name] for name in rest}))
    [job], sharing = header.jobs, header.settings.sharing
    parts, prefix = job.received_parts(architecture), job.sent_as("")
    shared = blanks_of(job.shared_parts(architecture)).items()
    tensors = tensors | {name: torch.zeros_like(blank, device="cpu") for name, blank in shared}
    bases = {} if prefix else lacking_bases(job.parts(architecture), sharing, tensors)
    frozen = {name: tensors[name] for part in parts for name in part.frozen}
    for transform in transforms_for(sharing):
        tensors = transform.download(tensors, under(BASE, bases)) | frozen
    groups = cached_groups(parts, job.stored(architecture))
    groups = {} if prefix else groups | base_groups(job.parts(architecture), sharing)
    cached, own = set().union(*groups.values()), set(names_of(job.returned_parts(architecture)))
    rest = [name for name in names_of(parts) if name not in cached]
    content = pack(
        header,
        FrozenArrays().of(groups, tensors | bases, planned * job.memory_plan.stores),
        prefix=flatten({prefix + name: tensors[name] for name in rest if name not in own}),
        arrays=flatten({prefix + name: tensors[name] for name in rest if name in own}),
    )
    if job.memory_plan.streaming:
        ask_for_pieces(content, planned, most_bytes(job, architecture, header.settings))
    return content


def fetches(reply: RecordDict) -> Iterator[RecordDict]:
    """Yield what the server then sends, if this reply has left its tensors in the outbox."""
    if OUTBOX in reply:
        sizes = list(map(size_in, Manifest.of(reply).pieces))
        yield from (fetch_request(at * sizes[0], size) for at, size in enumerate(sizes))
        yield fetch_request()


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
