"""`fade split`: writing each client's images as the folder that its device would hold."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from fade_flower.data.federated import FederatedData
from fade_flower.data.images import Images, ImageSpec
from fade_flower.data.names import file_name
from fade_flower.data.splits import grouped
from fade_flower.files import writing


def write_device_folders(data: FederatedData, target: Path) -> list[Path]:
    """Each gets its shard and its share of the held-out images. All appear, or none."""
    clients = len(data.shard_rows)
    folders = [f"client-{client:0{len(str(clients - 1))}}" for client in range(clients)]
    validation, test = _shared_out(data.validation, data), _shared_out(data.test, data)
    target.parent.mkdir(parents=True, exist_ok=True)
    with (
        writing(target),
        tempfile.TemporaryDirectory(dir=target.parent, prefix=".split-") as scratch,
    ):
        draft = Path(scratch, "draft")
        for client, folder in enumerate(folders):
            parts = {
                "train": data.shard(client),
                "validation": validation[client],
                "test": test[client],
            }
            (draft / folder).mkdir(parents=True)
            write = _write_pictures if data.spec.shape[0] in (1, 3) else _write_arrays
            write(parts, data.spec, draft / folder)
        draft.replace(target)
    return [target / folder for folder in folders]


def _shared_out(held_out: Images, data: FederatedData) -> list[Images]:
    """Evenly, unless the data says whose they are."""
    clients = len(data.shard_rows)
    if data.row_owners is None:
        return [held_out[client::clients] for client in range(clients)]
    owners = data.row_owners[held_out.rows]
    owners[owners < 0] = np.arange((owners < 0).sum()) % clients
    return [held_out[rows] for rows in grouped(owners, clients)]


def _write_pictures(parts: dict[str, Images], spec: ImageSpec, folder: Path) -> None:
    for role, images in parts.items():
        # Also when empty, or the device would hold out some of its training images instead.
        (folder / role).mkdir()
        for row, label in zip(images.rows, images.labels, strict=True):
            path = folder / role / file_name(spec.classes[label]) / f"{row:07}.png"
            path.parent.mkdir(exist_ok=True)
            pixels = images.store[row]
            Image.fromarray(pixels if spec.shape[0] == 3 else pixels[..., 0]).save(path)


def _write_arrays(parts: dict[str, Images], spec: ImageSpec, folder: Path) -> None:
    """For the channel counts that PNG cannot hold."""
    arrays = {f"x_{role}": images.pixels() for role, images in parts.items()}
    labels = {f"y_{role}": np.array(spec.classes)[images.labels] for role, images in parts.items()}
    named: dict[str, Any] = arrays | labels
    np.savez(folder / "images.npz", **named)
