"""A real device behind nginx: the memory of its processes, its writes, and its model.

    python benchmarks/small_device.py runs/small IMAGES 128MiB [KEY=VALUE ...]

Needs Linux, nginx and the model's extra. IMAGES is the device's folder of image files. By default
it trains ViT-B/16 at 224 pixels for two rounds, each one step of 32 images, and then simulates the
same run in float32, with and without the fast paths. Those two differ only in rounding. Resident
memory counts mapped files. Set DEVICE_PYTHON to give the device an environment of its own.
"""

import json
import math
import sys
import threading
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path

import psutil
import torch

import fade_flower
from fade_flower.app.run_model.experiment import RunExperiment
from fade_flower.app.runs.folder import RunFolder
from fade_flower.core.models.architecture import Tensors
from fade_flower.core.options.sources import read_pairs
from one_device import joined, run_signed, server_in

RUN: dict[str, object] = {"model": "hf:google/vit-base-patch16-224", "strategy": "fade-auto"}
RUN |= {"dataset": "folder", "image-size": 224, "epsilon": "4/255", "report": False}
RUN |= {"num-server-rounds": 2, "local-steps": 1, "evaluate-samples": 1, "test-samples": 1}
RUN |= {"num-clients": 1, "clients-per-round": 1, "split": "iid", "hold-out": "position"}
RUN |= {"bfloat16-attack": False, "bfloat16-update": False}
# Adam's first steps go by the gradient's sign alone, and so would magnify any rounding.
RUN |= {"optimizer": "sgd", "learning-rate": 0.01, "gradient-clip": 1}
SECONDS_BETWEEN_LOOKS = 0.2


def kibibytes(process: psutil.Process, field: str, file: str = "status") -> int:
    lines = Path(f"/proc/{process.pid}/{file}").read_text().splitlines()
    return sum(int(line.split()[1]) for line in lines if line.startswith(f"{field}:"))


def watch(root: psutil.Process, peaks: defaultdict[str, int], done: threading.Event) -> None:
    """Each program's peak, which the kernel keeps, and samples of what all take together."""
    while not done.wait(SECONDS_BETWEEN_LOOKS):
        with suppress(psutil.Error, OSError):
            family = [root, *root.children(recursive=True)]
            peaks["all together"] = max(peaks["all together"], taken_by(family))
            for process in family:
                if name := name_of(process, root):
                    peaks[name] = max(peaks[name], kibibytes(process, "VmHWM"))


def name_of(process: psutil.Process, root: psutil.Process) -> str:
    if "fade_flower.fleet.device.fork_server" in process.cmdline():
        return "the fork server" if process.parent() == root else "a job"
    if "fade_flower.fleet.device.supernode" in process.cmdline():
        return "the SuperNode"
    return "fade join" if process == root else ""


def taken_by(family: list[psutil.Process]) -> int:
    """In KiB. A page that a job shares with the fork server counts once, and so does a file's.

    The kernel's own shares would also give part of each file to the server on this machine.
    """
    files, own = Counter[str](), 0
    for process in family:
        for mapping in process.memory_maps():
            files[mapping.path] = max(files[mapping.path], mapping.rss - mapping.anonymous)
        own += kibibytes(process, "Pss_Anon", "smaps_rollup")
    return own + files.total() // 1024


def measure(home: Path, images: Path, budget: str, changes: dict[str, object]) -> dict[str, int]:
    server, peaks, done = server_in(home), defaultdict[str, int](int), threading.Event()
    with joined(home, images, budget, server.port) as device:
        threading.Thread(target=watch, args=(psutil.Process(device), peaks, done)).start()
        try:
            run_signed(home, home / "run", RUN, changes)
        finally:
            done.set()
    return {name: round(peak / 1024) for name, peak in peaks.items()}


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


def main(folder: str, images: str, budget: str, *pairs: str) -> None:
    home, changes = Path(folder).resolve(), dict(read_pairs(pairs))
    if not (result := home / "peaks.json").exists():
        result.write_text(json.dumps(measure(home, Path(images), budget, changes)))
    real = RunFolder(home / "run")
    simulation = simulated(home / "simulated", Path(images), changes | {"budgets": budget})
    reference = simulated(home / "reference", Path(images), changes | {"fast-path": False})
    print("| process | peak, MiB |\n| --- | ---: |")
    for name, peak in json.loads(result.read_text()).items():
        print(f"| {name} | {peak} |")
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
