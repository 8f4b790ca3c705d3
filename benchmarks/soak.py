"""Three devices for many rounds, with arriving photographs, bad links and kills, on loopback.

    python benchmarks/soak.py runs/soak PHOTOGRAPHS [ROUNDS]

PHOTOGRAPHS has a folder for each of three or more classes. The last class begins to arrive halfway
through. Afterwards the model is published and rolled back, and a run with that class starts from
it. Needs Linux and nginx, and exits with 1 if a check fails.
`support/loopback.py` explains DEVICE_PYTHON.
"""

import json
import os
import random
import subprocess
import sys
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from itertools import count, pairwise
from pathlib import Path
from statistics import median

import psutil

from fade_flower.app.runs.folder import RunFolder
from fade_flower.app.runs.trained import read_spec
from support.bad_link import bad_link
from support.finishing import print_table
from support.loopback import (
    MIB,
    Program,
    device_command,
    family_of,
    kibibytes,
    sampled,
    server_in,
    switch_on,
)

DEVICES, LIMIT_MIB, HELD = 3, 550, 120
RUN = {"image-size": 32, "epsilon": "4/255", "local-steps": 2, "batch-size": 16}
RUN |= {"round-deadline": 15, "evaluate-every": 50, "evaluate-samples": 16, "test-samples": 16}
SECONDS_BETWEEN_FAULTS, SECONDS_BETWEEN_LOOKS, MOST_SECONDS_A_ROUND = 25, 2, 10
FAULTS = ("delay", "stall", "cut", "long cut", "kill")
WEIGHTS = (5, 1, 5, 0.5, 5)
WHOLE, LASTING = "all memory", ("fade join", "the fork server")


class Soak:
    def __init__(self, home: Path, photographs: Path, running: ExitStack) -> None:
        self.home, self.random, self.numbers = home, random.Random(0), count()
        self.photographs = {each.name: sorted(each.iterdir()) for each in photographs.glob("*/")}
        *self.classes, self.late_class = sorted(self.photographs)
        port = server_in(home, DEVICES).port
        self.links = [running.enter_context(bad_link(port)) for _ in range(DEVICES)]
        self.held = [deque[Path]() for _ in self.links]
        self.due: list[tuple[float, Callable[[], object]]] = []
        self.faults, self.looks = Counter[str](), defaultdict[str, list[tuple[int, float]]](list)
        for client in [*range(DEVICES)] * HELD:
            self.arrive(client, at_once=True)
        (home / "photographs-0" / self.classes[0] / "damaged.jpg").write_bytes(b"\xff\xd8\xff")
        self.devices = {client: self.switch_on(client) for client in range(DEVICES)}
        for client in self.devices:
            running.callback(self.kill, client)

    def switch_on(self, client: int) -> Program:
        keys = {"data-dir": str(self.home / f"photographs-{client}")}
        keys |= {"memory-limit": f"{LIMIT_MIB}MiB"}
        return switch_on(self.home, client, {"port": self.links[client].port, **keys})

    def kill(self, client: int) -> None:
        with suppress(psutil.NoSuchProcess):
            for process in family_of(self.devices[client]):
                process.kill()
        self.devices[client].wait()

    def later(self, seconds: float, action: Callable[[], object]) -> None:
        self.due.append((time.monotonic() + seconds, action))

    def arrive(self, client: int, *, at_once: bool = False) -> None:
        """Write half of a photograph now and all of it later. The oldest makes room for it."""
        name = self.random.choice(self.classes)
        content = self.random.choice(self.photographs[name]).read_bytes()
        file = self.home / f"photographs-{client}" / name / f"{next(self.numbers)}.jpg"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content if at_once else content[: len(content) // 2])
        if not at_once:
            self.later(2, lambda: file.write_bytes(content))
        self.held[client].append(file)
        if len(self.held[client]) > HELD:
            self.held[client].popleft().unlink()

    def disturb(self) -> None:
        """Bring about a fault. Device 0 is never killed, so that a leak would show in it."""
        [fault] = self.random.choices(FAULTS, WEIGHTS)
        link = self.links[client := self.random.randrange(fault == "kill", DEVICES)]
        self.faults[fault] += 1
        if fault == "kill":
            self.kill(client)
            self.later(3, lambda: self.devices.update({client: self.switch_on(client)}))
        elif fault in ("delay", "stall"):
            link.delay = 0.1 if fault == "delay" else 40
            self.later(10, lambda: setattr(link, "delay", 0))
        else:  # After a minute, the server takes the device for gone.
            link.cut_until = time.monotonic() + (5 if fault == "cut" else 90)

    def look(self, server: Program, done: int) -> None:
        """Sample each device's whole memory, and the heaps of the processes that last.

        Only a heap shows a leak: each job is a new process, and the system evicts code at will.
        """
        found: dict[str, float | None] = {}
        with suppress(psutil.Error, OSError):
            found["the server's heaps"] = heaps_of(family_of(server))
        for client, device in self.devices.items():
            found[f"device {client}, {WHOLE}"] = sampled(device)
            with suppress(psutil.Error, OSError):
                for name, process in zip(LASTING, family_of(device), strict=False):
                    found[f"device {client}, heap of {name}"] = heaps_of([process])
            found[f"device {client}, disk"] = size_of(self.home / f"fleet/device-{client}/state")
        for name, value in found.items():
            self.looks[name] += [(done, value)] if value else []

    def run(self, name: str, rounds: int, *more: str, is_rough: bool = False) -> RunFolder:
        pairs = [f"{key}={value}" for key, value in RUN.items()]
        words = (
            w for pair in (*pairs, f"num-server-rounds={rounds}", *more) for w in ("--set", pair)
        )
        server = self.start(
            "run", "--fleet", self.home / "fleet", "--out", self.home / name, *words
        )
        deadline, next_fault = time.monotonic() + 300 + MOST_SECONDS_A_ROUND * rounds, 0.0
        metrics = self.home / name / "metrics.jsonl"
        try:
            while server.poll() is None and (now := time.monotonic()) < deadline:
                done = metrics.read_bytes().count(b"\n") if metrics.exists() else 0
                if is_rough and done:
                    self.look(server, done)
                    self.arrive(self.random.randrange(DEVICES))
                    if now > next_fault and done < 0.9 * rounds:
                        self.disturb()
                        next_fault = now + SECONDS_BETWEEN_FAULTS
                    if done > rounds / 2 and self.late_class not in self.classes:
                        self.classes.append(self.late_class)
                due, self.due = self.due, []
                for when, action in due:
                    action() if when < now else self.due.append((when, action))
                time.sleep(SECONDS_BETWEEN_LOOKS)
        finally:
            server.terminate()
        check(server.wait() == 0, f"the run {name} finishes")
        return RunFolder(self.home / name)

    def start(self, *words: object) -> Program:
        with (self.home / "server.log").open("a") as log:
            return subprocess.Popen(fade(*words), stdout=log, stderr=log)

    def await_model(self, number: int) -> None:
        """Wait until each device has this published model, and have one predict with it."""
        links = [self.home / f"fleet/device-{client}/state/model" for client in self.devices]
        deadline = time.monotonic() + 60
        while not (has := all(each.resolve().name.startswith(f"{number}-") for each in links)):
            if time.monotonic() > deadline:
                break
            time.sleep(0.5)
        predict = device_command("predict", self.home / "fleet/device-0", self.held[0][0])
        check(
            has and not subprocess.run(predict).returncode, f"all have model {number}, and use it"
        )


def fade(*words: object) -> list[str]:
    return [sys.executable, "-m", "fade_flower", *map(str, words)]


def heaps_of(processes: list[psutil.Process]) -> float:
    return sum(kibibytes(process, "RssAnon") for process in processes) / 1024


def size_of(folder: Path) -> float | None:
    with suppress(OSError):
        return sum(each.lstat().st_blocks * 512 for each in folder.rglob("*")) / MIB
    return None


def check(holds: object, what: str) -> None:
    print(f"{'ok' if holds else 'FAILED':8}{what}", flush=True)
    if not holds:
        sys.exit(1)


def report(soak: Soak, run: RunFolder) -> None:
    lines = run.read_metrics()
    rounds, tenth = len(lines), len(lines) // 10
    print(
        f"{rounds} rounds in {sum(line['seconds'] for line in lines):.0f} s, the median in ", end=""
    )
    print(f"{median(line['seconds'] for line in lines):.1f} s. Faults: {dict(soak.faults)}")
    rows, growth = [], {}
    for name, looks in sorted(soak.looks.items()):
        early = [size for done, size in looks if tenth <= done < 2 * tenth]
        late = [size for done, size in looks if done >= rounds - tenth]
        figures = median(early), median(late), max(size for _, size in looks)
        rows.append([name, *(f"{each:.1f}" for each in figures)])
        if not name.endswith(WHOLE):
            growth[name] = median(late) / median(early)
    print_table(["MiB", "median, second tenth", "median, last tenth", "most"], rows)
    (soak.home / "looks.json").write_text(json.dumps(soak.looks))
    for client in range(DEVICES):
        took_part = [0, *(line["round"] for line in lines if client in line["clients"])]
        away = max(b - a - 1 for a, b in pairwise(took_part))
        words = f"device {client} trains in {len(took_part) - 1} rounds, misses at most {away} in a"
        check(took_part[-1] == rounds, f"{words} row, and is in the last")
        most = max(size for _, size in soak.looks[f"device {client}, {WHOLE}"])
        check(most <= LIMIT_MIB, f"device {client} keeps to its limit")
    check(max(growth.values()) < 1.04, "heaps and disks grow by under 4%")


def main(folder: str, photographs: str, rounds: str = "1000") -> None:
    fleet = (home := Path(folder).resolve()) / "fleet"
    check(not home.exists(), f"{folder} is new")
    os.environ["OMP_NUM_THREADS"] = "1"  # The devices share this machine's cores.
    with ExitStack() as running:
        soak = Soak(home, Path(photographs), running)
        subprocess.run(fade("fleet", "sign", fleet), check=True, capture_output=True)
        subprocess.run(fade("fleet", "publish", fleet, soak.run("first", 2).path), check=True)
        long = soak.run("long", int(rounds), is_rough=True)
        server = soak.start("fleet", "serve", fleet)
        running.callback(server.terminate)
        subprocess.run(fade("fleet", "publish", fleet, long.path), check=True)
        soak.await_model(2)
        subprocess.run(fade("fleet", "status", fleet), check=True)
        subprocess.run(fade("fleet", "rollback", fleet), check=True)
        soak.await_model(1)
        server.terminate()
        server.wait()
        then = soak.run("next", 3, f"start-weights={long.path}")
        before, after = (list(read_spec(each).classes) for each in (long, then))
        check(after == sorted([*before, soak.late_class]), f"the next run adds {soak.late_class}")
        report(soak, long)


if __name__ == "__main__":
    main(*sys.argv[1:])
