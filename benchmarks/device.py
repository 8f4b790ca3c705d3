"""What a device pays for each message, since Flower starts a process for every one.

    python benchmarks/device.py

Each case is a fresh process that imports the ClientApp and serves one message, with next to no
training in it.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

REPEATS = 5
ROOT = Path(__file__).resolve().parent.parent


def serve_here(folder: Path) -> dict[str, float]:
    marks = [time.perf_counter()]
    import flwr.clientapp  # noqa: F401
    import torch  # noqa: F401

    marks.append(time.perf_counter())
    sys.path.insert(0, str(ROOT))
    from client_app import app

    marks.append(time.perf_counter())
    from flwr.app import Message, MessageType

    from fade_flower.wire.local_grid import LocalGrid
    from fade_flower.wire.messages import TrainReply, read_reply
    from wire import read_messages

    grid = LocalGrid(app, [{"partition-id": 0, "data-dir": str(folder / "images.npz")}], {})
    message = Message(next(read_messages(folder)), next(iter(grid.nodes)), MessageType.TRAIN)
    began = time.perf_counter()
    [reply] = grid.send_and_receive([message])
    if failed := read_reply(reply, TrainReply).failed:
        raise RuntimeError(failed)
    return {
        "importing torch and Flower": marks[1] - marks[0],
        "importing the app": marks[2] - marks[1],
        "serving the message": time.perf_counter() - began,
    }


def main() -> None:
    from fade_flower.wire.messages import TrainRequest
    from memory import experiment_for
    from wire import write_messages

    with tempfile.TemporaryDirectory() as scratch:
        least = {"budgets": "2-modules", "batch-size": 2, "local-steps": 1}
        experiment = experiment_for("vgg11", Path(scratch), dict(least))
        [plan] = experiment.plans
        job = experiment.job(1, 0, plan, plan.modules[-1])
        request = TrainRequest(
            settings=experiment.settings, spec=experiment.architecture.spec, jobs=[job]
        )
        write_messages(Path(scratch), request, experiment.start_tensors(), experiment.architecture)
        command = [sys.executable, __file__, scratch]
        rows = [json.loads(subprocess.check_output(command)) for _ in range(REPEATS)]
    for stage in rows[0]:
        print(f"| {stage} | {median(row[stage] for row in rows):.2f} |")


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(serve_here(Path(sys.argv[1]))))
    else:
        main()
