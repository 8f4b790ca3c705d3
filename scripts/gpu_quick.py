"""Check a GPU within 45 minutes, and write what is found to one file.

    python3 scripts/gpu_quick.py [--device cpu] [--minutes 90] [--only memory] [--out FILE]

It needs torch, NumPy and the wheels that `gpu_pack.py` has fetched, and installs nothing.
This file imports only the standard library. `docs/gpu.md` describes the checks.
"""

import argparse
import os
import platform
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
import zipfile
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TextIO

ROOT = Path(__file__).resolve().parent.parent
WHEELS, TARGET = ROOT / ".gpu-wheels", "target.txt"
PASSED, FAILED, SKIPPED = "passed", "FAILED", "skipped"


class Check(NamedTuple):
    name: str
    """It names a function of `benchmarks/gpu_checks.py`, and its arguments."""
    seconds: float
    """This is its share of the 45 minutes. It also gets what earlier checks have left over."""


# The most telling come first. Without the very first, none of the others is run.
CHECKS = [
    Check("machine", 30),
    Check("tests", 1000),
    Check("gradients", 100),
    Check("update streamed", 50),
    Check("update lora", 50),
    Check("update text", 50),
    Check("memory modules", 200),
    Check("memory streamed", 75),
    Check("memory lora", 75),
    Check("accuracy reference", 120),
    Check("accuracy eager", 200),
    Check("accuracy cuda-graph", 200),
    Check("accuracy compiled", 250),
    Check("speed", 300),
]


class Report:
    """Each line goes to the screen and the file at once, without the user's paths."""

    def __init__(self, file: TextIO, scratch: Path) -> None:
        places = {ROOT, scratch, Path(sys.prefix), Path(sys.base_prefix), Path.home()}
        longest_first = sorted((str(p) for p in places if p.name), key=len, reverse=True)
        known = "|".join(map(re.escape, longest_first))  # These may have spaces.
        self.file = file
        self.folders = re.compile(rf"(?:{known})(?![\w.-])/?|(?<![\w/])\.{{0,2}}/(?:[^\s/]+/)+")

    def __call__(self, line: str) -> None:
        line = self.folders.sub(".../", line.rstrip())
        for each in (self.file, sys.stdout):
            print(line, file=each, flush=True)


def this_target() -> tuple[str, str]:
    return "{}.{}".format(*sys.version_info), platform.machine()


def unpack(wheels: Path, site: Path) -> str:
    """Unpack the wheels, and return a line for the report."""
    if not (wheels / TARGET).exists():
        return f"There is no {wheels.name}, so this Python's own packages are used."
    if (packed := tuple((wheels / TARGET).read_text().split())) != this_target():
        sys.exit(
            f"{wheels.name} is for Python {' on '.join(packed)}. Fetch it again with: "
            "python3 scripts/gpu_pack.py --python {} --machine {}".format(*this_target())
        )
    for wheel in (found := sorted(wheels.glob("*.whl"))):
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(site)
    return f"{len(found)} wheels from {wheels.name} come before this Python's own packages."


def environment_in(scratch: Path) -> dict[str, str]:
    """Whatever a check writes goes to the scratch folder, and Flower calls nobody."""
    places = [ROOT, scratch / "site", os.environ.get("PYTHONPATH")]
    caches = ("XDG_CACHE_HOME", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")
    return {
        **os.environ,
        **{name: str(scratch / name.lower()) for name in (*caches, "FLWR_HOME")},
        "TMPDIR": str(scratch),
        "PYTHONPATH": os.pathsep.join(str(place) for place in places if place),
        "PYTHONUNBUFFERED": "1",
        "PYTHONUTF8": "1",
        "FLWR_TELEMETRY_ENABLED": "0",
        "FLWR_DISABLE_UPDATE_CHECK": "1",
    }


def run(command: Sequence[str], seconds: float, scratch: Path, report: Report) -> str:
    """A check passes only if it ends well, and has printed that it did."""
    lines = [""]

    def listen(output: Iterable[str]) -> None:
        for line in output:
            lines.append(line.strip())
            if lines[-1] not in (PASSED, SKIPPED):
                report(f"  {line}")

    process = subprocess.Popen(
        command,
        cwd=scratch,
        env=environment_in(scratch),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
        start_new_session=True,
    )
    listener = threading.Thread(target=listen, args=[process.stdout], daemon=True)
    listener.start()
    try:
        code = process.wait(seconds)
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGINT)  # It then says where it was, and pytest what has failed.
        with suppress(subprocess.TimeoutExpired):
            process.wait(3)
        return f"{FAILED}: not done in {seconds:.0f} s. --minutes gives more time"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # With all that it started.
        process.wait()
        listener.join(2)
    verdicts = [line for line in lines if line in (PASSED, SKIPPED)]
    return verdicts[-1] if verdicts and not code else f"{FAILED}: exit status {code}"


def run_all(
    checks: Sequence[Check], seconds: float, run: Callable[[str, float], str], report: Report
) -> dict[str, str]:
    verdicts = {check.name: f"{SKIPPED}: not reached" for check in checks}
    pace, deadline = seconds / sum(check.seconds for check in checks), time.monotonic()
    try:
        for check in checks:
            report(f"\n== {check.name}")
            began, deadline = time.monotonic(), deadline + pace * check.seconds
            verdicts[check.name] = f"{FAILED}: interrupted"
            verdicts[check.name] = verdict = run(check.name, deadline - began)
            report(f"{verdict} ({time.monotonic() - began:.0f} s)")
            if check is checks[0] and verdict != PASSED:
                break
    finally:
        report("\n== summary")
        for name, verdict in verdicts.items():
            report(f"{name:<22}{verdict}")
    return verdicts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--minutes", type=int, default=45, help="in all")
    parser.add_argument("--only", default="", help="checks whose name holds this text")
    parser.add_argument("--out", type=Path, default=time.strftime("gpu-report-%Y%m%d-%H%M%S.txt"))
    arguments = parser.parse_args()
    if not (chosen := [check for check in CHECKS if arguments.only in check.name]):
        parser.error(f"--only: the checks are {', '.join(check.name for check in CHECKS)}.")
    if arguments.minutes < 1:
        parser.error("--minutes: give 1 or more.")
    if sys.version_info.minor < 11:
        sys.exit(
            "Flower needs Python 3.11. On a Jetson, use an image from docs/installing-devices.md."
        )
    for ending in (signal.SIGTERM, signal.SIGHUP):  # So that the running check is ended too.
        signal.signal(ending, signal.default_int_handler)

    deadline = time.monotonic() + 60 * arguments.minutes - 15  # Tidying up takes a moment.
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder).resolve()
        packages = unpack(WHEELS, scratch / "site")
        try:
            file = arguments.out.open("x", encoding="utf-8")
        except OSError as error:
            sys.exit(f"--out: {error.strerror}: {arguments.out}")
        report = Report(file, scratch)
        script = [sys.executable, str(ROOT / "benchmarks" / "gpu_checks.py"), arguments.device]

        def run_one(name: str, seconds: float) -> str:
            return run([*script, *name.split()], seconds, scratch, report)

        with file, suppress(KeyboardInterrupt):
            report(f"fade-flower's checks of --device {arguments.device}, {time.strftime('%F')}")
            report(f"{platform.platform()}, Python {platform.python_version()}\n{packages}")
            checks = list(dict.fromkeys([CHECKS[0], *chosen]))
            verdicts = run_all(checks, deadline - time.monotonic(), run_one, report)
            print(f"\nThe report is {arguments.out}")
            sys.exit(any(verdict.startswith(FAILED) for verdict in verdicts.values()))
    sys.exit(f"Interrupted. The report so far is {arguments.out}")


if __name__ == "__main__":
    main()
