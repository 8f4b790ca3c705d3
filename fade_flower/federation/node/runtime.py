"""How a node uses its hardware: the clients at once, the threads of each, and the engine."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial

import torch

from fade_flower.core.hardware import has_bfloat16, pick_device
from fade_flower.core.models.architecture import Architecture
from fade_flower.core.options.client import ClientOptions
from fade_flower.core.training.fast import cuda
from fade_flower.core.training.fast.graph_engine import EAGER, GraphEngine
from fade_flower.core.training.fast.spares import Spares
from fade_flower.core.training.job import Job
from fade_flower.core.training.local import eager, quickest, unbudgeted
from fade_flower.core.training.ways.way import Engine
from fade_flower.federation.data.federated import FederatedData
from fade_flower.federation.node.hosting import Host
from fade_flower.federation.settings import Settings
from fade_flower.federation.wire.messages import TrainRequest

# More streams than this gained nothing in bare trials of VGG-11 on an H100.
MOST_STREAMS = 8
MOST_GRAPHS = 64
# There, compiling took 20 s, and saved 1.5 ms a step.
STEPS_THAT_REPAY_COMPILING = 15_000
# Shares of what is free for this node. The rest is for the sums, the prefixes and evaluation.
SHARE_FOR_GRAPHS, SHARE_FOR_IMAGES = 0.5, 0.2
# A graph holds a module and its graph's pool, and the client in it another copy of the module.
PLANS_IN_A_GRAPH, WORKSPACE_BYTES = 3, 128 * 2**20
# The host launches the prefix's kernels one by one, so it takes several small batches at once.
PREFIX_VALUES = 2**20


@dataclass(frozen=True)
class NodeRuntime:
    device: torch.device
    data: FederatedData
    workers: int
    threads: int
    engine: Engine = eager
    turn: Callable[[], AbstractContextManager[None]] = nullcontext
    """A client works inside this."""
    notes: set[str] = field(default_factory=set)
    """These go into the server's log."""
    bfloat16: bool = False
    prefix_values: int = 0
    spares: Spares | None = None

    def path_names(self, job: Job, settings: ClientOptions) -> set[str]:
        """Return the paths by which such jobs have trained."""
        if (
            job.calibrates or not settings.traits.is_classifier
        ):  # Another task has a loop of its own.
            return set() if job.calibrates else {EAGER}
        if not settings.fast_path:
            return {"reference"}
        is_lowered = job.recipe.attack.radius and (self.bfloat16 or job.memory_plan.bfloat16)
        is_lowered = is_lowered or (self.bfloat16 and job.recipe.allows_bfloat16)
        paths = self.engine.paths[job.kind] if isinstance(self.engine, GraphEngine) else {EAGER}
        return {f"{path}+bfloat16" if is_lowered else path for path in paths.copy()}

    def in_order(self, jobs: list[Job]) -> list[Job]:
        """Return the jobs in the order to run them.

        With graphs, each kind is spread over the round. Then few need the same one at once.
        """
        if not isinstance(self.engine, GraphEngine):
            return jobs
        kinds = defaultdict[Hashable, list[Job]](list)
        for job in jobs:
            kinds[job.kind].append(job)
        places = {job: at / len(own) for own in kinds.values() for at, job in enumerate(own)}
        return sorted(jobs, key=places.__getitem__)


_on_gpu: dict[tuple[int, Settings], NodeRuntime] = {}
"""The latest run's alone. It lasts between messages, with its graphs and images."""


def runtime_for(host: Host, request: TrainRequest) -> NodeRuntime:
    settings = request.settings
    device, data = pick_device(settings.device), host.data(settings, request.spec)
    bfloat16 = settings.bfloat16_attack and has_bfloat16(device)
    if not host.simulated_nodes:
        engine, threads = host.engine(request, device), torch.get_num_threads()
        bfloat16 &= engine is not eager
        return NodeRuntime(device, data, 1, threads, engine, bfloat16=bfloat16)
    engine = unbudgeted(device, bfloat16=bfloat16)
    runtime = NodeRuntime(device, data, *workers_on(device, settings), engine, bfloat16=bfloat16)
    if device.type == "cpu" and settings.fast_path and not cuda.has_graphs(device):
        architecture = host.architecture(settings, request.spec, request.blueprint)
        return replace(runtime, spares=_spares(architecture, device, bfloat16))
    if not (cuda.has_graphs(device) and settings.fast_path and settings.cuda_graphs):
        return runtime
    if (key := (host.run_id, settings)) not in _on_gpu:
        _on_gpu.clear()
        _on_gpu[key] = _with_graphs(runtime, request)
    if isinstance(graphs := _on_gpu[key].engine, GraphEngine):
        least = graphs.pool.capacity // max(MOST_GRAPHS, _on_gpu[key].workers)
        graphs.sizes = {
            c: max(least, _graph_bytes(size)) for c, size in request.planned_bytes.items()
        }
    return _on_gpu[key]


@lru_cache(maxsize=1)
def _spares(architecture: Architecture, device: torch.device, bfloat16: bool) -> Spares:
    """Return the pool of spare modules.

    They last as long as the architecture, which is made for one run and its settings.
    """
    return Spares(partial(quickest, device=device, bfloat16=bfloat16), architecture)


def workers_on(device: torch.device, settings: Settings) -> tuple[int, int]:
    """Return how many workers a simulated node has, and the threads of each.

    With one thread each, all nodes round alike.
    """
    cores = torch.get_num_threads()
    workers = 1 if device.type == "cuda" else settings.clients_at_once or cores
    return workers, max(1, cores // workers)


def _graph_bytes(planned: int) -> int:
    return PLANS_IN_A_GRAPH * planned + WORKSPACE_BYTES


def _with_graphs(runtime: NodeRuntime, request: TrainRequest) -> NodeRuntime:
    cuda.prepare()
    data, free = runtime.data, cuda.own_share() * cuda.free_bytes(runtime.device)
    if data.train.store.nbytes <= SHARE_FOR_IMAGES * free:
        data = replace(data, train=data.train.resident_on(runtime.device))
    room, largest = int(SHARE_FOR_GRAPHS * free), _graph_bytes(request.job_bytes)
    workers = request.settings.clients_at_once or max(1, min(room // largest, MOST_STREAMS))
    turns = cuda.Turns()
    graphs = GraphEngine(
        partial(cuda.record_graph, turns=turns),
        most=max(room, workers * largest),
        bfloat16=runtime.bfloat16,
        compiler="inductor" if compiles(request, data) else None,
        batch_size=request.settings.batch_size,
        wait=turns.wait,
    )
    return replace(
        runtime,
        data=data,
        workers=workers,
        engine=graphs,
        turn=turns.taken,
        notes=graphs.notes,
        prefix_values=PREFIX_VALUES,
    )


def compiles(request: TrainRequest, data: FederatedData) -> bool:
    """Return whether to compile the steps, taking this round for a typical one.

    Each kind of job is compiled apart.
    """
    settings, jobs = request.settings, request.jobs
    if settings.compile is not None:
        return settings.compile
    steps = sum(job.local_steps(settings, len(data.shard(job.client))) for job in jobs)
    rounds_left = settings.num_server_rounds - jobs[0].server_round + 1
    return rounds_left * steps >= STEPS_THAT_REPAY_COMPILING * len({job.kind for job in jobs})
