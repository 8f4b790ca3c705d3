"""Where a comparison's runs are made: in this process, or side by side in processes of their own.

As a program, it makes the run that it reads from its standard input.
"""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from queue import SimpleQueue
from typing import Any, TypeVar

import torch
from pydantic import BaseModel

from fade_flower.app import api
from fade_flower.app.comparison.scoring import evaluation_of, stored_evaluation
from fade_flower.app.launch.display import displayed
from fade_flower.app.runs.assessment import Assessment, Request
from fade_flower.app.runs.folder import NOT_STORED, RunFolder
from fade_flower.app.runs.radius_curve import radii_of, save_curve, stored_curve
from fade_flower.core import memory
from fade_flower.core.evaluation.accuracy import STEPS
from fade_flower.core.evaluation.sizing import BATCH
from fade_flower.core.training.memory_plan import PLAIN
from fade_flower.errors import FadeError
from fade_flower.federation.experiment import Experiment
from fade_flower.federation.progress import ERROR, ROUND_LINE, VALIDATION
from fade_flower.fleet.processes import ending_with_parent

T = TypeVar("T")
R = TypeVar("R")

# A trial is judged on validation data, so it skips most of its test. The winner is tested in full.
TRIAL = {"test-samples": 100}
PROCESS_BYTES = 2**30


class Run(BaseModel):
    name: str
    given: dict[str, Any]
    attack: str | None
    """A trial has no attack."""
    runtime: str
    curve: bool = False

    @property
    def folder(self) -> RunFolder:
        return RunFolder(self.given["output-dir"])

    def is_trained(self) -> bool:
        folder = self.folder
        if not folder.config.exists() or folder.read_summary()["status"] != "finished":
            return False
        stored, free = folder.read_settings().written(), {*NOT_STORED, *self._shortened}
        return all(stored[key] == self.given[key] for key in self.given.keys() - free)

    def is_done(self) -> bool:
        if not self.is_trained() or self.lacks_curve():
            return False
        return not self.attack or bool(stored_evaluation(self.folder, self.attack))

    def lacks_curve(self) -> bool:
        if not (self.curve and self.attack):
            return False
        stored, settings = stored_curve(self.folder) or {}, self.folder.read_settings()
        wanted = {"epsilon": settings.radius, "threat": settings.threat}
        wanted |= {"samples": self.folder.read_summary()["samples"]}
        wanted["attack"] = f"pgd-{STEPS}" if self.attack == "pgd" else self.attack
        return not wanted.items() <= stored.items() or stored.get("restarts", 1) > 1

    @property
    def _shortened(self) -> dict[str, int]:
        return {} if self.attack else TRIAL

    def make(self) -> None:
        if not self.is_trained():
            if not self.attack:
                print("This is a trial, judged by validation alone. Its short test does not count.")
            resume = {"resume": not self.folder.is_empty()}
            api.run(self.given, self._shortened, resume, runtime=self.runtime)
        if self.attack:
            with displayed():
                evaluation_of(self.folder, self.attack)
                if self.lacks_curve():
                    settings = self.folder.read_settings()
                    request = Request(
                        self.attack, curve=radii_of(settings, self.attack), checks=False
                    )
                    save_curve(self.folder, Assessment(self.folder, settings).report(request))


class InTurn:
    def for_rows(self, fill: Callable[[T], R], rows: Iterable[T]) -> Iterator[R]:
        return map(fill, rows)

    def for_runs(self, attempt: Callable[[T], R], runs: Iterable[T]) -> Iterator[R]:
        return map(attempt, runs)

    def make(self, run: Run) -> None:
        print(f"\n{run.name}", flush=True)
        run.make()


class SideBySide(InTurn):
    """Makes runs side by side.

    Threads only wait. Each run has a process, so one that crashes takes no other with it.
    """

    def __init__(self, jobs: int, gpus: int) -> None:
        self._rows, self._runs = ThreadPoolExecutor(jobs), ThreadPoolExecutor(jobs)
        self._shares = SimpleQueue[dict[str, str]]()
        self._running, self._lock = set[subprocess.Popen[str]](), threading.Lock()
        self._is_stopped = False
        cards = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpus)))).split(",")
        for job in range(jobs):
            share = {"OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // jobs))}
            self._shares.put(share | ({"CUDA_VISIBLE_DEVICES": cards[job % gpus]} if gpus else {}))

    def for_rows(self, fill: Callable[[T], R], rows: Iterable[T]) -> Iterator[R]:
        return self._rows.map(fill, rows)

    def for_runs(self, attempt: Callable[[T], R], runs: Iterable[T]) -> Iterator[R]:
        return self._runs.map(attempt, runs)

    def make(self, run: Run) -> None:
        share = self._shares.get()
        try:
            with self._process(share) as process:
                errors = _follow(run, process)
        finally:
            self._shares.put(share)
        if self._is_stopped:
            raise KeyboardInterrupt
        if process.returncode:
            raise FadeError(errors or f"its process ended with status {process.returncode}.")

    @contextmanager
    def _process(self, share: dict[str, str]) -> Iterator[subprocess.Popen[str]]:
        with self._lock:
            if self._is_stopped:
                raise KeyboardInterrupt
            process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", __name__],
                env=os.environ | share | {"PYTHONIOENCODING": "utf-8"},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                encoding="utf-8",
                errors="replace",
                process_group=0,  # So that Ctrl-C reaches it once, through `stop`.
                preexec_fn=ending_with_parent(),
            )
            self._running.add(process)
        with process:
            yield process
        with self._lock:
            self._running.remove(process)

    def stop(self) -> None:
        with self._lock:
            self._is_stopped = True
            for process in self._running:
                process.terminate()
        for threads in (self._rows, self._runs):
            threads.shutdown(cancel_futures=True)


def _follow(run: Run, process: subprocess.Popen[str]) -> str:
    """Show a run's log, and return its error if it has one.

    The rounds that do not validate are left out.
    """
    assert process.stdin is not None
    assert process.stdout is not None
    process.stdin.write(run.model_dump_json())
    process.stdin.close()
    errors = list[str]()
    for line in map(str.rstrip, process.stdout):
        if errors or line.startswith(ERROR):
            errors.append(line.removeprefix(ERROR))
        elif line and (VALIDATION in line or not ROUND_LINE.fullmatch(line)):
            print(f"{run.name}: {line}\n", end="", flush=True)  # One write, so lines do not mix.
    return "\n".join(errors)


def run_bytes(experiment: Experiment) -> int:
    """Return roughly the memory of a process that simulates one client at a time."""
    images = experiment.data.train.store.nbytes if experiment.data else 0
    costs = experiment.costs
    # An evaluation takes up to half of what is free.
    peak = max(costs.memory(costs.whole, PLAIN), costs.evaluation_memory(BATCH, PLAIN))
    return PROCESS_BYTES + images + 2 * peak


def room_for_runs(size: int, gpus: int) -> int:
    """Return how many runs fit: one for each GPU or, without any, each core, within the memory."""
    fitting = memory.free_bytes(torch.device("cpu")) // size
    return max(1, min(gpus or torch.get_num_threads(), fitting))


@contextmanager
def makers(jobs: int, gpus: int) -> Iterator[InTurn]:
    if jobs == 1:
        yield InTurn()
        return
    processes = SideBySide(jobs, gpus)
    try:
        yield processes
    finally:
        processes.stop()


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        Run.model_validate_json(sys.stdin.read()).make()
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        sys.exit(ERROR + (str(error) if isinstance(error, FadeError) else repr(error)))
