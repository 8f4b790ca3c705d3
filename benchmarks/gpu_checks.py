"""These are the checks that `make gpu-quick` runs, each in a process of its own.

    python benchmarks/gpu_checks.py cuda accuracy cuda-graph

A check prints its figures and returns whether they are right, or raises Skipped. On a CPU the
sizes are tiny: that shows that the checks run, and says nothing of a GPU.
"""

import json
import logging
import os
import platform
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from xml.etree import ElementTree

import psutil
import torch

import fade_flower
from fade_flower.core.hardware import describe, gpu_of, pick_device
from fade_flower.core.memory import free_bytes
from fade_flower.core.options.budgets import size_text
from fade_flower.core.runtime_cost import measure_fixed_cost

ROOT = Path(__file__).resolve().parent.parent
BOARD_FILES = ("/proc/device-tree/model", "/etc/nv_tegra_release", "/proc/driver/nvidia/version")
# Of a gradient's length. Rounding switches a few ReLUs and pools, and a GPU rounds float32 to TF32.
MOST_ERROR = {"float32": 0.15, "bfloat16": 0.3, "compiled": 0.3, "weights": 0.15}
# Clean and robust. Three seeds of the same work on a CPU gave 61 ± 6% and 37 ± 5%.
LEAST_ACCURACY = {"cuda": (0.45, 0.22), "cpu": (0.3, 0.2)}
PATHS: dict[str, dict[str, object]] = {
    "reference": {"fast-path": False},
    "eager": {"cuda-graphs": False, "bfloat16-attack": False},
    "cuda-graph": {"compile": False, "bfloat16-update": True},
    "compiled": {"compile": True, "bfloat16-update": True},
}
TINY_WORK = {"num-server-rounds": 10, "clients-per-round": 2, "local-steps": 5, "batch-size": 32}
TINY_WORK |= {"attack-steps": 1, "test-samples": 100}
# The arguments of `memory.py` on each kind of hardware. `--only` fails a job of another kind.
MODULES = "--set strategy=fade --models"
STREAMED = "--only streamed --set batch-size=8 --models vit-small --budgets"
LORA = "--only disk --set batch-size=8 trainable=lora --models vit-small --budgets"
JOBS = {
    "modules": {
        "cuda": f"{MODULES} vgg11 --budgets 110MiB full",
        "cpu": f"{MODULES} cnn7-small --budgets full",
    },
    "streamed": {"cuda": f"{STREAMED} 42MiB", "cpu": f"{STREAMED} 12MiB"},
    "lora": {"cuda": f"{LORA} 42MiB", "cpu": f"{LORA} 12MiB"},
}


class Skipped(Exception):
    """The check cannot run here, for the reason that this gives."""


def machine(device: torch.device) -> bool:
    """Print the hardware and versions, and check that torch has kernels for this GPU."""
    from fade_flower.app.cli.trial import convolution_error

    print(describe(device))
    for file in map(Path, BOARD_FILES):
        with suppress(OSError):
            print(file.read_text().splitlines()[0].rstrip("\0"))
    print(
        f"{os.cpu_count()} cores, {platform.machine()}, {size_text(psutil.virtual_memory().total)}"
    )
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        print(f"sm_{card.major}{card.minor}, {size_text(card.total_memory)}, {gpu_of(device)}")
        print(f"CUDA {torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}")  # type: ignore[no-untyped-call]
    print(
        ", ".join(f"{name} {version(name)}" for name in ("fade-flower", "flwr", "torch", "numpy"))
    )
    fixed = measure_fixed_cost(device)
    print(f"The runtime takes {size_text(fixed)}, and {size_text(free_bytes(device))} are free")
    print(f"A convolution is {(error := convolution_error(device)):.1e} off float64")
    return error < 0.01


def tests(device: torch.device) -> bool:
    """Run the tests marked `gpu`. A file that needs a missing package is skipped, by name."""
    import pytest

    results = Path(tempfile.mkdtemp(), "results.xml")
    options = ["-m", "gpu", "-q", "-rsfE", "--tb=short", "--durations=3", "-p", "no:cacheprovider"]
    # Plugins that happen to be installed may not suit the packed pytest.
    os.environ |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": ""}
    if pytest.main([str(ROOT / "tests"), *options, f"--junitxml={results}"]):
        return False
    if all(
        case.find("skipped") is not None for case in ElementTree.parse(results).iter("testcase")
    ):
        raise Skipped("No test ran.")
    return True


def gradients(device: torch.device) -> bool:
    """Compare the gradients of the weights, and of each form of the attack, with float64."""
    from support.gradients import errors_of_modules

    sound = []
    for module, errors in errors_of_modules(device):
        print(f"{module}, off float64 by:", ", ".join(f"{k} {e:.4f}" for k, e in errors.items()))
        sound += [error <= MOST_ERROR[form] for form, error in errors.items()]
    return bool(sound) and all(sound)


def update(device: torch.device, kind: str) -> bool:
    """Compare a round that is streamed, with LoRA or on text with the plain update on the CPU."""
    from support.agreement import errors_of_round

    if kind == "text" and not find_spec("transformers"):
        raise Skipped("Text needs transformers, which `gpu_pack.py --text` packs.")
    way, errors = errors_of_round(device, kind)
    print(f"Trained {way}. {len(errors)} matrices are off by at most {max(errors.values()):.4f}")
    is_close = all(error <= MOST_ERROR["weights"] for error in errors.values())
    return is_close and (way == "streamed") == (kind == "streamed")


def memory(device: torch.device, kind: str) -> bool:
    """Run each job in a fresh process, as on a device, and compare its memory with its plan."""
    words = ["--device", device.type, *JOBS[kind][device.type].split()]
    script, rows = ROOT / "benchmarks" / "memory.py", Path(tempfile.mkdtemp(), "rows.jsonl")
    return not subprocess.run([sys.executable, script, rows, *words], check=False).returncode


def accuracy(device: torch.device, path: str) -> bool:
    """Check that a run of `parity.py`'s work learns, and keeps to this path."""
    from parity import WORK

    on_cpu = device.type == "cpu"
    if on_cpu and path in ("cuda-graph", "compiled"):
        raise Skipped("Only a GPU takes this path.")
    tiny = TINY_WORK | {"split": "iid", "epsilon": 0.05} if on_cpu else {}
    given = WORK | tiny | PATHS[path] | {"device": device.type, "report": False}
    run = fade_flower.run(given, out=Path(tempfile.mkdtemp(), "run"), runtime="local")
    summary = json.loads((run / "summary.json").read_text())
    clean, robust = summary["clean_accuracy"], summary["pgd_accuracy"]
    print(f"Clean {clean:.1%}, robust {robust:.1%}. Paths that ran:", *summary["training_paths"])
    ran = {each.removesuffix("+bfloat16") for each in summary["training_paths"]}
    least_clean, least_robust = LEAST_ACCURACY[device.type]
    return bool(clean >= least_clean and robust >= least_robust and ran == {path})


def speed(device: torch.device) -> bool:
    """Check that a round of `speed.py`'s work is quicker than in the plain loop."""
    from speed import IN_ONE_PROCESS, PLAIN, SIZES, measure

    on_cpu, seconds = device.type == "cpu", {}
    model, size = ("cnn7", (1, 1)) if on_cpu else ("vgg11", SIZES["cuda"]["vgg11"])
    SIZES[device.type][model] = size
    for name, rounds in {PLAIN: (1, 1), IN_ONE_PROCESS: (2, 3)}.items():
        seconds[name] = measure(name, model, device.type, rounds)["seconds"]
        print(f"{name}: {seconds[name]:.2f} s a round of {model}, clients and steps {size}")
    if on_cpu:
        raise Skipped("Both ran, but this work is too small to compare them.")
    print(f"Ours is {seconds[PLAIN] / seconds[IN_ONE_PROCESS]:.1f} times as fast")
    return bool(seconds[IN_ONE_PROCESS] < seconds[PLAIN])


def main() -> None:
    device, name, *words = sys.argv[1:]
    logging.disable(logging.INFO)
    check: Callable[..., bool] = globals()[name]
    try:
        if check(pick_device(device), *words) is not True:
            sys.exit(1)
    except Skipped as reason:
        print(f"{reason}\nskipped")
    except fade_flower.FadeError as error:
        sys.exit(f"{error} (torch {torch.__version__})")
    else:
        print("passed")


if __name__ == "__main__":
    main()
