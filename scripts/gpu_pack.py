"""Fetch the wheels that `gpu_quick.py` needs on a machine with torch, NumPy and no network.

    python3 scripts/gpu_pack.py [--python 3.12] [--machine aarch64] [--text]

pip resolves the versions from `pyproject.toml`. `docs/gpu.md` explains the rest.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from gpu_quick import ROOT, TARGET, WHEELS, this_target

MIB = 2**20
MOST_BYTES, MORE_FOR_TEXT = 60 * MIB, 30 * MIB
TEST_TOOLS = {"pytest", "hypothesis"}
ALREADY_THERE = {"torch", "numpy"}
# Large, and imported by no check.
LEFT_OUT = {"torchvision", "scipy", "matplotlib", "uv", "uvloop"}
# Up to Ubuntu 20.04's. pip takes only the very tags that it is given.
GLIBC_MINORS = range(17, 32)


def name_in(text: str) -> str:
    """Return the package's name in a requirement, or in a wheel's name without its dashes."""
    return re.split(r"[^\w.-]", text)[0].lower()


def requirements(*, text: bool) -> list[str]:
    """Return what the checks need. Flower comes without its extras, and so without Ray."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    tools = [
        each for each in project["optional-dependencies"]["dev"] if name_in(each) in TEST_TOOLS
    ]
    tools += project["optional-dependencies"]["transformers"] if text else []
    needed = (e for e in project["dependencies"] if name_in(e) not in ALREADY_THERE | LEFT_OUT)
    return [re.sub(r"\[.*]", "", each) for each in (*needed, *tools)]


def pip(*words: str | Path) -> None:
    if subprocess.run([sys.executable, "-m", "pip", "--quiet", *words], check=False).returncode:
        sys.exit("pip failed, for the reason above. Nothing was changed.")


def fetch(folder: Path, python: str, machine: str, needed: list[str]) -> list[Path]:
    tags = [f"manylinux_2_{minor}" for minor in GLIBC_MINORS] + ["manylinux2014"]
    target = [f"--python-version={python}", *(f"--platform={tag}_{machine}" for tag in tags)]
    pip("download", "--only-binary=:all:", *target, "--dest", folder, *needed)
    pip("wheel", "--no-deps", "--wheel-dir", folder, ROOT)  # A run records its version.
    unwanted = ALREADY_THERE | LEFT_OUT
    return [each for each in folder.glob("*.whl") if each.name.split("-")[0] not in unwanted]


def pack(python: str, machine: str, folder: Path = WHEELS, *, text: bool = False) -> None:
    """An earlier pack is replaced only once the new one is whole."""
    most = MOST_BYTES + text * MORE_FOR_TEXT
    with tempfile.TemporaryDirectory() as scratch:
        wheels = fetch(Path(scratch), python, machine, requirements(text=text))
        if (size := sum(wheel.stat().st_size for wheel in wheels)) > most:
            largest = max(wheels, key=lambda wheel: wheel.stat().st_size).name
            sys.exit(f"The wheels take over {most // MIB} MiB. The largest is {largest}.")
        folder.mkdir(exist_ok=True)
        for old in folder.glob("*.whl"):
            old.unlink()
        for wheel in wheels:
            (folder / wheel.name).write_bytes(wheel.read_bytes())
    (folder / TARGET).write_text(f"{python} {machine}\n")
    print(f"{folder.name}: {len(wheels)} wheels, {size / MIB:.1f} MiB, Python {python}, {machine}")


def main() -> None:
    python, machine = this_target()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default=python, help="of the GPU's machine, such as 3.12")
    parser.add_argument("--machine", default=machine, choices=["x86_64", "aarch64"])
    parser.add_argument("--text", action="store_true", help="pack transformers too")
    arguments = parser.parse_args()
    if not (found := re.match(r"3\.(\d+)", arguments.python)) or int(found[1]) < 11:
        parser.error("--python: Flower needs 3.11 or later.")
    pack(found[0], arguments.machine.replace("arm64", "aarch64"), text=arguments.text)


if __name__ == "__main__":
    main()
