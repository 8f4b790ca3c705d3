"""Differential privacy, masking and encryption side by side. A second call carries on.

    OMP_NUM_THREADS=1 python benchmarks/secure.py OUT [KEY=VALUE ...]

Linux only. Both apps run in this process, with a node for each client. Times are the processor's,
without the key holder's. Differential privacy takes the clipping norm that validates best.
"""

import json
import re
import shutil
import sys
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any, cast

from flwr.app import Context, Message, MessageType
from flwr.clientapp import ClientApp

from fade_flower.app.comparison.table import Spread
from fade_flower.app.launch.app_folder import load_apps, merged
from fade_flower.app.launch.local_grid import LocalGrid, simulated_nodes
from fade_flower.app.runs.folder import RunFolder
from fade_flower.core import memory
from fade_flower.core.options.sources import read_pairs
from fade_flower.methods.energy.model import network_joules
from finishing import SMALL, print_table

SHARED = {"budgets": "full", "norm": "group", "report": False, "server-momentum": 0}
SHARED |= {"num-server-rounds": 20}
PRIVATE = "differential privacy"
METHODS: dict[str, dict[str, object]] = {
    "none": {},
    PRIVATE: {"dp-epsilon": 8},
    "masking": {"secure-aggregation": True},
    "encryption": {"encryption": "ckks"},
}
COHORTS, SEEDS, NORMS = (3, 10, 30), range(3), (0.03, 0.1, 0.3)
HEADER = ["clients", "", "a client, s", "the server, s", "kB down", "kB up", "a client, MiB"]
HEADER += ["the network, J", "clean %", "PGD-20 %"]


@dataclass
class Counted:
    """A ClientApp that adds up what training takes."""

    app: ClientApp
    spent: Counter[str] = field(default_factory=Counter)
    rested_at: int = 0

    def __call__(self, message: Message, context: Context) -> Message:
        trains = message.metadata.message_type == MessageType.TRAIN
        down, began = size_of(message), time.process_time_ns()
        reply = self.app(message, context)
        if trains:
            ended, is_first = time.process_time_ns(), not self.rested_at
            self.spent.update(down=down, up=size_of(reply), training=ended - began)
            # All between two messages is the server's work.
            self.spent["server"] += 0 if is_first else began - self.rested_at
            self.rested_at = ended
        return reply


@dataclass
class Weighed:
    """A ClientApp that notes how far this process grows while it trains in a round."""

    app: ClientApp
    peak: int = 0

    def __call__(self, message: Message, context: Context) -> Message:
        memory.trim_heap()
        Path("/proc/self/clear_refs").write_text("5")
        before, reply = high_water_mark(), self.app(message, context)
        trains = message.metadata.message_type == MessageType.TRAIN
        if trains and message.metadata.group_id == "2":  # The first round loads libraries.
            self.peak = max(self.peak, high_water_mark() - before)
        return reply


def high_water_mark() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def size_of(message: Message) -> int:
    return sum(record.count_bytes() for record in message.content.values())


def run(app: object, nodes: list[Any], given: dict[str, Any], out: Path) -> RunFolder:
    shutil.rmtree(out, ignore_errors=True)
    grid = LocalGrid(cast(Any, app), nodes, given | {"output-dir": str(out)})
    load_apps()[0](grid, grid.server_context)
    return RunFolder(out)


def measured(out: Path, given: dict[str, Any]) -> dict[str, float]:
    if not (file := out.with_name(f"{out.name}.json")).exists():
        cohort, app = given["clients-per-round"], Counted(load_apps()[1])
        folder = run(app, simulated_nodes(cohort), given, out)
        last, spent = folder.read_metrics()[-1], app.spent
        found = {key: spent[key] / last["round"] / cohort for key in ("down", "up", "training")}
        found |= {"server": spent["server"] / (last["round"] - 1)}
        found |= {"validation": last["validation_robust_accuracy"]}
        found |= {kind: folder.read_summary()[f"{kind}_accuracy"] for kind in ("clean", "pgd")}
        file.write_text(json.dumps(found))
    return dict(json.loads(file.read_text()))


def peak_of(out: Path, given: dict[str, Any]) -> int:
    """With devices, which give freed memory back."""
    if not (file := out.with_name(f"{out.name}.json")).exists():
        app, cohort = Weighed(load_apps()[1]), given["clients-per-round"]
        short = {"num-clients": cohort, "num-server-rounds": 2, "test-samples": 1}
        run(app, [{"partition-id": n} for n in range(cohort)], given | short, out)
        file.write_text(str(app.peak))
    return int(file.read_text())


def row(out: Path, name: str, given: dict[str, Any]) -> list[str]:
    def of(seed: int, **more: float) -> dict[str, float]:
        own = {key.replace("_", "-"): value for key, value in more.items()} | {"seed": seed}
        return measured(out / "-".join(map(str, own.values())), given | own)

    out.mkdir(parents=True, exist_ok=True)
    tuned = {}
    if name == PRIVATE:
        best = max(NORMS, key=lambda norm: of(0, dp_clipping_norm=norm)["validation"])
        tuned, name = {"dp_clipping_norm": best}, f"{name}, C = {best}"
    runs, cohort = [of(seed, **tuned) for seed in SEEDS], given["clients-per-round"]
    mean = {key: fmean(each[key] for each in runs) for key in runs[0]}
    joules = cohort * network_joules(round(mean["down"]), round(mean["up"]))
    return [
        *(str(cohort), name, f"{mean['training'] / 1e9:.3f}", f"{mean['server'] / 1e9:.3f}"),
        *(f"{mean[way] / 1e3:,.0f}" for way in ("down", "up")),
        *(f"{peak_of(out / 'memory', given) / 2**20:.1f}", f"{joules:,.0f}"),
        *(str(Spread.of([each[kind] for each in runs])) for kind in ("clean", "pgd")),
    ]


def main(out: Path, given: dict[str, object]) -> None:
    rows = [
        row(out / f"{cohort}-{place}", name, merged("fade-plus", SMALL, SHARED, own, given, size))
        for cohort in COHORTS
        for size in [{"clients-per-round": cohort}]
        for place, (name, own) in enumerate(METHODS.items())
    ]
    print_table(HEADER, rows)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), read_pairs(sys.argv[2:]))
