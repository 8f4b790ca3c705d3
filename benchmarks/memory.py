"""Measure the peak memory of every module of every shipped model, beside the planner's figure.

    python benchmarks/memory.py results.jsonl [--models vgg11 ...] [--device cuda]

Linux only. Each module runs in a fresh process, through the ClientApp, as on a device. Results are
appended to the file, so a second call carries on. `docs/memory.md` explains the method.
A GPU is held to each module's planned figure, so a module that needs more ends in an error.
"""

import argparse
import ctypes
import gc
import json
import os
import re
import runpy
import shutil
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from flwr.app import Message, MessageType, RecordDict

from fade_flower.app.launch.app_folder import current_app
from fade_flower.app.launch.local_grid import LocalGrid
from fade_flower.app.run_model.experiment import RunExperiment
from fade_flower.core.evaluation.attackers import AttackChoice
from fade_flower.core.footprint import ALLOCATOR
from fade_flower.core.hardware import gpu_of, pick_device, shares_memory
from fade_flower.core.models.architecture import Span, Tensors, names_of
from fade_flower.core.models.narrowing import Width
from fade_flower.core.options.budgets import Budget, Bytes, Modules, parse_budget
from fade_flower.core.options.sources import read_pairs
from fade_flower.core.partition.costs import Costs
from fade_flower.core.partition.planner import least_size, plan
from fade_flower.core.training.memory_plan import PLAIN, MemoryPlan
from fade_flower.federation.experiment import Experiment
from fade_flower.federation.settings import Settings
from fade_flower.federation.settings.choices import MODELS
from fade_flower.federation.settings.tasks import modality_of
from fade_flower.federation.wire.messages import (
    EvalReply,
    EvalRequest,
    StorePlace,
    TrainReply,
    TrainRequest,
    read_reply,
)
from support.wire import Request, fetches, read_header, read_messages, write_messages

MIB = 2**20
TOLERANCE = 1.2


def experiment_for(
    model: str, folder: Path, changes: dict[str, object], shape: list[int] | None = None
) -> Experiment:
    """On made-up data. Memory depends on its size, and not on its content."""
    if modality_of(given := {"model": model, **changes}) == "text":
        data = long_texts(folder)
    else:
        data = random_images(folder, shape or ([1, 28, 28] if "cnn7" in model else [3, 32, 32]))
    usual = {"split": "iid", "num-clients": 1, "clients-per-round": 1, "budgets": "full"}
    # Every step has the same peak, so two stand for any number.
    return RunExperiment(
        Settings.read(data | usual | {"local-steps": 2, "attack-steps": 1} | given)
    )


def random_images(folder: Path, shape: list[int]) -> dict[str, object]:
    channels, *sides = shape
    pixels = np.random.default_rng(0).integers(256, size=(200, *sides, channels), dtype=np.uint8)
    labels = np.arange(len(pixels)) % 10
    np.savez(file := folder / "images.npz", x=pixels, y=labels, x_test=~pixels, y_test=0 * labels)
    size = "x".join(map(str, sides))
    return {"dataset": "folder", "data-dir": file, "augment": True, "image-size": size}


def long_texts(folder: Path) -> dict[str, object]:
    """Each fills `text-length`, as the plan assumes."""
    for name, classes in (("train", 10), ("test", 1)):
        rows = (f"{name} {n} {'word ' * 512},{n % classes}\n" for n in range(200))
        (folder / f"{name}.csv").write_text("text,label\n" + "".join(rows))
    return {"dataset": "table", "data-dir": folder}


def cases(experiment: Experiment, chosen: list[Budget]) -> Iterator[tuple[str, Request, int]]:
    """Each job's name, its header, and its planned bytes. For the chosen budgets, or a range."""
    costs, architecture = experiment.costs.on(gpu_of(experiment.device)), experiment.architecture
    settings = experiment.settings
    model: dict[str, Any] = {"settings": settings, "spec": architecture.spec}
    model["blueprint"] = architecture.portable_blueprint
    for made in (plan(budget, costs) for budget in chosen or usual_budgets(costs)):
        for module in made.trainable_modules(costs):
            job = experiment.job(settings.num_server_rounds, 0, made, module)
            name = architecture.label(module) + savings_text(job.memory_plan)
            order = TrainRequest(**model, jobs=[job], disk=experiment.disk_of(job))
            if job.needs and job.needs.kept:  # A second run finds the state of the first.
                again = [replace(job, last_round=job.server_round)]
                store = StorePlace(run=uuid.uuid4().hex, folder="")
                order = order.model_copy(update={"jobs": again, "store": store})
            yield name, order, experiment.memory_of(job)
    batch, memory_plan = made.evaluation(costs)
    attack = AttackChoice("cascade", experiment.settings.radius)
    request = EvalRequest(
        **model, part="test", samples=batch, batch=batch, memory_plan=memory_plan, attack=attack
    )
    name = f"evaluation{savings_text(memory_plan)}, {batch} at a time"
    yield name, request, costs.evaluation_memory(batch, memory_plan)


def usual_budgets(costs: Costs) -> list[Budget]:
    least, whole = least_size(costs), costs.memory(costs.whole, PLAIN)
    sizes = [size for size in (int(0.4 * whole), int(0.25 * whole)) if size > least]
    return [*map(Modules, (1, 2, 3)), *map(Bytes, (*sizes, least))]


def savings_text(plan: MemoryPlan) -> str:
    used = {
        f"streamed by {plan.samples_at_once}": plan.streaming,
        "lean": plan.sliced,
        f"in {plan.chunks}": plan.chunks > 1,
        f"by {plan.micro_batch}": plan.micro_batch,
        f"again {plan.recomputed}": plan.recomputed,
        "all": plan.recomputes_attack,
        plan.frozen_weights: plan.stores and not plan.streaming,
        "bfloat16": plan.bfloat16,
    }
    return "".join(f" {name}" for name, is_used in used.items() if is_used)


def encoder_cases(experiment: Experiment) -> Iterator[tuple[str, TrainRequest, int]]:
    """FedMKD's. A job's second run finds the state that its first has stored."""
    architecture, last = experiment.architecture, experiment.settings.num_server_rounds
    for width in map(Width, (1, 0.5, 0.25)):
        store = StorePlace(run=uuid.uuid4().hex, folder="")
        job = experiment.job(
            last,
            0,
            experiment.whole_plan,
            Span(0, len(architecture.layers) - 1),
            MemoryPlan(),
            width,
        )
        job = replace(job, has_own_model=True, last_round=last, gpu=gpu_of(experiment.device))
        request = TrainRequest(
            settings=experiment.settings, spec=architecture.spec, jobs=[job], store=store
        )
        yield f"encoder, {width.share:.0%} wide", request, experiment.memory_of(job)


def limited(header: Request, limit: int) -> Request:
    """As for a device whose GPU is held to this budget, or with 0 to none."""
    if isinstance(header, EvalRequest):
        return header.model_copy(update={"limit": limit})
    return header.model_copy(update={"jobs": [replace(job, limit=limit) for job in header.jobs]})


def tensors_for(header: Request, experiment: Experiment) -> Tensors:
    architecture = experiment.architecture
    if isinstance(header, TrainRequest) and header.jobs[0].sent_as(""):
        blanks = (b for part in header.jobs[0].parts(architecture) for b in part.blanks.items())
        return {name: torch.rand(blank.shape).div(100).to(blank.dtype) for name, blank in blanks}
    start = experiment.start_tensors()
    # Every test image is of class 0. Get them all right, so that all are attacked.
    start[names_of(architecture.layers)[-1]][0] += 5
    return start


def measure_all(arguments: argparse.Namespace) -> bool:
    """True if every module ran to its end."""
    changes, results = {"device": arguments.device, **read_pairs(arguments.set)}, arguments.results
    done = {(row["model"], row["module"]) for row in read_rows(results)}
    is_whole = True
    for model in arguments.models:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            experiment = experiment_for(model, folder, changes, arguments.shape)
            is_mkd = not experiment.settings.traits.is_classifier
            own = encoder_cases(experiment) if is_mkd else cases(experiment, arguments.budgets)
            for name, header, planned in own:
                if (model, name) in done or not re.search(arguments.only, name):
                    continue
                done.add((model, name))
                if (measured := measure(experiment, header, planned, folder)) is None:
                    print(f"{model:<11}{name:<32} FAILED, for the reason above", flush=True)
                    is_whole = False
                    continue
                row = {"model": model, "module": name, "planned": planned, **measured}
                with results.open("a") as file:
                    print(json.dumps(row), file=file)
                print(line_for(row), flush=True)
    return is_whole


def measure(
    experiment: Experiment, header: Request, planned: int, folder: Path, *, once: bool = False
) -> dict[str, float] | None:
    """In a fresh process. None if that fails. Run only `once`, it gives no fixed cost."""
    tensors, architecture = tensors_for(header, experiment), experiment.architecture
    write_messages(folder, limited(header, planned), tensors, architecture, planned)
    del tensors
    command = [sys.executable, __file__, "--child", str(folder), *["--once"] * once]
    child = subprocess.run(command, stdout=subprocess.PIPE, env=ALLOCATOR | os.environ)
    return None if child.returncode else dict(json.loads(child.stdout))


def status(field: str) -> int:
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return 1024 * int(fields[field].split()[0])


def written() -> int:
    """Return the bytes that this process has handed to the system to write."""
    fields = dict(line.split(":") for line in Path("/proc/self/io").read_text().splitlines())
    return int(fields["wchar"])


def measure_here(folder: Path, *, once: bool) -> dict[str, float]:
    """Run the job twice: what stays after the first run is the fixed cost."""
    request = read_header(folder)
    kind = MessageType.TRAIN if isinstance(request, TrainRequest) else MessageType.EVALUATE
    node_config = {
        "partition-id": "0",
        "data-dir": request.settings.data_dir,
        "state-dir": str(folder),
        "cache-size": "1024GiB",
        "daily-writes": "unlimited",
    }
    app = runpy.run_path(str(current_app() / "client_app.py"))["app"]
    grid = LocalGrid(app, [node_config], {})

    def answer(content: RecordDict) -> Message:
        return grid.send_and_receive([Message(content, next(iter(grid.nodes)), kind)])[0]

    def serve() -> None:
        shutil.rmtree(folder / "frozen", ignore_errors=True)
        before = written()
        for content in read_messages(folder):
            reply = answer(content)
        for content in fetches(reply.content) if reply.has_content() else ():
            if answer(content).has_error():
                raise RuntimeError("A piece of the reply cannot be fetched.")
        facts["written"] = written() - before
        if isinstance(request, EvalRequest):
            if read_reply(reply, EvalReply).score.clean < request.batch:
                raise RuntimeError("Only images that the model gets right are attacked.")
        elif failed := read_reply(reply, TrainReply).failed:
            raise RuntimeError(failed)
        else:
            facts["seconds"] = read_reply(reply, TrainReply).trained[0].seconds

    facts = {"seconds": 0.0}
    serve()
    cold = status("VmHWM")
    if once:
        return {"cold_process": cold, **facts}
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    peaks = peak_of(serve, pick_device(request.settings.device))
    return peaks | {"cold_process": cold, **facts}


def peak_of(work: Callable[[], None], device: torch.device) -> dict[str, int]:
    """On a GPU, all that torch reserves counts, and so does the host's copy in shared memory."""
    if on_gpu := device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_reserved()
    Path("/proc/self/clear_refs").write_text("5")  # Resets VmHWM.
    fixed = status("VmRSS")
    work()
    host = status("VmHWM") - fixed
    reserved = torch.cuda.max_memory_reserved() - before if on_gpu else 0
    peak = host + reserved if shares_memory(device) else max(host, reserved)
    return {"measured": peak, "host": host, "reserved": reserved, "fixed": fixed}


def read_rows(results: Path) -> list[dict[str, Any]]:
    return list(map(json.loads, results.read_text().splitlines())) if results.exists() else []


def line_for(row: dict[str, Any]) -> str:
    ratio = row["planned"] / row["measured"]
    verdict = "  OVER BUDGET" if ratio < 1 else "  loose" if ratio > TOLERANCE else ""
    parts = f"  wrote {row['written'] / MIB:.0f} MiB" if row.get("written", 0) >= MIB else ""
    if row.get("reserved"):
        parts += f"  (reserved {row['reserved'] / MIB:.1f}, host {row['host'] / MIB:.1f})"
    return (
        f"{row['model']:<10} {row['module']:<32} planned {row['planned'] / MIB:7.2f} MiB  "
        f"measured {row['measured'] / MIB:7.2f}  ratio {ratio:.2f}  "
        f"process {row['cold_process'] / MIB:4.0f}  {row['seconds']:.1f} s{verdict}{parts}"
    )


def summarise(rows: list[dict[str, Any]]) -> bool:
    """Print a table for the docs. True if no module took more than was planned."""
    print("\n| model | cases | measured, MiB | planned / measured |")
    print("| --- | --- | --- | --- |")
    for model in dict.fromkeys(row["model"] for row in rows):
        own = [row for row in rows if row["model"] == model]
        ratios = [row["planned"] / row["measured"] for row in own]
        sizes = [row["measured"] / MIB for row in own]
        print(
            f"| `{model}` | {len(own)} | {min(sizes):.1f} to {max(sizes):.1f} "
            f"| {min(ratios):.2f} to {max(ratios):.2f} |"
        )
    return all(row["measured"] <= row["planned"] for row in rows)


def main() -> None:
    if sys.argv[1:2] == ["--child"]:
        print(json.dumps(measure_here(Path(sys.argv[2]), once="--once" in sys.argv)))
        return
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--models", nargs="+", default=list(MODELS))
    parser.add_argument("--only", default="", help="modules whose name matches this expression")
    parser.add_argument("--budgets", nargs="+", type=parse_budget, default=[])
    parser.add_argument("--shape", nargs=3, type=int, metavar=("CHANNELS", "HEIGHT", "WIDTH"))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    is_whole, rows = measure_all(arguments), read_rows(arguments.results)
    sys.exit(0 if rows and summarise(rows) and is_whole else 1)


if __name__ == "__main__":
    main()
