"""Which engine trains a job on hardware that one client has to itself."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch

from fade_flower.core import memory
from fade_flower.core.hardware import has_bfloat16
from fade_flower.core.models.architecture import Architecture, blanks_of
from fade_flower.core.options.budgets import Budget, Bytes, Modules, parse_budget
from fade_flower.core.options.client import ClientOptions
from fade_flower.core.runtime_cost import MARGIN_A_THREAD
from fade_flower.core.training.fast import cuda
from fade_flower.core.training.fast.graph_engine import GraphEngine
from fade_flower.core.training.job import Job
from fade_flower.core.training.local import eager, unbudgeted
from fade_flower.core.training.ways.way import Engine

# The quickest paths copy weights, and keep freed memory. In a user's own process, nothing holds
# that to the budget, so they need this many times the plan.
ROOM = 5
# A device does hold it to the budget, and leaves this for weights in bfloat16 and for attention.
ROOM_FOR_KERNELS = 1.25
# For rounds with and without an attack, and with its final steps.
MOST_GRAPHS = 3


def has_room(budget: Budget, planned: int) -> bool:
    """Return whether a job of so many planned bytes can take every fast path within the budget."""
    return budget == Modules(1) or (isinstance(budget, Bytes) and ROOM * planned <= budget.size)


def engine_within(
    job: Job, planned: int, architecture: Architecture, options: ClientOptions, device: torch.device
) -> Engine:
    """Return a device's engine, which is a simulation's if the job's budget has room for that.

    The job's backward passes may from now on take the threads that there is room for, too.
    """
    memory.allow_spare_threads(_spare_threads(job, planned, architecture))
    copied = sum(part.blanks[n].nbytes for part in job.parts(architecture) for n in part.frozen)
    fits = planned and ROOM_FOR_KERNELS * planned + copied <= budget_of(job)
    return quick_engine(options, device) if fits and job.memory_plan.folds else eager


def _spare_threads(job: Job, planned: int, architecture: Architecture) -> int:
    """Return how many more copies of the job's largest kernel fit beside its plan.

    A small one always does, since the fixed cost has a margin for each thread.
    """
    trainable, blanks = job.trainable(architecture), blanks_of(job.parts(architecture))
    kernel = max((b.nbytes for n, b in blanks.items() if n in trainable and b.ndim > 2), default=0)
    spare = max(0, budget_of(job) - planned) // 2
    return torch.get_num_threads() if kernel <= MARGIN_A_THREAD else spare // kernel


def budget_of(job: Job) -> int:
    """Return the bytes for which a job was planned, or 0 if its budget is not a size."""
    budget = job.budget and parse_budget(job.budget)
    return budget.size if isinstance(budget, Bytes) else 0


def quick_engine(options: ClientOptions, device: torch.device) -> Engine:
    return unbudgeted(device, bfloat16=options.bfloat16_attack and has_bfloat16(device))


class Engines:
    """Chooses the engine for each job.

    It lasts from round to round, and so does the CUDA graph that it records.
    """

    def __init__(self, options: ClientOptions, device: torch.device) -> None:
        self._turns, self._quick = cuda.Turns(), quick_engine(options, device)
        if cuda.has_graphs(device) and options.cuda_graphs:
            self._quick = GraphEngine(
                partial(cuda.record_graph, turns=self._turns),
                most=MOST_GRAPHS,
                bfloat16=options.bfloat16_attack and has_bfloat16(device),
                compiler=None,
                batch_size=options.batch_size,
            )

    @contextmanager
    def chosen(self, *, with_room: bool) -> Iterator[Engine]:
        """Give the engine for a job, and set the allocator to match."""
        (memory.keep_freed_memory if with_room else memory.return_freed_memory)()
        with self._turns.taken():
            yield self._quick if with_room else eager
