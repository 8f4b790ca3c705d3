"""All that is particular to CUDA: recording a graph, and running it beside others."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from fade_flower.core.training.fast.replay import Step
from fade_flower.core.training.fast.stopwatch import waiting

WARM_UP_STEPS = 2


class Turns:
    """Lets only one client's Python run at a time. It gives way while the card works on its step.

    Recording and compiling both need that, and the GIL would allow little more.
    """

    def __init__(self) -> None:
        self._turn = threading.Condition(threading.Lock())

    def _take(self) -> None:
        with waiting():
            self._turn.acquire()

    @contextmanager
    def taken(self) -> Iterator[None]:
        self._take()
        try:
            yield
        finally:
            self._turn.notify_all()
            self._turn.release()

    @contextmanager
    def given_up(self) -> Iterator[None]:
        self._turn.release()
        try:
            yield
        finally:
            self._take()

    def wait(self) -> None:
        """Give way until another client has finished."""
        with waiting():
            self._turn.wait()


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


def prepare() -> None:
    """Have cuDNN time its algorithms.

    Call this before any convolution, since cuDNN keeps its first choice for each shape.
    """
    torch.backends.cudnn.benchmark = True


@contextmanager
def _own_workspaces() -> Iterator[None]:
    """Put cuBLAS's workspaces in the graph's pool.

    torch has 32 streams, and frees theirs with any graph.
    """
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()


def record_graph(step: Step, turns: Turns) -> Step:
    """Record the step as a CUDA graph, and return a function that replays it.

    Only replays leave the default stream, so no tensor is freed while another stream uses it.
    """
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()  # type: ignore[no-untyped-call]
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):  # Also puts the stream back after a recording that fails.
        try:
            for _ in range(WARM_UP_STEPS):
                step()
        finally:
            stream.synchronize()
        # Other threads may be waiting for their own streams, or adding up updates.
        recording = torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local")
        with _own_workspaces(), recording:
            step()

    def replay() -> None:
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            graph.replay()
        with turns.given_up():
            stream.synchronize()

    return replay


def free_bytes(device: torch.device) -> int:
    return int(torch.cuda.mem_get_info(device)[0])


def own_share() -> float:
    """Return this process's share of the card.

    Ray counts the shares out, but holds nobody to them.
    """
    ray = sys.modules.get("ray")
    if not (ray and ray.is_initialized()):
        return 1
    context = ray.get_runtime_context()
    if context.worker.mode != ray.WORKER_MODE:
        return 1
    return min(1.0, float(context.get_assigned_resources().get("GPU", 1)))
