"""The share of a round that goes to accounting for energy, in the default run.

    python benchmarks/accounting.py

It adds up the processor time spent in the server's round hook and the node's meter. The sensor is a
folder of files that is laid out like RAPL's.
"""

import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import fade_flower
from fade_flower.app.runs.folder import RunFolder
from fade_flower.methods.energy import meter, sensors
from fade_flower.methods.energy.accountant import Accountant

ROWS: dict[str, dict[str, object]] = {
    "a sensor": {},
    "a fleet, allocated": {"fleet-file": "mixed", "allocation": "per-device"},
}
SHORT = {
    "strategy": "fade",
    "recipe": "textbook",
    "num-server-rounds": 5,
    "evaluate-samples": 1,
    "test-samples": 1,
    "report": False,
}
spent: list[float] = []


def timed(call: Callable[..., Any]) -> Callable[..., Any]:
    def wrapper(*arguments: Any) -> Any:
        began = time.thread_time()
        result = call(*arguments)
        spent.append(time.thread_time() - began)
        return result

    return wrapper


def timed_at_both_ends(manager: Callable[..., Any]) -> Callable[..., Any]:
    @contextmanager
    def wrapper(*arguments: Any) -> Iterator[Any]:
        yield timed((stack := ExitStack()).enter_context)(manager(*arguments))
        timed(stack.close)()

    return wrapper


def main(home: Path) -> None:
    for name in ("energy_uj", "max_energy_range_uj"):
        (home / name).write_text("1000\n")
    sensor = sensors.Rapl([home])
    plain: Any = {name: timed(getattr(Accountant, name)) for name in ("arrange", "hear", "add_up")}
    with (
        patch.multiple(Accountant, training=timed_at_both_ends(Accountant.training), **plain),
        patch.object(meter, "measured", timed_at_both_ends(meter.measured)),
        patch.object(sensors.Rapl, "_counts", timed(sensors.Rapl._counts)),
        patch.object(sensors, "sensor_for", lambda device: sensor),
    ):
        for name, given in ROWS.items():
            spent.clear()
            run = RunFolder(fade_flower.run(SHORT, given, out=home / name, runtime="local"))
            seconds = [line["seconds"] for line in run.read_metrics()]
            each, share = 1000 * sum(spent) / len(seconds), sum(spent) / sum(seconds)
            print(f"With {name}: {each:.1f} ms a round, or {share:.2%}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
