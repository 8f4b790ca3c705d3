"""`fade split`: writing each client's samples as the folder that its device would hold."""

import tempfile
from collections.abc import Container
from pathlib import Path

import numpy as np

from fade_flower.app.data.reader import Reader
from fade_flower.core.data.samples import Samples, grouped
from fade_flower.core.files import make_private, writing
from fade_flower.federation.data.federated import FederatedData

IMAGES = Reader()


def write_device_folders(
    data: FederatedData, target: Path, reader: Reader = IMAGES, withdrawn: Container[int] = ()
) -> list[Path]:
    """Write each client's folder, with its shard and its share of the held-out images.

    All appear, or none.
    """
    clients = len(data.shard_rows)
    digits = len(str(clients - 1))
    folders = {c: f"client-{c:0{digits}}" for c in range(clients) if c not in withdrawn}
    validation, test = _shared_out(data.validation, data), _shared_out(data.test, data)
    target.parent.mkdir(parents=True, exist_ok=True)
    with (
        writing(target),
        tempfile.TemporaryDirectory(dir=target.parent, prefix=".split-") as scratch,
    ):
        draft = Path(scratch, "draft")
        for client, folder in folders.items():
            parts = {
                "train": data.shard(client),
                "validation": validation[client],
                "test": test[client],
            }
            (draft / folder).mkdir(parents=True)
            reader.write(parts, data.spec, draft / folder)
        make_private(draft)
        draft.replace(target)
    return [target / folder for folder in folders.values()]


def _shared_out(held_out: Samples, data: FederatedData) -> list[Samples]:
    """Share held-out samples out evenly among the clients, unless the data says whose they are."""
    clients = len(data.shard_rows)
    if data.row_owners is None:
        return [held_out[client::clients] for client in range(clients)]
    owners = data.row_owners[held_out.rows]
    owners[owners < 0] = np.arange((owners < 0).sum()) % clients
    return [held_out[rows] for rows in grouped(owners, clients)]
