"""A real device behind nginx: the memory of its processes, its writes, and its model.

    python benchmarks/small_device.py runs/small IMAGES 550MiB [KEY=VALUE ...]

Needs Linux, nginx and the model's extra. IMAGES is the device's folder of image files, and the size
its memory-limit. By default it trains ViT-B/16 at 224 pixels for two rounds, each one step of 32
images. It then simulates the same run in float32, with and without the fast paths, which differ
only in rounding. Resident memory counts mapped files. `support/loopback.py` explains DEVICE_PYTHON.
"""

import json
import math
import sys
import threading
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import psutil
import torch

import fade_flower
from fade_flower.app.run_model.experiment import RunExperiment
from fade_flower.app.runs.folder import RunFolder
from fade_flower.core.models.architecture import Tensors
from fade_flower.core.options.sources import read_pairs
from fade_flower.federation.server.status import Devices
from fade_flower.fleet.device.node import SECONDS_UNTIL_IDLE
from support.loopback import Program, family_of, joined, run_signed, sampled, server_in

RUN: dict[str, object] = {"model": "hf:google/vit-base-patch16-224", "strategy": "fade-auto"}
RUN |= {"dataset": "folder", "image-size": 224, "epsilon": "4/255", "report": False}
RUN |= {"num-server-rounds": 2, "local-steps": 1, "evaluate-samples": 1, "test-samples": 1}
RUN |= {"num-clients": 1, "clients-per-round": 1, "split": "iid", "hold-out": "position"}
RUN |= {"bfloat16-attack": False, "bfloat16-update": False}
# Adam's first steps go by the gradient's sign alone, and so would magnify any rounding.
RUN |= {"optimizer": "sgd", "learning-rate": 0.01, "gradient-clip": 1}
SECONDS_BETWEEN_LOOKS = 0.4
READ = "read from the disk by one job"


def watch(root: Program, peaks: defaultdict[str, float], done: threading.Event) -> None:
    """Note the most that all the processes take together, and how much between two jobs."""
    while not done.wait(SECONDS_BETWEEN_LOOKS):
        count, taken = len(family_of(root)), sampled(root) or 0
        peaks["at its peak"] = max(peaks["at its peak"], taken)
        if count == len(family_of(root)) == 2:  # `fade join` and the fork server.
            peaks["between jobs"] = taken
        with suppress(psutil.Error):
            for job in family_of(root)[2:]:
                peaks[READ] = max(peaks[READ], job.io_counters().read_bytes / 2**20)


def measure(home: Path, images: Path, limit: str, changes: dict[str, object]) -> dict[str, int]:
    server, peaks, done = server_in(home), defaultdict[str, float](float), threading.Event()
    with joined(home, {"data-dir": str(images.resolve()), "memory-limit": limit}) as device:
        threading.Thread(target=watch, args=(device, peaks, done)).start()
        try:
            run_signed(home, home / "run", RUN, changes)
        finally:
            done.set()
        time.sleep(SECONDS_UNTIL_IDLE + 10)
        peaks["idle, a minute later"] = sampled(device) or 0
    peaks["its budget"] = (Devices.read(server.status).by_client[0].budget_bytes or 0) / 2**20
    return {name: round(peak) for name, peak in peaks.items()}


def simulated(out: Path, images: Path, changes: dict[str, object]) -> RunFolder:
    given = RUN | {"data-dir": str(images), "budgets": "full"} | changes
    return RunFolder(fade_flower.run(given, out=out, resume=True, runtime="local"))


def length(tensors: Tensors, origin: Tensors) -> float:
    return math.hypot(*(float((t.double() - origin[n]).norm()) for n, t in tensors.items()))


def compare(simulation: RunFolder, others: dict[str, RunFolder]) -> None:
    start = RunExperiment(simulation.read_settings()).start_tensors()
    wanted = simulation.read_tensors(simulation.model)
    change, size = length(wanted, start), length(wanted, dict.fromkeys(wanted, torch.zeros(())))
    print(f"\nThe simulation changes the model by {change:.3g} in L2. Against its model:\n")
    print("| model | tensors that moved | gap / change | gap / model | largest gap in a value |")
    print("| --- | ---: | ---: | ---: | ---: |")
    for name, folder in others.items():
        own = folder.read_tensors(folder.model)
        moved, gap = sum(not t.equal(start[n]) for n, t in own.items()), length(own, wanted)
        largest = max(float((t - wanted[n]).abs().max()) for n, t in own.items())
        cells = f"{moved} of {len(own)} | {gap / change:.2g} | {gap / size:.2g} | {largest:.2g}"
        print(f"| {name} | {cells} |")


def main(folder: str, images: str, limit: str, *pairs: str) -> None:
    home, changes = Path(folder).resolve(), dict(read_pairs(pairs))
    if not (result := home / "peaks.json").exists():
        result.write_text(json.dumps(measure(home, Path(images), limit, changes)))
    real, sizes = RunFolder(home / "run"), json.loads(result.read_text())
    print("| the device | MiB |\n| --- | ---: |")
    for name, size in sizes.items():
        print(f"| {name} | {size} |", flush=True)
    budget = f"{sizes['its budget']}MiB"
    simulation = simulated(home / "simulated", Path(images), changes | {"budgets": budget})
    reference = simulated(home / "reference", Path(images), changes | {"fast-path": False})
    ledger = (state := home / "fleet/device-0/state") / "writes/ledger.json"
    written = sum(json.loads(ledger.read_text()).values()) if ledger.exists() else 0
    decoded = sum(file.stat().st_size for file in (state / "cache").rglob("*"))
    print(f"\nThe device wrote {written / 1e6:.0f} MB. {decoded / 1e6:.0f} MB are decoded images.")
    for line, other in zip(real.read_metrics(), simulation.read_metrics(), strict=True):
        planned, [seconds] = line["memory_bytes"][0] / 2**20, line["device_seconds"]
        print(
            f"Round {line['round']}: {planned:.0f} MiB planned, {seconds:.0f} s of training in "
            f"{line['seconds']:.0f} s, loss {line['loss']:.7f} against {other['loss']:.7f}"
        )
    compare(simulation, {"the device's": real, "the simulation's without fast paths": reference})


if __name__ == "__main__":
    main(*sys.argv[1:])
