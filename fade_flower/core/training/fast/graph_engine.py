"""Training by recorded steps, and stepping down when one fails: compiled, CUDA graph, eager."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from itertools import chain
from typing import ClassVar

from torch import nn

from fade_flower.core.data.batches import Batch
from fade_flower.core.memory import is_out_of_memory
from fade_flower.core.training.fast.graph_pool import Entry, GraphPool
from fade_flower.core.training.fast.replay import NotRecordable, Record, RecordedStep, state_of
from fade_flower.core.training.fast.self_check import Mismatch, norm
from fade_flower.core.training.job import Job
from fade_flower.core.training.local import eager

COMPILED, CUDA_GRAPH, EAGER = "compiled", "cuda-graph", "eager"
CLIENTS_BETWEEN_CHECKS = 250
WITHOUT_GRAPH = "A module trains without a CUDA graph, and so more slowly"
NO_ROOM = "the GPU's memory does not hold one for each kind of module"
WITHOUT_COMPILER = "Going on without torch.compile"


class GraphEngine:
    """Trains a `Trainer`'s jobs by recorded steps.

    Its callers take turns: none runs while another records.
    """

    capture_error: ClassVar[str] = ""
    """Why this process records no more. CUDA may not recover from a capture that broke."""

    def __init__(
        self,
        record: Record,
        *,
        most: int,
        bfloat16: bool,
        compiler: str | None,
        batch_size: int,
        wait: Callable[[], None] = lambda: None,
    ) -> None:
        """Make an engine whose graphs take at most `most`, in the unit of `sizes`.

        `wait` returns when another caller has finished. Only batches of `batch_size` repay the
        compiler. A small shard has a size of its own.
        """
        self.record, self.bfloat16, self.compiler = record, bfloat16, compiler
        self.pool, self.batch_size, self.wait = GraphPool(most), batch_size, wait
        self.sizes: Mapping[int, int] = {}
        """This is the size of the graph for each client's job, where that is not 1."""
        self.failed: set[tuple[Hashable, str]] = set()
        """Kinds of job, and the paths that they no longer take."""
        self.paths = defaultdict[Hashable, set[str]](set)
        """Each kind of job has the paths by which a client has trained."""
        self.notes: set[str] = set()
        """These go into the server's log."""

    def __call__(self, module: nn.Sequential, batches: Iterable[Batch], job: Job) -> float:
        batches = list(batches) if isinstance(batches, Iterator) else batches
        first = next(rest := iter(batches))
        is_recordable = job.memory_plan.has_plain_steps and not job.needs  # A hook is Python.
        if not is_recordable or not (entry := self._entry_for(job, first)):
            return self._eager(module, batches, job)
        try:
            return self._replayed(entry, module, first, rest, job)
        except Exception as error:  # A user's model, a compiler or a driver can fail in any way.
            path, reason, lacks_memory = _path_of(entry), _reason(error), is_out_of_memory(error)
            entry.graph = None
        finally:
            self.pool.release(entry)
            self._evict_failed()  # Another client may have stepped down meanwhile.
        # Only out here is the graph freed, which the error's traceback held.
        if lacks_memory:
            self.pool.back_off(job.server_round)
            self.notes.add("The GPU ran out of memory, so fewer CUDA graphs are kept for a while")
        loss = self._eager(module, batches, job)
        # If the eager step fails or diverges as well, the graph was not to blame.
        if not lacks_memory and math.isfinite(loss + norm(state_of(module))):
            self._step_down(job, path, reason)
        return loss

    def _entry_for(self, job: Job, batch: Batch) -> Entry | None:
        kind, pool, shape = job.kind, self.pool, batch.inputs.shape
        size, is_rare = self.sizes.get(job.client, 1), shape[0] < self.batch_size
        wanted = Entry(kind, shape, size, is_rare, job.server_round)
        while (kind, CUDA_GRAPH) not in self.failed:
            if entry := pool.take(wanted) or (
                None if GraphEngine.capture_error else pool.admit(wanted)
            ):
                return entry
            if not pool.is_worth_waiting(wanted):
                if not is_rare:
                    self.notes.add(f"{WITHOUT_GRAPH}: {GraphEngine.capture_error or NO_ROOM}")
                break
            self.wait()
        return None

    def _replayed(
        self, entry: Entry, module: nn.Sequential, first: Batch, rest: Iterator[Batch], job: Job
    ) -> float:
        entry.graph = graph = entry.graph or self._recorded(module, first, job)
        if graph.clients % CLIENTS_BETWEEN_CHECKS == 0:
            graph.check(module, first, job.recipe)
        loss = graph.train(module, chain([first], rest), job.recipe)
        self.paths[job.kind].add(_path_of(entry))
        return loss

    def _recorded(self, module: nn.Sequential, batch: Batch, job: Job) -> RecordedStep:
        graph = RecordedStep(module, batch, job.recipe, job.memory_plan, bfloat16=self.bfloat16)
        graph.rehearse()
        repays = job.recipe.attack.radius and len(batch.labels) == self.batch_size
        if self.compiler and repays and (job.kind, COMPILED) not in self.failed:
            try:
                graph.compile(self.compiler, module)
            except Exception as error:  # Such as a machine without a C compiler.
                if is_out_of_memory(error):
                    raise
                self._step_down(job, COMPILED, _reason(error))
        try:
            graph.record(self.record)
        except Exception as error:
            if not is_out_of_memory(error):
                GraphEngine.capture_error = _reason(error)
            raise
        return graph

    def _eager(self, module: nn.Sequential, batches: Iterable[Batch], job: Job) -> float:
        try:
            loss = eager(module, batches, job, bfloat16=self.bfloat16)
        except Exception as error:
            if is_out_of_memory(error):  # Too late for this client, but not for the next.
                self.pool.back_off(job.server_round)
            raise
        self.paths[job.kind].add(EAGER)
        return loss

    def _step_down(self, job: Job, path: str, reason: str) -> None:
        if (failure := (job.kind, path)) not in self.failed:
            self.failed.add(failure)
            self.notes.add(f"{WITHOUT_COMPILER if path == COMPILED else WITHOUT_GRAPH}: {reason}")
            self._evict_failed()

    def _evict_failed(self) -> None:
        if failed := self.failed:
            self.pool.evict(lambda e: bool({(e.kind, _path_of(e)), (e.kind, CUDA_GRAPH)} & failed))


def _path_of(entry: Entry) -> str:
    return COMPILED if entry.graph and entry.graph.update.compiler else CUDA_GRAPH


def _reason(error: Exception) -> str:
    if isinstance(error, NotRecordable | Mismatch):
        return str(error)
    return f"{type(error).__name__}: {error}".strip().splitlines()[0]
