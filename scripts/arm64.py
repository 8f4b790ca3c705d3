"""Check an arm64 device, as docker/install.sh has installed it, against the simulation.

    python scripts/arm64.py PREFIX FOLDER

The device is the install in PREFIX, and this Python is its server, over TLS on loopback. FOLDER
must be new, and gets the fleet, the runs and the logs. `make arm64` runs this under emulation.
"""

import json
import math
import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import distributions
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tomli_w

from fade_flower.app.launch.guard import HOST, free_port, listens
from fade_flower.app.run_model.experiment import RunExperiment
from fade_flower.app.runs.folder import RunFolder
from fade_flower.core.models.architecture import Tensors

FADE = sys.executable, "-m", "fade_flower"
BUDGET, IMAGES, DEVICE = "4MiB", "images.npz", "fleet/device-0"
MOST_SECONDS = 900
# nvidia-ml-py is a small Python module that reads a GPU's power.
UNWANTED = re.compile("ray|triton|cuda.*|nvidia.(?!ml.py).*|timm|torchvision|transformers")
CUDA_LIBRARY = re.compile(r"lib(cu(da|dart|dnn|blas)|torch_cuda)\.so.*")

SHARED: dict[str, object] = {"dataset": "folder", "image-size": 16, "hold-out": "position"}
SHARED |= {"num-clients": 1, "clients-per-round": 1, "split": "iid", "report": False}
SHARED |= {"evaluate-samples": 1, "test-samples": 1, "epsilon": 0, "device": "cpu"}
SHARED |= {"local-steps": 2, "bfloat16-attack": False, "bfloat16-update": False}
# Adam's first steps go by the gradient's sign alone, and so would magnify any rounding.
SHARED |= {"optimizer": "sgd", "learning-rate": 0.01, "batch-size": 4}


class Case(NamedTuple):
    settings: dict[str, object]
    tolerance: float
    """The most that the device's model may be off, as a share of the change that training made."""


VIT: dict[str, object] = {"model": "timm:vit_tiny_patch16_224", "pretrained": False}
VIT |= {"model-options": "embed_dim = 96, patch_size = 8"}
CNN: dict[str, object] = {"model": "cnn7-small", "image-size": 32, "batch-size": 16}
# The attack follows the sign of a gradient, which rounding can flip.
ATTACK: dict[str, object] = {"train-epsilon": "8/255", "attack-steps": 1, "epsilon-ramp": 0}
CASES = {
    "streamed": Case(VIT | {"strategy": "fade-auto", "num-server-rounds": 1}, 1e-4),
    "module": Case(CNN | ATTACK | {"strategy": "fade", "num-server-rounds": 2}, 2e-2),
}


def require(holds: object, failure: str) -> None:
    if not holds:
        sys.exit(f"FAILED: {failure}")


def call(*command: str) -> None:
    print("$", *command, flush=True)
    status = subprocess.run(command, timeout=MOST_SECONDS).returncode
    require(status == 0, f"that command exited with {status}. The logs are in {Path.cwd()}.")


@contextmanager
def running(log: str, *command: str) -> Iterator[subprocess.Popen[bytes]]:
    with (
        Path(log).open("w") as file,
        subprocess.Popen(command, stdout=file, stderr=file) as process,
    ):
        try:
            yield process
        finally:
            process.terminate()


def check_install(prefix: Path) -> None:
    code = "import mmap, os, sys; print(os.uname().machine, mmap.PAGESIZE, *sys.path, sep='\\n')"
    printed = subprocess.check_output([prefix / "bin/python", "-I", "-c", code], text=True)
    machine, page, *path = printed.splitlines()
    require(machine == "aarch64", f"the device is {machine}.")
    found = {each.name.lower(): each.version for each in distributions(path=path)}
    unwanted = [name for name in found if UNWANTED.fullmatch(name)]
    unwanted += [file.name for file in prefix.rglob("lib*") if CUDA_LIBRARY.fullmatch(file.name)]
    require(not unwanted, f"the device has {', '.join(unwanted)}.")
    print(f"The device is {machine}, with pages of {page} bytes and torch {found['torch']}.")


def distance(one: Tensors, other: Tensors) -> float:
    """Return the L2 distance between two models, without BatchNorm's counters."""
    names = [name for name, tensor in one.items() if tensor.is_floating_point()]
    return math.hypot(*(float((one[name].double() - other[name]).norm()) for name in names))


def check_training(name: str, case: Case) -> None:
    """Train on the device and in a simulation, and compare the two models."""
    Path(config := f"{name}.toml").write_text(tomli_w.dumps(SHARED | case.settings))
    call(*FADE, "fleet", "sign", "fleet", config)
    call(*FADE, "run", config, "--fleet", "fleet", "--out", name)
    here = "--runtime", "local", "--set", f"data-dir={IMAGES}", "--set", f"budgets={BUDGET}"
    call(*FADE, "run", config, *here, "--out", f"{name}-simulated")

    real, simulated = RunFolder(Path(name)), RunFolder(Path(f"{name}-simulated"))
    trained, wanted = real.read_model(), simulated.read_model()
    layers, weights = real.read_summary()["layers"], sum(t.nbytes for t in trained.values())
    for line in real.read_metrics():
        require(line["devices"] == [0], f"the device did not train: {json.dumps(line)}")
        is_whole = (line["module_starts"], line["module_stops"]) == ([0], [len(layers)])
        # Only a streamed job trains a whole model in less memory than its weights take.
        way = "module" if not is_whole else "streamed" * (line["memory_bytes"][0] < weights)
        require(way == name, f"the job was not {name}: {json.dumps(line)}")
    start = RunExperiment(simulated.read_settings()).start_tensors()
    gap = distance(wanted, trained) / distance(wanted, start)
    print(f"{name}: {gap:.2g} of the change from the simulation. The limit is {case.tolerance}.")
    require(gap <= case.tolerance, "the device's model is not the simulation's.")


def main(prefix: Path, folder: Path) -> None:
    folder.mkdir(parents=True)
    os.chdir(folder)
    os.environ |= {"XDG_CACHE_HOME": str(folder / "cache"), "FLWR_HOME": str(folder / "flwr")}
    check_install(prefix)

    pixels = np.random.default_rng(0).integers(256, size=(60, 32, 32, 3), dtype=np.uint8)
    np.savez(IMAGES, x=pixels, y=np.arange(len(pixels)) % 2)
    port = free_port()
    call(*FADE, "fleet", "init", "fleet", "--server", HOST, "--port", str(port), "--devices", "1")
    fade = "env", "-u", "PYTHONPATH", f"{prefix}/bin/fade"  # It must run what was installed.
    device = DEVICE, "--data-dir", IMAGES, "--memory-budget", BUDGET
    with running("server.log", *FADE, "fleet", "serve", "fleet") as server:
        while server.poll() is None and not listens(port):
            time.sleep(0.2)
        call(*fade, "doctor", *device, "--set", "batch-size=2", "--set", "attack-steps=1")
    with running("device.log", *fade, "join", *device):
        for name, case in CASES.items():
            check_training(name, case)
    print("The arm64 device has passed.")


if __name__ == "__main__":
    main(*(Path(given).absolute() for given in sys.argv[1:]))
