"""Where a device's reply waits until the server has fetched its pieces."""

import hashlib
import os
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from flwr.app import RecordDict
from torch import Tensor

from fade_flower.core.files import open_private, private_folder, writing
from fade_flower.errors import FadeError
from fade_flower.federation.wire.arrays import LAYOUT, flatten
from fade_flower.federation.wire.held_back import DAY
from fade_flower.federation.wire.outbox import FETCH, LARGEST_PIECE, Manifest, padding, piece_reply


@dataclass(frozen=True)
class Outbox:
    """Keeps a reply in one file, in a folder that the nodes of a machine may share."""

    path: Path

    def put(self, tensors: Iterable[tuple[str, Tensor]], piece_bytes: int) -> tuple[str, Manifest]:
        """Write the tensors one by one, or none if that fails. Return their layout and manifest."""
        layout, sizes = {}, {}
        try:
            private_folder(self.path.parent)
            with writing(self.path), open_private(self.path) as file:
                pieces = _Pieces(file, piece_bytes)
                for name, tensor in tensors:
                    [data] = (array.data for array in flatten({name: tensor}).arrays.values())
                    layout[name], sizes[name] = {name: tuple(tensor.shape)}, len(data)
                    pieces.write(data)
                    pieces.write(padding(len(data)))
                    del data
        except BaseException:
            self.clear()
            raise
        return LAYOUT.dump_json(layout).decode(), Manifest(sizes=sizes, pieces=pieces.names())

    def serve(self, content: RecordDict) -> RecordDict:
        start, size = (int(str(content[FETCH][key])) for key in ("start", "size"))
        if start < 0 or not 0 <= size <= LARGEST_PIECE:
            raise FadeError("The server asks for a piece that no reply has.")
        if not size:
            self.clear()
            return piece_reply(b"")
        try:
            with self.path.open("rb") as file:
                return piece_reply(os.pread(file.fileno(), size, start))
        except OSError as error:
            raise FadeError(f"its outbox cannot be read: {error.strerror}") from None

    def clear(self) -> None:
        """Delete this node's reply, and any that another has left there a day ago."""
        for path in self.path.parent.glob("*"):
            with suppress(OSError):
                if path == self.path or time.time() - path.stat().st_mtime > DAY:
                    path.unlink()


class _Pieces:
    """Writes to a file, and hashes each piece of what it writes."""

    def __init__(self, file: IO[bytes], size: int) -> None:
        self.file, self.size, self.written = file, size, 0
        self.hashes: list[hashlib._Hash] = []

    def write(self, data: bytes) -> None:
        self.file.write(left := memoryview(data))
        while left:
            if not (filled := self.written % self.size):
                self.hashes.append(hashlib.sha256())
            self.hashes[-1].update(part := left[: self.size - filled])
            self.written, left = self.written + len(part), left[len(part) :]

    def names(self) -> list[str]:
        sizes = (min(self.size, self.written - at) for at in range(0, self.written, self.size))
        return [f"{each.hexdigest()}-{size}" for each, size in zip(self.hashes, sizes, strict=True)]
