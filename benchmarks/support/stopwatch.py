"""Timing a program from outside, by the line that it adds to a file after each round."""

import subprocess
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

SECONDS_BETWEEN_LOOKS, SECONDS_BETWEEN_WEIGHINGS = 0.01, 2


@dataclass(frozen=True)
class Timing:
    ends: list[float]
    """Of the rounds, in seconds from the program's start."""
    memory: list[tuple[float, int]]
    """Times, and the bytes of all its processes then. Pages that they share count once."""


def time_rounds(
    command: list[str], environment: Mapping[str, str], lines: Path, rounds: int, log: Path
) -> Timing:
    """Ends the program after this many rounds, with all that it started."""
    timing, done, began = Timing([], []), threading.Event(), time.monotonic()

    def weigh() -> None:
        with suppress(psutil.Error):
            everyone = [program, *program.children(recursive=True)]
            size = sum(each.memory_full_info().pss for each in everyone)
            timing.memory.append((time.monotonic() - began, size))

    def keep_weighing() -> None:
        while not done.wait(SECONDS_BETWEEN_WEIGHINGS):
            weigh()

    with log.open("wb") as output:
        program = psutil.Popen(command, env=environment, stdout=output, stderr=subprocess.STDOUT)
    threading.Thread(target=keep_weighing, daemon=True).start()
    try:
        while len(timing.ends) < rounds:
            if program.poll() is not None:
                raise SystemExit(f"{' '.join(command)} ended early:\n{log.read_text()[-3000:]}")
            time.sleep(SECONDS_BETWEEN_LOOKS)
            count = lines.read_bytes().count(b"\n") if lines.exists() else 0
            timing.ends.extend([time.monotonic() - began] * (count - len(timing.ends)))
        weigh()  # A quick program gets here before the first weighing.
    finally:
        done.set()
        _end(program)
    return timing


def _end(program: psutil.Popen) -> None:
    """Its children get a moment, in which a simulation's guard tidies up."""
    with suppress(psutil.NoSuchProcess):
        children = program.children(recursive=True)
        program.kill()
        program.wait()
        for child in psutil.wait_procs(children, timeout=2)[1]:
            with suppress(psutil.NoSuchProcess):
                child.kill()
