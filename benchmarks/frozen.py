"""The bytes that cross a device's connection when ViT-B/16 is trained with LoRA at 224 pixels.

    python benchmarks/frozen.py runs/frozen [KEY=VALUE ...]

Needs nginx and the `transformers` extra. One device calls the server over TLS, through a relay on
loopback that counts every byte. Run again with the same folder, it carries on where it stopped.
"""

import asyncio
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

import numpy as np

from fade_flower.app.launch.guard import free_port
from fade_flower.app.runs.folder import RunFolder
from fade_flower.core.options.sources import read_pairs
from fade_flower.fleet.folders import LOOPBACK
from loopback import joined, run_signed, server_in

RUN: dict[str, object] = {"model": "hf:google/vit-base-patch16-224", "trainable": "lora"}
RUN |= {"strategy": "fedavg", "budgets": "full", "image-size": 224, "epsilon": "4/255"}
RUN |= {"num-server-rounds": 3, "batch-size": 2, "local-steps": 1, "attack-steps": 1}
RUN |= {"evaluate-every": 0, "evaluate-samples": 1, "test-samples": 1, "report": False}
RUN |= {"keep-every": 1}  # A kept checkpoint's date is its round's end.


@contextmanager
def relay(port: int, to: int, counts: TextIO) -> Iterator[None]:
    """Writes a line for each piece that passes: its time, its bytes down, and its bytes up."""

    async def copy(source: asyncio.StreamReader, target: asyncio.StreamWriter, up: bool) -> None:
        with suppress(OSError):
            while piece := await source.read(2**20):
                print(time.time(), len(piece) * (not up), len(piece) * up, file=counts)
                target.write(piece)
                await target.drain()
        target.close()

    async def connect(caller: asyncio.StreamReader, back: asyncio.StreamWriter) -> None:
        with suppress(OSError, asyncio.CancelledError):
            server, on = await asyncio.open_connection(LOOPBACK, to, limit=2**20)
            await asyncio.gather(copy(caller, on, up=True), copy(server, back, up=False))
        back.close()

    async def serve() -> None:
        listener = await asyncio.start_server(connect, LOOPBACK, port)
        ready.set()
        await asyncio.to_thread(done.wait)
        listener.close()

    ready, done = threading.Event(), threading.Event()
    (thread := threading.Thread(target=lambda: asyncio.run(serve()))).start()
    ready.wait(10)
    try:
        yield
    finally:
        done.set()
        thread.join()


def train(home: Path, changes: dict[str, object]) -> None:
    server, images, port = server_in(home), home / "images.npz", free_port()
    if not images.exists():
        pixels = np.random.default_rng(0).integers(256, size=(40, 224, 224, 3), dtype=np.uint8)
        np.savez(images, x=pixels, y=np.arange(len(pixels)) % 5)
    with (
        (home / "traffic.txt").open("a", buffering=1) as counts,
        relay(port, server.port, counts),
        joined(home, {"data-dir": str(images), "memory-budget": "1GiB", "port": port}),
    ):
        run_signed(home, home / "run", RUN, changes, {"resume": True})


def show(home: Path) -> None:
    folder, pieces = RunFolder(home / "run"), np.loadtxt(home / "traffic.txt")
    rest, totals = pieces[:, 1:].sum(axis=0), []
    print(
        "| | MB down | MB up | both, by the metrics | the ClientApp's peak, MiB |",
        "| --- " * 5 + "|",
        sep="\n",
    )
    for line in folder.read_metrics():
        end = (folder.kept / f"round-{line['round']}" / folder.checkpoint.name).stat().st_mtime
        moved = pieces[(end - line["seconds"] < pieces[:, 0]) & (pieces[:, 0] <= end), 1:].sum(
            axis=0
        )
        rest -= moved
        totals.append(moved.sum())
        peak = line["device_peak_bytes"][0] / 2**20
        cells = [f"{size / 1e6:.2f}" for size in (*moved, line["bytes_down"] + line["bytes_up"])]
        print(f"| round {line['round']} | {' | '.join(cells)} | {peak:.0f} |")
    print(f"| joining, the code and the test | {rest[0] / 1e6:.2f} | {rest[1] / 1e6:.2f} | | |")
    print(f"\nThe second round moved {totals[1] / totals[0]:.1%} of the first one's bytes.")


if __name__ == "__main__":
    place = Path(sys.argv[1]).resolve()
    run = RunFolder(place / "run")
    if not run.summary.exists() or run.read_summary()["status"] != "finished":
        train(place, dict(read_pairs(sys.argv[2:])))
    show(place)
