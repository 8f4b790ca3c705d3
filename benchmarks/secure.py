"""What secure aggregation adds to a round, in one process: time, and bytes.

    python benchmarks/secure.py

All clients train the whole model, and so form one group. They take one clean step on two images.
Each figure is the second of two rounds.
"""

import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any, cast

from flwr.app import Context, Message

from fade_flower.launch.app_folder import load_apps
from fade_flower.runs.folder import RunFolder
from fade_flower.settings.fields import Scalar
from fade_flower.wire.local_grid import LocalGrid, simulated_nodes
from finishing import print_table

CASES = (("cnn7", 3), ("cnn7", 10), ("vgg11", 3))
IDLE: dict[str, Scalar] = {"budgets": "full", "epsilon": 0, "batch-size": 2, "local-steps": 1}
IDLE |= {"num-server-rounds": 2, "evaluate-samples": 1, "test-samples": 1, "report": False}


def measure(out: Path, model: str, clients: int, secure: bool) -> list[float]:
    (server, client), spent = load_apps(), Counter[str]()

    def counted(message: Message, context: Context) -> Message:
        is_counted = message.metadata.group_id == "2"
        down, began = size_of(message), time.monotonic()
        reply = client(message, context)
        if is_counted:
            milliseconds = round(1000 * (time.monotonic() - began))
            spent.update(down=down, up=size_of(reply), milliseconds=milliseconds)
        return reply

    given = dict(IDLE, model=model)
    given |= {"clients-per-round": clients, "secure-aggregation": secure, "output-dir": str(out)}
    grid = LocalGrid(cast(Any, counted), simulated_nodes(clients), given)
    server(grid, grid.server_context)
    line, on_clients = RunFolder(out).read_metrics()[1], spent["milliseconds"] / 1000
    on_server = line["seconds"] - line["energy"]["validation"]["seconds"] - on_clients
    return [
        on_clients / clients,
        on_server,
        *(spent[way] / clients / 2**20 for way in ("down", "up")),
    ]


def size_of(message: Message) -> int:
    """Of its arrays and masked values. Flower's own count fails on the protocol's empty lists."""
    content = message.content
    values = (value for record in content.config_records.values() for value in record.values())
    items = (item for value in values for item in (value if isinstance(value, list) else [value]))
    arrays = sum(record.count_bytes() for record in content.array_records.values())
    return arrays + sum(len(item) for item in items if isinstance(item, bytes | str))


def main(home: Path) -> None:
    rows = []
    for place, (model, clients) in enumerate(CASES):
        pair = (measure(home / f"{place}-{on}", model, clients, on) for on in (False, True))
        cells = [f"{plain:.2f} → {secure:.2f}" for plain, secure in zip(*pair, strict=True)]
        rows.append([f"`{model}`", str(clients), *cells])
    print_table(["model", "clients", "a client, s", "the server, s", "MiB down", "MiB up"], rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
