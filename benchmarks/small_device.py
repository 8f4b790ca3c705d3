"""The memory of a real device's processes, from its joining to the test of the trained model.

    python benchmarks/small_device.py runs/small IMAGES 256MiB [KEY=VALUE ...]

Needs Linux, nginx and the model's extra. IMAGES is the device's folder of image files. By default
it trains ViT-B/16 at 224 pixels for one step of 32 images. Resident memory counts mapped files.
Set DEVICE_PYTHON to give the device an environment of its own.
"""

import json
import sys
import threading
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path

import psutil

from fade_flower.app.runs.folder import RunFolder
from fade_flower.core.options.sources import read_pairs
from one_device import joined, run_signed, server_in

RUN: dict[str, object] = {"model": "hf:google/vit-base-patch16-224", "strategy": "fade-auto"}
RUN |= {"dataset": "folder", "image-size": 224, "epsilon": "4/255", "report": False}
RUN |= {"num-server-rounds": 1, "local-steps": 1, "evaluate-samples": 1, "test-samples": 2}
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
                name = name_of(process, root)
                peaks[name] = max(peaks[name], kibibytes(process, "VmHWM"))


def name_of(process: psutil.Process, root: psutil.Process) -> str:
    if "fade_flower.fleet.device.fork_server" in process.cmdline():
        return "the fork server" if process.parent() == root else "a job"
    return "fade join" if process == root else "the SuperNode"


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


def main(folder: str, images: str, budget: str, *pairs: str) -> None:
    home = Path(folder).resolve()
    if not (result := home / "peaks.json").exists():
        result.write_text(json.dumps(measure(home, Path(images), budget, dict(read_pairs(pairs)))))
    print("| process | peak, MiB |\n| --- | ---: |")
    for name, peak in json.loads(result.read_text()).items():
        print(f"| {name} | {peak} |")
    for line in RunFolder(home / "run").read_metrics():
        planned, [seconds] = line["memory_bytes"][0] / 2**20, line["device_seconds"]
        print(f"\nRound {line['round']}: {planned:.0f} MiB planned, {seconds:.0f} s of training")


if __name__ == "__main__":
    main(*sys.argv[1:])
