"""A file in the format of safetensors, written and read a tensor at a time."""

import json
import mmap
from pathlib import Path
from typing import IO

import torch

from fade_flower.core.models.architecture import Tensors
from fade_flower.core.updates.lazy import loaded
from fade_flower.federation.wire.arrays import left_on_disk, vectors_loaded

TYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
TYPES |= {"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8}
TYPES |= {"U8": torch.uint8, "BOOL": torch.bool}
LENGTH_BYTES = 8


def write_tensors(file: IO[bytes], tensors: Tensors) -> None:
    words, header, end = {dtype: word for word, dtype in TYPES.items()}, {}, 0
    # The widest first, so that each is aligned.
    names = sorted(tensors, key=lambda name: (-tensors[name].element_size(), name))
    for name in names:
        tensor, start = tensors[name], end
        end += tensor.nbytes
        header[name] = {"dtype": words[tensor.dtype], "shape": tensor.shape}
        header[name]["data_offsets"] = [start, end]
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % LENGTH_BYTES)
    file.write(len(text).to_bytes(LENGTH_BYTES, "little") + text)
    for name in (name for name in names if tensors[name].numel()):
        values = loaded(tensors[name]).detach().cpu().contiguous()
        file.write(values.view(-1).view(torch.uint8).numpy().data)


def mapped_tensors(path: Path) -> Tensors:
    """Return the tensors of a sound file. Its matrices stay on the disk."""
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(LENGTH_BYTES), "little")))
        first, pages = file.tell(), mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    whole = torch.frombuffer(pages, dtype=torch.uint8)[first:]
    views = {
        name: whole[slice(*entry["data_offsets"])].view(TYPES[entry["dtype"]]).view(entry["shape"])
        for name, entry in header.items()
    }
    return vectors_loaded(left_on_disk(views, pages))
